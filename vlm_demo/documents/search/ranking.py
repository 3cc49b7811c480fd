"""A document's pages in the order in which they may answer a question."""

import hashlib
import math
import threading
from collections import Counter
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from cachetools import LRUCache

from vlm_demo.core.events import Status
from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.search.matcher import Embedder, Matcher
from vlm_demo.documents.search.page_numbers import printed_numbers
from vlm_demo.documents.search.references import named_pages
from vlm_demo.documents.search.terms import asked, language_of, shortened, terms
from vlm_demo.documents.search.word_index import WordIndex

# Passages that are embedded, in the order of their words' scores. The second number holds if none
# of the first seems to answer. A question in another language has no such order, and takes all.
_POOLS = (64, 512)
_BATCH = 32
_CANDIDATES, _CANDIDATES_A_PAGE = 12, 2  # for the reranker
# Beside the words' score, which runs from 0 to 1:
_COSINE_WEIGHT, _LOGIT_WEIGHT, _CONTEXT_WEIGHT, _HINT_WEIGHT = 3, 0.07, 0.5, 0.2
_LEAST_KNOWN = 0.5  # of a question's words
_FOREIGN_WEIGHT = 0.25  # of the words' score, at most: across languages, many match by chance
_UNLIKELY = 0.1  # a score of the reranker
_REMOTE_SCORE, _REMOTE_COSINE, _REMOTE_FOREIGN_COSINE = 0.01, 0.65, 0.58
_FAR_COSINE = 0.6  # the reranker gives short passages a few percent, whatever the question
_REMEMBERED_QUESTIONS = 256


@dataclass(frozen=True)
class Ranking:
    named: tuple[int, ...]  # by the question itself
    matching: tuple[int, ...] = ()  # the other pages that may answer it, best first
    scores: Mapping[int, float] = field(default_factory=dict)  # of the first few, from 0 to 1
    passages: Mapping[int, str] = field(default_factory=dict)  # that have those scores
    margin: float = 0.0  # from 0 to 1
    is_remote: bool = False  # from all that the document says, which words alone cannot tell

    @property
    def pages(self) -> tuple[int, ...]:
        return self.named + self.matching


