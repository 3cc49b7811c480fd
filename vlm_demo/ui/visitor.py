"""What the server keeps for one open browser tab."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar
from weakref import WeakSet

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Keyring
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.stored.shelf import Shelf
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.identity import owner_of
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.widgets.tray import Tray

KEEP_FILES_S = 24 * 3600
_RECONNECT_S = 3600  # a dropped connection looks like a closed tab, and may come back
_RELOAD_S = 60  # and so does a reload
_SECRET_LENGTH = 32
_visitors: WeakSet["Visitor"] = WeakSet()
_visitors_lock = threading.Lock()


class Visitor(ABC):
    """Files, previews and the one run that may be under way; each tab adds its own work."""

    shelf: Shelf  # for its owner's runs and datasets, once its page has greeted it

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.greeted = False  # whether it has been told what its page last showed
        self.expires = 0.0
        self.left_at: float | None = None  # when its page closed
        self.page_load: str | None = None  # Gradio's name for the connection, new at each reload
        self.passwords = Keyring()  # `Sessions` names its owner before anyone else sees it
        self.previews = Previews(runtime.settings.data_dir)
        self.tray = Tray(runtime, self.previews, self.passwords)
        self._lock = threading.Lock()
        self._run: Action | None = None

    @property
    def owner(self) -> str:
        return self.passwords.owner

    @property
    def busy(self) -> bool:
        return self._run is not None and not self._run.cancelled

    def digests(self) -> set[str]:
        """Of the files that it needs."""
        return {card.attachment.digest for card in self.tray.cards if card.attachment}

    def uploads_in_use(self) -> set[Path]:
        """Those that it has yet to read or to send. For the rest, the store's copy will do."""
        unread = [card for card in self.tray.sent if card.attachment is None]
        return {card.upload for card in self.tray.waiting + unread}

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

    def stop(self) -> None:
        if self._run:
            self._run.cancel()

    @property
    @abstractmethod
    def entry_id(self) -> str:
        """Of the saved work on view, if any."""

    def uses(self, entry_id: str) -> bool:
        return bool(entry_id) and entry_id == self.entry_id

    def settle(self) -> None:  # noqa: B027 (a job needs no settling)
        """Mark as stopped whatever a run left unfinished."""

    def reloaded(self) -> None:
        """The page's own controls are back at their defaults."""
        self.tray.sync([])

    def leave(self) -> None:
        """The tab has closed, so work in the background ends too."""
        self.stop()
        self.runtime.files.forget_pictures(self.digests())
        self.tray.follow_indexes(keep=False)

    def clear(self) -> None:
        self.stop()
        self.runtime.files.forget_pictures(self.digests())
        self.tray.sent = []


def visitors_of(runtime: Runtime) -> list[Visitor]:
    """Of every owner, and on every tab."""
    with _visitors_lock:
        return [visitor for visitor in _visitors if visitor.runtime is runtime]


def files_in_use(runtime: Runtime) -> tuple[set[str], set[Path]]:
    """The digests and the uploads that open work needs, which no clean-up may remove."""
    present = [each for each in visitors_of(runtime) if each.expires >= time.monotonic()]
    digests = [job.digests() for shelf in runtime.shelves for job in shelf.running()]
    return (
        set().union(*digests, *(visitor.digests() for visitor in present)),
        {upload for visitor in present for upload in visitor.uploads_in_use()},
    )


def end_visits(runtime: Runtime) -> None:
    """Where nothing is saved, a run stops once its owner has gone, and is deleted with their
    session."""
    for shelf in (each for each in runtime.shelves if each.is_used and not each.lasting):
        with shelf.lock, suppress(VlmDemoError):
            now = time.monotonic()
            present = [each for each in visitors_of(runtime) if each.expires >= now]
            watching = {each.owner for each in present if (each.left_at or now) > now - _RELOAD_S}
            for job in (job for job in shelf.running() if job.owner not in watching):
                job.stop()
            owners = {each.owner for each in present}
            for entry_id, owner in shelf.history.owners().items():
                if owner not in owners:
                    shelf.abandon(owner, entry_id)
                    for visitor in (each for each in visitors_of(runtime) if each.uses(entry_id)):
                        visitor.clear()
                    shelf.history.delete(owner, entry_id)


Session = TypeVar("Session", bound=Visitor)


class Sessions(Generic[Session]):
    """One session for each browser tab. A secret in the tab's storage finds it after a reload.

    Both keys come from the browser, so each counts only together with the request's owner.
    """

    def __init__(self, page: gr.Blocks, create: Callable[[], Session]) -> None:
        self._create = create
        self._lock = threading.RLock()
        self._by_page_load: dict[tuple[str, str | None], Session] = {}
        self._by_secret: dict[tuple[str, str], Session] = {}
        page.unload(self.leave)

    def find(self, request: gr.Request) -> Session | None:
        """Unlike `get`, this cannot take the place of a session that is about to be resumed."""
        return self._by_page_load.get((owner_of(request), request.session_hash))

    def get(self, request: gr.Request) -> Session:
        with self._lock:
            if (session := self.find(request)) is None:
                self._forget_expired()
                session = self._create()
                session.passwords.owner = owner_of(request)
                self._connect(session, request)
            session.expires, session.left_at = time.monotonic() + KEEP_FILES_S, None
            return session

    def resume(self, request: gr.Request, secret: str | None) -> Session:
        """For a page that has just loaded."""
        key = owner_of(request), secret or ""
        with self._lock:
            if (earlier := self._by_secret.get(key)) and not self.find(request):
                earlier.stop()
                earlier.settle()
                self._connect(earlier, request)
            session = self.get(request)
            if len(key[1]) == _SECRET_LENGTH:
                self._by_secret[key] = session
            return session

    def stop(self, request: gr.Request) -> None:
        self.get(request).stop()

    def leave(self, request: gr.Request) -> None:
        with self._lock:
            if (session := self.find(request)) and session.page_load == request.session_hash:
                session.leave()
                session.left_at = time.monotonic()
                session.expires = session.left_at + _RECONNECT_S

    def _connect(self, session: Session, request: gr.Request) -> None:
        session.page_load = request.session_hash
        self._by_page_load[session.owner, request.session_hash] = session
        with _visitors_lock:
            _visitors.add(session)

    def _forget_expired(self) -> None:
        now = time.monotonic()
        for key, session in list(self._by_page_load.items()):
            if session.expires < now:
                del self._by_page_load[key]
                session.leave()
                session.previews.clear()
                with _visitors_lock:
                    _visitors.discard(session)
        self._by_secret = {key: s for key, s in self._by_secret.items() if s.expires >= now}
