"""What the server keeps for one open browser tab."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar
from weakref import WeakSet

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Keyring
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.identity import owner_of
from vlm_demo.ui.previews import Previews, previews_root
from vlm_demo.ui.widgets.indexing import Indexes
from vlm_demo.ui.widgets.tray import Tray

KEEP_FILES_S = 24 * 3600
_RECONNECT_S = 3600  # a dropped connection looks like a closed tab, and may come back
_SECRET_LENGTH = 32
_visitors: WeakSet["Visitor"] = WeakSet()
_visitors_lock = threading.Lock()


class Visitor(ABC):
    """Files, previews and the one run that may be under way; each tab adds its own work."""

    def __init__(self, runtime: Runtime) -> None:
        self.expires = time.monotonic() + KEEP_FILES_S
        self.runtime = runtime
        self.passwords = Keyring()  # `Sessions` names its owner before anyone else sees it
        self.previews = Previews(previews_root(runtime.settings.data_dir))
        self.tray = Tray(runtime.files, self.previews, self.passwords)
        self._lock = threading.Lock()
        self._run: Action | None = None
        self._reading = Action()
        self.tray.indexes = Indexes(runtime, self.passwords)

    @property
    def owner(self) -> str:
        return self.passwords.owner

    def digests(self) -> set[str]:
        """Of the files that it needs."""
        return {card.attachment.digest for card in self.tray.cards if card.attachment}

    def uploads_in_use(self) -> set[Path]:
        """Those that it has yet to read or to send. For the rest, the store's copy will do."""
        unread = [card for card in self.tray.sent if card.attachment is None]
        return {card.upload for card in self.tray.waiting + unread}

    @property
    def busy(self) -> bool:
        return self._run is not None and not self._run.cancelled

    @contextmanager
    def run(self) -> Iterator[Action]:
        """Leaving the block, as a closed tab makes Gradio do, cancels whatever is left."""
        with self._lock:
            if self.busy:
                raise InputError("The model is still answering: wait for it, or press Stop.")
            self._run = action = self.runtime.begin(self.owner)
        try:
            yield action
        finally:
            action.cancel()

    @contextmanager
    def reading(self) -> Iterator[Action]:
        """Reading ahead is for the files now in the box, so any earlier reading ends."""
        with self._lock:
            self.stop_reading()
            self._reading = action = self.runtime.begin(self.owner)
        try:
            yield action
        finally:
            action.cancel()

    def stop_reading(self) -> None:
        self._reading.cancel()

    def stop(self) -> None:
        self.stop_reading()
        if self._run:
            self._run.cancel()

    def leave(self) -> None:
        """The tab has closed, so work in the background ends too."""
        self.stop()
        self.runtime.files.forget_pictures(self.digests())
        if self.tray.indexes:
            self.tray.indexes.follow([])

    @abstractmethod
    def settle(self) -> None:
        """Mark as stopped whatever a run left unfinished."""

    def reloaded(self) -> None:
        """The page's own controls are back at their defaults."""
        self.tray.sync([])

    def clear(self) -> None:
        self.stop()
        self.runtime.files.forget_pictures(self.digests())
        self.tray.sent = []

    def close(self) -> None:
        self.leave()
        self.previews.clear()
        with _visitors_lock:
            _visitors.discard(self)


def visitors_of(runtime: Runtime) -> list[Visitor]:
    """Of every owner, and on every tab."""
    with _visitors_lock:
        return [visitor for visitor in _visitors if visitor.runtime is runtime]


def files_in_use(runtime: Runtime) -> tuple[set[str], set[Path]]:
    """The digests and the uploads that open work needs, which no clean-up may remove."""
    present = [each for each in visitors_of(runtime) if each.expires >= time.monotonic()]
    return (
        {digest for visitor in present for digest in visitor.digests()},
        {upload for visitor in present for upload in visitor.uploads_in_use()},
    )


Session = TypeVar("Session", bound=Visitor)


@dataclass
class _Entry(Generic[Session]):
    session: Session
    page_load: str | None  # Gradio's name for the connection, which changes with each reload


class Sessions(Generic[Session]):
    """One session for each browser tab. A secret in the tab's storage finds it after a reload.

    Both keys come from the browser, so each counts only together with the request's owner.
    """

    def __init__(self, page: gr.Blocks, create: Callable[[], Session]) -> None:
        self._create = create
        self._lock = threading.RLock()
        self._by_page_load: dict[tuple[str, str | None], _Entry[Session]] = {}
        self._by_secret: dict[tuple[str, str], _Entry[Session]] = {}
        page.unload(self._leave)

    def get(self, request: gr.Request) -> Session:
        owner, page_load = key = owner_of(request), request.session_hash
        with self._lock:
            if key not in self._by_page_load:
                self._forget_expired()
                self._by_page_load[key] = _Entry(self._create(), page_load)
                self._by_page_load[key].session.passwords.owner = owner
                with _visitors_lock:
                    _visitors.add(self._by_page_load[key].session)
            entry = self._by_page_load[key]
            entry.session.expires = time.monotonic() + KEEP_FILES_S
            return entry.session

    def find(self, request: gr.Request) -> Session | None:
        """Unlike `get`, this cannot take the place of a session that is about to be resumed."""
        entry = self._by_page_load.get((owner_of(request), request.session_hash))
        return entry.session if entry else None

    def resume(self, request: gr.Request, secret: str) -> Session:
        owner, page_load = key = owner_of(request), request.session_hash
        with self._lock:
            if (entry := self._by_secret.get((owner, secret))) and key not in self._by_page_load:
                entry.session.stop()
                entry.session.settle()
                entry.page_load, self._by_page_load[key] = page_load, entry
            session = self.get(request)
            if len(secret) == _SECRET_LENGTH:
                self._by_secret[owner, secret] = self._by_page_load[key]
            return session

    def _leave(self, request: gr.Request) -> None:
        with self._lock:
            entry = self._by_page_load.get((owner_of(request), request.session_hash))
            if entry and entry.page_load == request.session_hash:
                entry.session.leave()
                entry.session.expires = time.monotonic() + _RECONNECT_S

    def _forget_expired(self) -> None:
        now = time.monotonic()
        for key, entry in list(self._by_page_load.items()):
            if entry.session.expires < now:
                self._by_page_load.pop(key).session.close()
        self._by_secret = {s: e for s, e in self._by_secret.items() if e.session.expires >= now}
