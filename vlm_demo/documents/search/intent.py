"""What a question wants, learnt from the examples in questions.toml."""

import tomllib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from vlm_demo.documents.search.references import names_a_part
from vlm_demo.documents.search.terms import asked, language_of, terms, words

# "looks" needs the page's picture. "summary" is of the whole document and "topic" of a part.
# "list" gathers or counts across the document.
Intent = Literal["lookup", "looks", "summary", "topic", "list", "follow-up"]

_STEM_LETTERS = 5
_WORDS_WEIGHT = 2  # beside the vectors
_RIDGE = 0.5
_CLEAR, _LIST_LEAD = 0.55, 0.1  # an example of a kind scores nearly 1
_OF_A_PART: dict[Intent, Intent] = {"summary": "topic", "list": "lookup", "follow-up": "lookup"}


@cache
def examples() -> dict[Intent, list[str]]:
    kinds = tomllib.loads(Path(__file__).with_name("questions.toml").read_text(encoding="utf-8"))
    return {kind: lines.splitlines() for kind, lines in kinds.items()}  # type: ignore[misc]


def new_subject(follow_up: str) -> str:
    """Its words that could name something new. Small talk and bare numbers do not."""
    kinds = examples()
    subjects = " ".join(each.split(" ", 1)[-1] for each in kinds["lookup"])  # past "Why" or "Warum"
    small_talk = set(terms(" ".join(kinds["follow-up"]))) - set(terms(subjects))
    kept = (word for word in words(asked(follow_up)) if not small_talk.issuperset(terms(word)))
    return " ".join(word for word in kept if not word.isdigit())


def is_specific(question: str) -> bool:
    """Unlike "Who wrote this?", which any document may answer without using those words."""
    text = asked(question)
    language = language_of(text)
    usual = terms(" ".join(chain(*examples().values())), language)
    return len(set(terms(text, language)).difference(usual)) > 1


class Judge:
    """Ridge regression on a question's words and, given an embedder, on its meaning."""

    def __init__(self, embed: Callable[[Sequence[str]], np.ndarray] | None = None) -> None:
        self._embed = embed
        texts = [text for each in examples().values() for text in each]
        seen = Counter(stem for text in texts for stem in set(_stems(text)))
        self._common = {stem for stem, count in seen.items() if count > 1}
        marks = sorted(set().union(*map(self._marks, texts)))
        self._columns = {mark: column for column, mark in enumerate(marks)}
        features = self._features(texts)
        wanted = np.repeat(np.eye(len(examples())), list(map(len, examples().values())), axis=0)
        likeness = features @ features.T + _RIDGE * np.eye(len(texts))
        self._weights = features.T @ np.linalg.solve(likeness, wanted)

    @staticmethod
    @cache
    def of_words() -> "Judge":
        return Judge()

    def intent(self, question: str) -> Intent:
        (fits,) = self._features([asked(question)]) @ self._weights
        scores = dict(zip(examples(), fits, strict=True))
        # Reading every page takes minutes, so it must be clear that a question wants it.
        if scores["summary"] + max(0, scores["topic"]) < _CLEAR:
            del scores["summary"]
        if scores["list"] < max(_CLEAR, scores["lookup"] + _LIST_LEAD):
            del scores["list"]
        kind = max(scores, key=scores.__getitem__)
        return _OF_A_PART[kind] if kind in _OF_A_PART and names_a_part(question) else kind

    def _features(self, texts: Sequence[str]) -> np.ndarray:
        rows = np.zeros((len(texts), len(self._columns)), np.float32)
        for row, marks in zip(rows, map(self._marks, texts), strict=True):
            row[[self._columns[mark] for mark in marks & self._columns.keys()]] = len(marks) ** -0.5
        rows *= _WORDS_WEIGHT**0.5
        return np.hstack([rows, self._embed(texts)]) if self._embed else rows

    def _marks(self, text: str) -> set[str]:
        """Its words, and its shape: pairs in which any subject looks alike, and how many it has."""
        stems = _stems(text)
        shape = [stem if stem in self._common else "_" for stem in stems]
        counts = {f"{len(stems).bit_length()} words", f"{shape.count('_').bit_length()} rare"}
        return {"", *counts, *stems, *map(" ".join, pairwise(["^", *shape, "$"]))}


def _stems(text: str) -> list[str]:
    return ["0" if word.isdecimal() else word[:_STEM_LETTERS] for word in words(text)]