class PageIndex:
    """Of the pages as they were when it was built. It adds to `vectors` those that it needs."""

    def __init__(
        self,
        pages: Mapping[int, PageText],
        page_count: int,
        vectors: dict[str, bytes] | None = None,
    ) -> None:
        self.page_count = page_count
        self.numbers = printed_numbers(pages)
        self.printed = {page: shown for page, shown in self.numbers.items() if shown != str(page)}
        self._texts = {page: pages[page].text for page in sorted(pages) if pages[page].text}
        inked = (n for n, text in pages.items() if text.unread or text.is_textless)
        self._not_blank = dict(sorted({**dict.fromkeys(inked, ""), **self._texts}.items()))
        self.words = WordIndex(self._texts)
        self._pictured = np.array([bool(pages[page].reason) for page in self.words.pages], bool)
        self._vectors = {} if vectors is None else vectors
        self._lock = threading.Lock()
        self._rankings: LRUCache[object, Ranking] = LRUCache(_REMEMBERED_QUESTIONS)

    def is_foreign(self, question: str) -> bool:
        """Whether the question's words are mostly not the document's."""
        return self._differs(question) or self.words.known_share(question) < _LEAST_KNOWN

    def found_only_elsewhere(self, words: str, pages: Sequence[int]) -> bool:
        """Whether the document has one of these words, but not on these pages."""
        language = self.words.language
        here = {term for page in pages for term in terms(self._texts.get(page, ""), language)}
        missing = (word for word in words.split() if not here.issuperset(terms(word, language)))
        return any(self.words.known_share(word) == 1 for word in missing)

    def rank(
        self,
        question: str,
        matcher: Matcher,
        context: str = "",
        within: Collection[int] | None = None,
    ) -> Generator[Status, None, Ranking]:
        """`context` is an earlier question that this one leans on.

        The result never depends on which vectors happen to be there already.
        """
        question, context = shortened(question), asked(context)
        key = (question, context, matcher.embedder, matcher.reranker, within and tuple(within))
        with self._lock:  # the stages and sides of one action share a search
            if ranking := self._rankings.get(key):
                return ranking
        allowed = np.flatnonzero(np.isin(self.words.pages, list(within or self._texts)))
        ranking = yield from self._rank(question, matcher, context, allowed)
        with self._lock:
            self._rankings[key] = ranking
        return ranking

    def _differs(self, question: str) -> bool:
        return language_of(asked(question), self.words.language) != self.words.language

    def _rank(
        self, question: str, matcher: Matcher, context: str, allowed: np.ndarray
    ) -> Generator[Status, None, Ranking]:
        named = tuple(named_pages(question, self.page_count, self._not_blank, self.numbers))
        own, known = self.words.scores(question), self.words.known_share(question)
        weight = np.clip(known, 0.01, _FOREIGN_WEIGHT if self._differs(question) else 1)
        fused = weight * own + _CONTEXT_WEIGHT * self.words.scores(context)
        order = allowed[np.argsort(-fused[allowed], kind="stable")]
        both, is_foreign = f"{context} {asked(question)}".strip(), self.is_foreign(question)
        if not (matcher.embedder and len(order)):
            return self._reranked(both, matcher, named, order[own[order] > 0], fused)
        # A first page says what the document is, and OCR says little of a picture.
        pictured = self._pictured & (matcher.intent(question) in ("looks", "list"))
        fused += _HINT_WEIGHT * ((self.words.pages == 1) | pictured)
        meant, earlier = matcher.embedder.vectors([question, context or question])
        for size in [len(order)] if is_foreign and not named else _POOLS:
            pool = order[:size]
            vectors = yield from self._embedded(pool, matcher.embedder)
            cosines = np.einsum(
                "pw,w->p", vectors, meant + _CONTEXT_WEIGHT * earlier * bool(context)
            )
            scores = fused.copy()
            scores[pool] += _COSINE_WEIGHT * (1 + cosines)
            best_first = order[np.argsort(-scores[order], kind="stable")]
            ranking = self._reranked(both, matcher, named, best_first, scores)
            best = max(ranking.scores.values(), default=0)
            if named or best >= _UNLIKELY or size >= len(order):
                break
        near = _REMOTE_FOREIGN_COSINE if self._differs(question) else _REMOTE_COSINE
        is_remote = best < _REMOTE_SCORE and cosines.max() < near and known <= _LEAST_KNOWN
        if not (known or self._differs(question)):
            is_remote |= best < _UNLIKELY and cosines.max() < _FAR_COSINE
        return replace(ranking, is_remote=bool(is_remote and not named))

    def _reranked(
        self,
        question: str,
        matcher: Matcher,
        named: tuple[int, ...],
        order: np.ndarray,
        fused: np.ndarray,
    ) -> Ranking:
        """No one score is reliable alone, so a page's best of each kind are added."""
        totals: dict[int, float] = {}
        taken: Counter[int] = Counter()
        candidates: list[tuple[int, str]] = []
        for n, page in zip(order, self.words.pages[order].tolist(), strict=True):
            totals.setdefault(page, float(fused[n]))
            taken[page] += 1
            if taken[page] <= _CANDIDATES_A_PAGE and len(candidates) < _CANDIDATES:
                candidates.append((page, self.words.passages[n]))
        judged = matcher.scores(question, [text for _, text in candidates])
        scores, passages = {}, {}
        for score, (page, text) in sorted(zip(judged, candidates, strict=True)):
            scores[page], passages[page] = score, text
        for page, score in scores.items() if matcher.reranker else ():
            totals[page] += _LOGIT_WEIGHT * math.log(score / max(1 - score, 1e-9))
        pages = sorted(totals, key=lambda page: (page not in scores, -totals[page]))
        lead = totals[pages[0]] - totals[pages[1]] if len(scores) > 1 else len(scores)
        matching = tuple(page for page in pages if page not in named)
        return Ranking(named, matching, scores, passages, min(1.0, 1.0 if named else lead))

    def _embedded(
        self, pool: np.ndarray, embedder: Embedder
    ) -> Generator[Status, None, np.ndarray]:
        texts = [self.words.passages[n] for n in pool]
        keys = [_digest(f"{embedder.name}\n{text}") for text in texts]
        new = [each for each in zip(keys, texts, strict=True) if each[0] not in self._vectors]
        for start in range(0, len(new), _BATCH):
            yield Status(f"Searching passage {start + 1:,} of {len(new):,}")
            batch = dict(new[start : start + _BATCH])
            vectors = embedder.vectors(list(batch.values())).astype("<f2")
            self._vectors.update(zip(batch, map(np.ndarray.tobytes, vectors), strict=True))
        return np.array([np.frombuffer(self._vectors[key], "<f2") for key in keys], np.float32)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:20]
