"""What a question wants, and how well texts answer it, in any language."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from vlm_demo.core.events import Status
from vlm_demo.documents.search import wording
from vlm_demo.documents.search.reranker import Reranker
from vlm_demo.documents.search.terms import terms

# "summary" is of the whole document and "topic" of a part; "list" gathers or counts across it.
Intent = Literal["lookup", "summary", "topic", "list", "follow-up"]


class Matcher:
    """Works on words alone for as long as its models are missing."""

    def __init__(self, reranker: Reranker | None = None) -> None:
        self._reranker = reranker

    def load(self) -> Iterator[Status]:
        while self._reranker and not self._reranker.wait(0.2):
            yield Status("Loading the search models")

    def intent(self, question: str) -> Intent:
        if wording.wants_summary(question) or wording.wants_overview(question):
            return "summary" if wording.wants_overview(question) else "topic"
        return "follow-up" if wording.may_follow_up(question) else "lookup"

    def scores(self, question: str, texts: Sequence[str]) -> list[float]:
        """From 0 to 1: how likely each text is to answer the question."""
        if self._reranker and self._reranker.ready:
            return [1 / (1 + math.exp(-each)) for each in self._reranker.scores(question, texts)]
        wanted = set(terms(question))
        return [len(wanted.intersection(terms(text))) / max(1, len(wanted)) for text in texts]
