"""A cross-encoder, which reads a question beside a passage and scores how well they match."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from vlm_demo.core.errors import first_line

_MOST_TOKENS = 256
_BATCH = 4
_PATIENCE_S = 90  # a download that takes longer goes on, and serves later questions
_RETRY_AFTER_S = 600


class Reranker:
    """Loads once, on a thread of its own, and always runs on the CPU."""

    def __init__(self, fetch: Callable[[], Path], importing: AbstractContextManager) -> None:
        self._fetch = fetch
        self._importing = importing
        self._state = threading.Lock()
        self._in_use = threading.Lock()
        self._settled = threading.Event()
        self._started_at: float | None = None
        self._closed = False
        self._tokenizer: Any = None
        self._model: Any = None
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
        import torch

        by_length = sorted(range(len(passages)), key=lambda index: len(passages[index]))
        scores: dict[int, float] = {}
        with self._in_use, torch.inference_mode():
            for start in range(0, len(passages), _BATCH):
                batch = by_length[start : start + _BATCH]
                inputs = self._tokenizer(
                    [question] * len(batch),
                    [passages[index] for index in batch],
                    padding=True,
                    truncation=True,
                    max_length=_MOST_TOKENS,
                    return_tensors="pt",
                )
                scores.update(zip(batch, self._model(**inputs).logits[:, -1].tolist(), strict=True))
        return [scores[index] for index in range(len(passages))]

    def close(self) -> None:
        """Wait for loading, since a process that exits in the middle of it can crash."""
        with self._in_use:
            self._closed = True

    def _load(self) -> None:
        try:
            folder = self._fetch()
            with self._in_use:
                if not self._closed:
                    self._read(folder)
        except Exception as error:
            self.problem = f"{first_line(error)}."
        finally:
            self._settled.set()

    def _read(self, folder: Path) -> None:
        with self._importing:
            from transformers import AutoModelForSequenceClassification, AutoTokenizer
            from transformers.utils import logging

            logging.disable_progress_bar()
            logging.set_verbosity_error()
            self._tokenizer = AutoTokenizer.from_pretrained(folder)
            self._model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
