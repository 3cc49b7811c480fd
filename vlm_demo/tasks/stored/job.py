"""Long work on a thread of the server's, which neither a closed browser nor a restart ends."""

import errno
import logging
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, ClassVar

from vlm_demo.core.errors import InputError, VlmDemoError, first_line
from vlm_demo.core.events import Status
from vlm_demo.history.store import GoneError
from vlm_demo.media.disk import cause_of
from vlm_demo.tasks.stored.shelf import Shelf
from vlm_demo.tasks.streams import Action

# Either is in its folder while it runs. The second says that nothing has been finished since a
# restart, so that a file which kills the server cannot do so at every start.
_RUNNING, _RESUMED = "running", "resumed"
UNPACKED = "unpacked"  # the digests of files that came out of zips and tables
_COUNT_EVERY_S = 2
_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
_log = logging.getLogger(__name__)


class Job(ABC):
    kind: ClassVar[str]

    def __init__(self, shelf: Shelf, owner: str, entry_id: str, body: Mapping[str, Any]) -> None:
        self.shelf, self.owner, self.id = shelf, owner, entry_id
        self.folder = shelf.history.folder(entry_id)
        self.status = self.problem = ""
        self.changes = 0  # counts whatever a page would show
        self._action: Action | None = None
        self._thread: threading.Thread | None = None
        self._passwords: Mapping[str, str] = {}  # only ever in memory
        self._is_abandoned = False

    @property
    def running(self) -> bool:
        return self._action is not None and not self._action.cancelled

    def digests(self) -> set[str]:
        """Of the working copies that it reads."""
        return set()

    @abstractmethod
    def _work(self, action: Action) -> Generator[Status | bool, None, None]:
        """Do what remains. Once an item is on disk, yields whether it went well."""

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has come to rest, which may be a moment after Stop."""
        if thread := self._thread:
            thread.join(seconds)
        return not (thread and thread.is_alive())

    def start(self, passwords: Mapping[str, str], mark: str = _RUNNING) -> None:
        """Call it while handling the owner's event, which tells ZeroGPU whose quota to use."""
        with self.shelf.lock:
            self.check_startable()
            self.shelf.history.count_results(self.owner, self.id)
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._mark(mark)
            except OSError as error:
                raise VlmDemoError(_not_stored(error)) from error
            self._passwords, self.status, self.problem = passwords, "Starting", ""
            self._action = action = self.shelf.host.begin(self.owner)
            given = action, self._thread
            thread = threading.Thread(target=self._run, args=given, name="job", daemon=True)
            thread.start()
            self._thread = thread

    def check_startable(self) -> None:
        if self._is_abandoned or self.shelf.closed:
            raise GoneError
        if self.running:
            raise InputError("This is still running: wait for it, or press Stop.")
        self.shelf.check_room(self.owner)

    def _check_offered(self, models: Iterable[str]) -> None:
        host = self.shelf.host
        for model in models:
            if not (host.settings.takes_typed_models or model in host.offered_models):
                raise InputError(f"{model} is no longer offered: start again with another model.")

    @staticmethod
    def was_running(folder: Path) -> bool:
        return (folder / _RUNNING).exists()

    def resume(self) -> None:
        with suppress(OSError):
            self._mark("")  # if it cannot start now, it waits for its owner
        if self.shelf.host.pool.zero_gpu is None:  # a lease needs a visitor
            self.start({}, _RESUMED)

    def stop(self) -> None:
        with self.shelf.lock, suppress(OSError):
            if self._action and self.running:
                self._action.cancel()
                self._mark(_RUNNING if self.shelf.closed else "")

    def abandon(self) -> None:
        self._is_abandoned = True
        self.stop()

    def _save(self, body: Mapping[str, Any], files: Mapping[str, Path | None]) -> None:
        with self.shelf.lock:
            if self._is_abandoned:
                raise GoneError
            self.shelf.history.save(self.owner, self.kind, "", body, files, under=self.id)

    def _mark(self, mark: str) -> None:
        if mark:
            (self.folder / mark).touch()
        for other in {_RUNNING, _RESUMED} - {mark}:
            (self.folder / other).unlink(missing_ok=True)

    def _run(self, action: Action, earlier: threading.Thread | None) -> None:
        try:
            if earlier:  # just stopped, and perhaps still writing
                earlier.join()
            if not action.cancelled:
                self._follow(action)
        except Exception as error:
            if not action.cancelled:
                self.problem = explain(error)
        with suppress(VlmDemoError):
            self.shelf.history.count_results(self.owner, self.id)
        with self.shelf.lock:
            self.changes += 1
            if self._action is action:
                self.status, self._passwords = "", {}
                self.stop()
            if self._is_abandoned:  # it may have written since
                shutil.rmtree(self.folder, ignore_errors=True)

    def _follow(self, action: Action) -> None:
        count_at = 0.0
        with closing(self._work(action)) as events:
            for event in events:
                if isinstance(event, Status):
                    self.changes += event.text != self.status
                    self.status = event.text
                    continue
                self.changes += 1
                with self.shelf.lock:
                    if event and not action.cancelled:
                        self._mark(_RUNNING)
                if time.monotonic() >= count_at:
                    count_at = time.monotonic() + _COUNT_EVERY_S
                    self.shelf.history.count_results(self.owner, self.id)


def explain(error: Exception) -> str:
    """For a visitor, who has no use for the server's paths."""
    if isinstance(cause := error.__cause__ or error, OSError) and cause.errno in _DISK:
        return _not_stored(cause)
    if isinstance(error, VlmDemoError):
        return str(error)
    _log.error("A run failed", exc_info=error)
    return f"Something went wrong: {first_line(error)}."


def _not_stored(error: OSError) -> str:
    return (
        f"The results cannot be stored ({cause_of(error)}). What is done is kept: delete something"
        " under Saved work, and go on."
    )
