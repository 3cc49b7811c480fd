"""A document's pages in the order in which they may answer a question, and their numbers."""

import logging
import math
import re
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import bm25s
from cachetools import LRUCache

from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.search.matcher import Reranker
from vlm_demo.documents.search.terms import ROMAN, terms, value_of, with_pairs
from vlm_demo.documents.search.wording import named_pages, subject

_CANDIDATES = 16
_PASSAGE_WORDS = 150
_PAIR_WEIGHT = 0.3
_CONTEXT_WEIGHT = 0.5
_FUSION_OFFSET = 2
_REMEMBERED_QUESTIONS = 256
_NUMBER = rf"(\d{{1,4}}|{ROMAN})"
_AT_AN_EDGE = (
    re.compile(rf"^\W*{_NUMBER}(?:\s|\W*$)"),
    re.compile(rf"(?:^|\s){_NUMBER}\W*$"),
    re.compile(rf"\bpage {_NUMBER}\b"),
)
_EDGE_LINES = 2
_NEIGHBOURS = 4

logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG


@dataclass(frozen=True)
class Ranking:
    named: tuple[int, ...]  # by the question itself
    matching: tuple[int, ...]  # the other pages that share a word with it, best first

    @property
    def pages(self) -> tuple[int, ...]:
        return self.named + self.matching


class PageIndex:
    """BM25 over the pages as they were when it was built."""

    def __init__(self, pages: Mapping[int, PageText], page_count: int) -> None:
        self.page_count = page_count
        self.numbers = _printed_numbers(pages)
        self.printed = {page: shown for page, shown in self.numbers.items() if shown != str(page)}
        self._texts = {page: pages[page].text for page in sorted(pages) if pages[page].text}
        inked = (n for n, text in pages.items() if text.unread or text.is_textless)
        self._not_blank = dict(sorted({**dict.fromkeys(inked, ""), **self._texts}.items()))
        self._vocabulary: dict[str, int] = {}
        self._pages_with: Counter[str] = Counter()
        corpus = [self._enter(text) for text in self._texts.values()]
        self._bm25 = bm25s.BM25()
        if self._vocabulary:
            self._bm25.index(
                (corpus, self._vocabulary), create_empty_token=False, show_progress=False
            )
        self._lock = threading.Lock()
        self._rankings: LRUCache[object, Ranking] = LRUCache(_REMEMBERED_QUESTIONS)

    @property
    def has_text(self) -> bool:
        return bool(self._vocabulary)

    def found_only_elsewhere(self, wanted: set[str], pages: Sequence[int]) -> bool:
        """Whether the document has one of these terms, but not on these pages."""
        here = {term for page in pages for term in terms(self._texts.get(page, ""))}
        return any(term in self._vocabulary for term in wanted - here)

    def rank(self, question: str, reranker: Reranker | None = None, context: str = "") -> Ranking:
        """`context` is an earlier question; it only reorders the pages that match this one."""
        question, context = subject(question), subject(context)
        key = (question, context, reranker is not None)
        with self._lock:  # stages and sides that ask at the same moment share one search
            if key not in self._rankings:
                named = named_pages(question, self.page_count, self._not_blank, self.numbers)
                pages = [page for page in self._by_words(question, context) if page not in named]
                if reranker and len(pages) > 1:
                    both = f"{context} {question}".strip()
                    pages[:_CANDIDATES] = self._reranked(both, pages[:_CANDIDATES], reranker)
                self._rankings[key] = Ranking(tuple(named), tuple(pages))
            return self._rankings[key]

    def _enter(self, text: str) -> list[int]:
        words = terms(text)
        self._pages_with.update(set(words))
        vocabulary = self._vocabulary
        return [vocabulary.setdefault(term, len(vocabulary)) for term in with_pairs(words)]

    def _by_words(self, question: str, context: str) -> list[int]:
        own, earlier = self._scores(question), self._scores(context)
        matching = [page for page in own if own[page] > 0]
        return sorted(matching, key=lambda p: -own[p] - _CONTEXT_WEIGHT * earlier.get(p, 0.0))

    def _scores(self, question: str) -> dict[int, float]:
        known = [t for t in dict.fromkeys(with_pairs(terms(question))) if t in self._vocabulary]
        if not known:
            return {}
        scores = self._bm25.get_scores([term for term in known if " " not in term])
        if pairs := [term for term in known if " " in term]:
            scores = scores + _PAIR_WEIGHT * self._bm25.get_scores(pairs)
        return dict(zip(self._texts, scores.tolist(), strict=True))

    def _reranked(self, question: str, pages: list[int], reranker: Reranker) -> list[int]:
        """Neither order is reliable alone, so each page scores by its place in both."""
        weights = {
            term: math.log(1 + len(self._texts) / self._pages_with[term])
            for term in terms(question)
            if term in self._pages_with
        }
        passages = [_best_passage(self._texts[page], weights) for page in pages]
        scores = dict(zip(pages, reranker.logits(question, passages), strict=True))
        orders = (pages, sorted(pages, key=lambda page: -scores[page]))
        return sorted(pages, key=lambda p: -sum(1 / (_FUSION_OFFSET + o.index(p)) for o in orders))


def _best_passage(text: str, weights: Mapping[str, float]) -> str:
    """The stretch of a page that holds most of the question's rarer words."""
    step = _PASSAGE_WORDS // 3
    words = [word for word in text.split() if word.strip(".")]
    starts = range(0, max(1, len(words) - _PASSAGE_WORDS + step), step)
    passages = (" ".join(words[start : start + _PASSAGE_WORDS]) for start in starts)
    return max(passages, key=lambda p: sum(weights[t] for t in sorted(weights.keys() & terms(p))))


def _printed_numbers(pages: Mapping[int, PageText]) -> dict[int, str]:
    """A number at a page's edge counts if its neighbours count along."""
    found = {page: _edge_numbers(text.text, page) for page, text in pages.items()}
    counted = {}
    for page, candidates in found.items():
        nearby = [found.get(page + step, {}) for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1)]
        support = {series: sum(series in each for each in nearby) for series in candidates}
        best = max(support, key=support.__getitem__, default=None)
        if best and support[best] >= 3:
            counted[page] = candidates[best]
    counted = _with_gaps_filled(counted)
    numbers = {n: text.declared_number(n) or counted.get(n, "") for n, text in pages.items()}
    return {page: number for page, number in numbers.items() if number}


def _edge_numbers(text: str, page: int) -> dict[tuple[bool, int], str]:
    """By the series that each would belong to: its kind of numeral, and its offset."""
    lines = text.lower().splitlines()
    edges = [*lines[:_EDGE_LINES], *lines[-_EDGE_LINES:]]
    matches = (pattern.search(line) for line in edges for pattern in _AT_AN_EDGE)
    numbers = (match[1].lstrip("0") for match in matches if match)
    return {(n.isdecimal(), page - value_of(n)): n for n in numbers if n}


def _with_gaps_filled(counted: dict[int, str]) -> dict[int, str]:
    """A chapter's first page, or a full-page figure, often shows no number."""
    filled = dict(counted)
    pages = sorted(page for page, number in counted.items() if number.isdecimal())
    for before, after in pairwise(pages):
        offset = before - int(counted[before])
        if offset == after - int(counted[after]):
            filled |= {page: str(page - offset) for page in range(before, after)}
    return filled
