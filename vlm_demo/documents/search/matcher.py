"""What a question wants, and how well texts answer it, in any language."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from vlm_demo.core.cgroups import usable_cores
from vlm_demo.core.errors import UnusableModelError
from vlm_demo.core.events import Status
from vlm_demo.documents.search.encoder import Encoder
from vlm_demo.documents.search.intent import Intent, Judge
from vlm_demo.documents.search.loader import Loader
from vlm_demo.documents.search.terms import terms

_MOST_TOKENS = 320
_HEADS = (("pooler.dense", "classifier"), ("classifier.dense", "classifier.out_proj"))
_in_use = threading.Lock()  # callers take turns, since one already keeps every core busy


class Embedder:
    """Texts that mean the same get vectors that lie close, whatever their languages."""

    def __init__(self, folder: Path, name: str = "") -> None:
        self.name = name
        self._encoder = Encoder(folder, _MOST_TOKENS, quick=True)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.vectors)

    def vectors(self, texts: Sequence[str]) -> np.ndarray:
        """Of length 1, a row for each text."""
        rows = _each(self._encoder.first_state, texts)
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


class Reranker:
    """A cross-encoder: slower and surer than vectors, since it reads both texts together."""

    def __init__(self, folder: Path) -> None:
        self._encoder = Encoder(folder, _MOST_TOKENS, quick=True)
        heads = [head for head in _HEADS if f"{head[1]}.weight" in self._encoder.names]
        if not heads:
            raise UnusableModelError(f"{folder} is not a cross-encoder; name another.")
        self._head = heads[0]

    def logits(self, question: str, texts: Sequence[str]) -> np.ndarray:
        return _each(partial(self._logit, question), texts)

    def _logit(self, question: str, text: str) -> np.ndarray:
        encoder, (dense, output) = self._encoder, self._head
        first = encoder.first_state(question, text)
        return encoder.linear(output, np.tanh(encoder.linear(dense, first)))[-1]


class Matcher:
    """Shared by all documents. It goes by words alone for as long as its models are missing."""

    def __init__(
        self, embedder: Loader[Embedder] | None = None, reranker: Loader[Reranker] | None = None
    ) -> None:
        self._embedder, self._reranker = embedder, reranker
        self._loaders = [each for each in (embedder, reranker) if each]

    @property
    def embedder(self) -> Embedder | None:
        return self._embedder.model if self._embedder else None

    @property
    def reranker(self) -> Reranker | None:
        return self._reranker.model if self._reranker else None

    def start(self) -> None:
        for loader in self._loaders:
            loader.start()

    def load(self, *, reranker: bool = True) -> Iterator[Status]:
        for loader in self._loaders:
            if reranker or loader is not self._reranker:
                yield from loader.load()

    def notes(self) -> list[str]:
        missing = (each for each in self._loaders if not each.model)
        return [f"Pages were ranked without the {each.title}. {each.problem}" for each in missing]

    def intent(self, question: str) -> Intent:
        return (self.embedder.judge if self.embedder else Judge.of_words()).intent(question)

    def embed(self, texts: Sequence[str]) -> np.ndarray | None:
        return self.embedder.vectors(texts) if self.embedder and texts else None

    def scores(self, question: str, texts: Sequence[str]) -> list[float]:
        """From 0 to 1: how likely each text is to answer the question."""
        if self.reranker:
            return (1 / (1 + np.exp(-self.reranker.logits(question, texts)))).tolist()
        wanted = set(terms(question))
        return [len(wanted.intersection(terms(text))) / max(1, len(wanted)) for text in texts]


def _each(function: Callable[[str], np.ndarray], texts: Sequence[str]) -> np.ndarray:
    """A thread takes whole texts: a library's own threads crawl when a model shares the cores."""
    with _in_use, ThreadPoolExecutor(usable_cores()) as threads:
        return np.array(list(threads.map(function, texts)))
