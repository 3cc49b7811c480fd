"""A cross-encoder, which reads a question beside a passage and scores how well they match."""

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vlm_demo.core.errors import first_line

if TYPE_CHECKING:
    from vlm_demo.documents.search.cross_encoder import CrossEncoder

_PATIENCE_S = 90  # a download that takes longer goes on, and serves later questions
_RETRY_AFTER_S = 600


class Reranker:
    """Loads once, on a thread of its own, and always runs on the CPU."""

    def __init__(self, fetch: Callable[[], Path]) -> None:
        self._fetch = fetch
        self._state = threading.Lock()
        self._in_use = threading.Lock()
        self._settled = threading.Event()
        self._started_at: float | None = None
        self._model: CrossEncoder | None = None
        self.problem = "It is still being downloaded."  # why it is not ready

    @property
    def ready(self) -> bool:
        return self._model is not None

    def start(self) -> None:
        with self._state:
            now = time.monotonic()
            if self._started_at is not None:
                has_failed = self._settled.is_set() and not self.ready
                if not has_failed or now - self._started_at < _RETRY_AFTER_S:
                    return
            self._started_at = now
            self._settled.clear()
            threading.Thread(target=self._load, name="vlm-demo-reranker", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether a search should go ahead now, with it or without."""
        self.start()
        waited = time.monotonic() - (self._started_at or 0)
        return self._settled.wait(seconds) or waited > _PATIENCE_S

    def scores(self, question: str, passages: Sequence[str]) -> list[float]:
        assert self._model is not None
        with self._in_use:  # one search already keeps every core busy
            return self._model.scores(question, passages)

    def _load(self) -> None:
        try:
            from vlm_demo.documents.search.cross_encoder import CrossEncoder

            self._model = CrossEncoder(self._fetch())
        except Exception as error:
            self.problem = f"{first_line(error)}."
        finally:
            self._settled.set()
