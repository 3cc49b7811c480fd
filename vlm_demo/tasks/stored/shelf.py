"""A history, with the runs that are writing to it."""

import logging
import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.history.store import DamagedError, Entry, GoneError, History

if TYPE_CHECKING:
    from vlm_demo.backends.router import ModelRouter
    from vlm_demo.core.settings import Settings
    from vlm_demo.prompt.files import Files
    from vlm_demo.tasks.batch.task import BatchTask
    from vlm_demo.tasks.reason.prompts import Prompts
    from vlm_demo.tasks.stored.job import Job
    from vlm_demo.tasks.streams import Action
    from vlm_demo.tasks.transcribe.task import Transcriber

Kind = TypeVar("Kind", bound="Job")
_log = logging.getLogger(__name__)


class Host(Protocol):
    """What stored work needs of the runtime."""

    settings: "Settings"
    files: "Files"
    pool: "ModelRouter"
    prompts: "Prompts"

    @property
    def batch(self) -> "BatchTask": ...

    @property
    def transcriber(self) -> "Transcriber": ...

    @property
    def offered_models(self) -> list[str]: ...

    def begin(self, owner: str) -> "Action": ...


class Shelf:
    def __init__(self, host: Host, folder: Path, lasting: bool) -> None:
        """One that is not `lasting` holds a visit's work while saving is off or impossible."""
        self.host, self.lasting, self._folder = host, lasting, folder
        self.lock = threading.RLock()
        self.closed = False
        # One object for each, however many pages show it. Its thread keeps a running one here.
        self._jobs: WeakValueDictionary[str, Job] = WeakValueDictionary()
        self._wipe()

    @cached_property
    def _history(self) -> History:
        return History(self._folder, self.host.settings.limits)

    @property
    def history(self) -> History:
        with self.lock:
            return self._history

    @property
    def is_used(self) -> bool:
        return "_history" in vars(self)

    def entries(self, owner: str, *kinds: str) -> list[Entry]:
        """Asking makes no database."""
        entries = self.history.entries(owner) if self.is_used else []
        return [entry for entry in entries if entry.kind in kinds]

    def job(self, kind: type[Kind], owner: str, entry_id: str) -> Kind:
        with self.lock:
            entry, body = self.history.load(owner, entry_id)
            if entry.kind != kind.kind:
                raise GoneError
            if not isinstance(job := self._jobs.get(entry_id), kind):
                try:
                    job = self._jobs[entry_id] = kind(self, owner, entry_id, body)
                except (LookupError, TypeError, ValueError) as error:
                    raise DamagedError(entry) from error
            return job

    def new_job(
        self,
        kind: type[Kind],
        owner: str,
        title: str,
        body: Mapping[str, Any],
        files: Mapping[str, Path | None],
    ) -> Kind:
        with self.lock:
            self.check_room(owner)
            return self.job(kind, owner, self.history.save(owner, kind.kind, title, body, files).id)

    def running(self, owner: str | None = None) -> list["Job"]:
        with self.lock:
            return [
                job for job in self._jobs.values() if job.running and owner in (None, job.owner)
            ]

    def check_room(self, owner: str) -> None:
        if len(self.running(owner)) >= (most := self.host.settings.limits.runs):
            raise InputError(
                f"You are at the limit of {most} run{'s' * (most > 1)} under way: wait for one, or"
                " open it under Saved work and stop it."
            )

    def resume(self, kind: type["Job"]) -> None:
        """Go on with what the last server was doing when it was stopped or killed."""
        for entry_id, owner in self.history.owners().items():
            if kind.was_running(self.history.folder(entry_id)):
                try:
                    with suppress(GoneError):
                        self.job(kind, owner, entry_id).resume()
                except VlmDemoError:  # Continue will say why; the message may quote a title
                    _log.warning("A run could not be resumed, and waits for its owner.")

    def abandon(self, owner: str, entry_id: str) -> None:
        """Before an entry is deleted."""
        with self.lock:
            if (job := self._jobs.get(entry_id)) and job.owner == owner:
                job.abandon()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for job in self.running():
                job.stop()
        self._wipe()

    def _wipe(self) -> None:
        if not self.lasting:
            shutil.rmtree(self._folder, ignore_errors=True)
