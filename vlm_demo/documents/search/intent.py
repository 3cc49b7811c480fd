"""What a question wants, learnt from the examples in questions.toml."""

import tomllib
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from vlm_demo.documents.search.terms import asked, words

# "looks" needs the page's picture. "summary" is of the whole document and "topic" of a part.
# "list" gathers or counts across the document.
Intent = Literal["lookup", "looks", "summary", "topic", "list", "follow-up"]

_STEM_LETTERS = 5
_WORDS_WEIGHT = 0.5  # beside the vectors
_RIDGE = 0.2
# Reading every page takes minutes, so those kinds must win clearly.
_HANDICAPS = {"summary": 0.1, "list": 0.2}


@cache
def examples() -> dict[Intent, list[str]]:
    kinds = tomllib.loads(Path(__file__).with_name("questions.toml").read_text(encoding="utf-8"))
    return {kind: lines.splitlines() for kind, lines in kinds.items()}  # type: ignore[misc]


class Judge:
    """Ridge regression on a question's words and, given an embedder, on its meaning."""

    def __init__(self, embed: Callable[[Sequence[str]], np.ndarray] | None = None) -> None:
        self._embed = embed
        texts = [text for each in examples().values() for text in each]
        self._vocabulary = sorted(set().union(*map(_marks, texts)))
        features = self._features(texts)
        wanted = np.repeat(np.eye(len(examples())), list(map(len, examples().values())), axis=0)
        likeness = features @ features.T + _RIDGE * np.eye(len(texts))
        self._weights = features.T @ np.linalg.solve(likeness, wanted)

    @staticmethod
    @cache
    def of_words() -> "Judge":
        return Judge()

    def intent(self, question: str) -> Intent:
        scores = self.scores(question)
        return max(scores, key=lambda kind: scores[kind] - _HANDICAPS.get(kind, 0))

    def scores(self, question: str) -> dict[Intent, float]:
        (scores,) = self._features([asked(question)]) @ self._weights
        return dict(zip(examples(), scores.tolist(), strict=True))

    def _features(self, texts: Sequence[str]) -> np.ndarray:
        rows = np.array(
            [
                np.array([mark in marks for mark in self._vocabulary]) / len(marks) ** 0.5
                for marks in map(_marks, texts)
            ]
        )
        return np.hstack([_WORDS_WEIGHT**0.5 * rows, self._embed(texts)]) if self._embed else rows


def _marks(text: str) -> set[str]:
    """The beginnings of its words, alone and in pairs, and its length."""
    stems = ["0" if word.isdecimal() else word[:_STEM_LETTERS] for word in words(text)]
    return {"", f"#{len(stems).bit_length()}", *stems, *map(" ".join, pairwise(["", *stems, ""]))}
