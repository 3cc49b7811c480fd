"""What the server keeps for one open browser tab."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Cancellation
from vlm_demo.ui.previews import Previews, previews_root
from vlm_demo.ui.tray import Tray

KEEP_FILES_S = 24 * 3600
_RECONNECT_S = 3600  # a dropped connection looks like a closed tab, and may come back


class Visitor:
    """Files, previews and the one run that may be under way; each tab adds its own work."""

    def __init__(self, runtime: Runtime) -> None:
        self.passwords: dict[str, str] = {}
        self.previews = Previews(previews_root(runtime.settings.data_dir))
        self.tray = Tray(runtime.files, self.previews, self.passwords)
        self._lock = threading.Lock()
        self._run: Cancellation | None = None

    @property
    def busy(self) -> bool:
        return self._run is not None and not self._run.cancelled

    @contextmanager
    def run(self) -> Iterator[Cancellation]:
        """Leaving the block, as a closed tab makes Gradio do, cancels whatever is left."""
        with self._lock:
            if self.busy:
                raise InputError("The model is still answering: wait for it, or press Stop.")
            self._run = cancellation = Cancellation()
        try:
            yield cancellation
        finally:
            cancellation.cancel()

    def stop(self) -> None:
        if self._run:
            self._run.cancel()

    def close(self) -> None:
        self.stop()
        self.previews.clear()


Session = TypeVar("Session", bound=Visitor)


class Sessions(Generic[Session]):
    """One session for each browser tab, made at its first event."""

    def __init__(self, page: gr.Blocks, create: Callable[[], Session]) -> None:
        self._create = create
        self._lock = threading.Lock()
        self._open: dict[str | None, Session] = {}
        self._expires: dict[str | None, float] = {}
        page.unload(self._leave)

    def get(self, request: gr.Request) -> Session:
        key, now = request.session_hash, time.monotonic()
        with self._lock:
            self._expires[key] = now + KEEP_FILES_S
            for old in [old for old, expiry in self._expires.items() if expiry < now]:
                del self._expires[old]
                self._open.pop(old).close()
            if key not in self._open:
                self._open[key] = self._create()
            return self._open[key]

    def _leave(self, request: gr.Request) -> None:
        with self._lock:
            if session := self._open.get(request.session_hash):
                session.stop()
                self._expires[request.session_hash] = time.monotonic() + _RECONNECT_S
