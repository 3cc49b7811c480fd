"""A small model that is fetched and loaded once, in the background, and can be done without."""

import atexit
import math
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from vlm_demo.core.errors import first_line
from vlm_demo.core.events import Status

Model = TypeVar("Model")
Report = Callable[[str], None]

_HEARTBEAT_S = 0.2
_PATIENCE_S = 60  # without progress; the download goes on, and may serve later questions
_RETRY_AFTER_S = 600
_building = threading.Lock()
atexit.register(_building.acquire)  # a process that exits in the middle of native code can crash


class Loader(Generic[Model]):
    def __init__(
        self, title: str, fetch: Callable[[Report], Path], build: Callable[[Path], Model]
    ) -> None:
        self.title = title
        self.model: Model | None = None
        self.problem = "It is still being downloaded."  # why there is no model
        self._fetch, self._build = fetch, build
        self._lock = threading.Lock()
        self._settled = threading.Event()
        self._status, self._heard_at = "", -math.inf

    def start(self) -> None:
        with self._lock:
            is_loading = math.isfinite(self._heard_at) and not self._settled.is_set()
            if self.model or is_loading or time.monotonic() - self._heard_at < _RETRY_AFTER_S:
                return
            self._report(f"Loading the {self.title}")
            self._settled.clear()
            threading.Thread(target=self._load, name="vlm-demo-loader", daemon=True).start()

    def load(self) -> Iterator[Status]:
        """Ends when the caller should go ahead, with the model or without."""
        self.start()
        while time.monotonic() - self._heard_at < _PATIENCE_S:
            if self._settled.wait(_HEARTBEAT_S):
                return
            yield Status(self._status)

    def _report(self, status: str) -> None:
        self._status, self._heard_at = status, time.monotonic()

    def _load(self) -> None:
        try:
            folder = self._fetch(self._report)
            self._report(f"Loading the {self.title}")
            with _building:
                self.model = self._build(folder)
        except Exception as error:
            self.problem = f"{first_line(error)}."
        self._settled.set()
