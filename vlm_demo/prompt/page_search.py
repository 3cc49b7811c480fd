"""Which pages of one document a question is about, and how they were found."""

import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Literal

from vlm_demo.core.events import Status
from vlm_demo.documents.contents import Contents
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.ocr import unread_note
from vlm_demo.documents.search.intent import is_specific, new_subject
from vlm_demo.documents.search.references import missing_pages
from vlm_demo.media.page_ranges import format_pages, name_pages
from vlm_demo.prompt.files import OpenFile

Method = Literal["search", "named", "overview", "unmatched", "textless"]

_HEARTBEAT_S = 0.2
_PATIENCE_S = 8
_CLEAR = 0.6  # a page's score
_LONGEST_CHAIN = 100  # of follow-ups; it bounds the recursion
_HOW: dict[Method, str] = {
    "search": "the best matches for the question",
    "named": "what the question names comes first",
    "overview": "the answer rests only on this spread of pages",
    "unmatched": "no page's text matches the question, so the answer rests only on this spread",
    "textless": "it has no text to search, so the answer rests only on this spread of pages",
}


@dataclass(frozen=True)
class FoundPages:
    pages: tuple[int, ...]  # best first
    method: Method
    printed: Mapping[int, str] = field(default_factory=dict)  # where it differs from the place
    notes: tuple[str, ...] = ()  # what limited the search
    asked_ago: int = 0  # how many follow-ups have kept these pages
    scores: Mapping[int, float] = field(default_factory=dict)  # as `Matcher.scores` gives them
    passages: Mapping[int, str] = field(default_factory=dict)  # each page's best lines
    margin: float = 0.0  # from 0 to 1: how far the first page leads the second
    is_partial: bool = False  # some pages were not searched
    nothing_bears: bool = False  # every page was searched, and none has to do with the question
    context: str = ""  # the earlier question that this one leans on

    @property
    def how(self) -> str:
        kept = "the same pages as for the question before"
        if self.method in ("search", "named"):
            return kept if self.asked_ago else _HOW[self.method]
        return f"{kept}; {_HOW['overview']}" if self.asked_ago else _HOW[self.method]


@dataclass(frozen=True)
class PageSearch:
    documents: Documents
    file: OpenFile
    count: int

    def follow(self, questions: Sequence[str]) -> Generator[Status, None, FoundPages]:
        """The pages for the last of the questions that have been asked of this document."""
        *earlier, question = questions[-_LONGEST_CHAIN:]
        if not earlier:
            return (yield from self.find(question))
        yield from self.documents.matcher.load(reranker=False)
        if self.documents.matcher.intent(question) != "follow-up":
            found = yield from self.find(question)
            if found.method in ("search", "named", "overview"):
                return found
        before = yield from self.follow(earlier)
        context = earlier[-1 - before.asked_ago]
        if subject := new_subject(question):
            index = (yield from self.indexed(_PATIENCE_S)).page_index()
            if index.is_foreign(context) or index.found_only_elsewhere(subject, before.pages):
                new = yield from self.find(question, context)
                if new.method in ("search", "named"):
                    return _with_both(replace(new, context=context, nothing_bears=False), before)
        return replace(before, asked_ago=before.asked_ago + 1, context=context, nothing_bears=False)

    def find(self, question: str, context: str = "") -> Generator[Status, None, FoundPages]:
        """While an upload's OCR goes on, this waits only until a page clearly answers."""
        matcher, waiting = self.documents.matcher, ""
        matcher.start()
        yield from matcher.load(reranker=False)
        if matcher.intent(question) == "summary":
            return FoundPages(self._spread(), "overview")
        while True:
            contents = yield from self.indexed(_PATIENCE_S, waiting)
            is_last_try = not contents.scans_go_on
            yield from matcher.load()
            found = yield from self._search(contents, question, context)
            is_clear = found.method == "named" or found.scores.get(found.pages[0], 0) >= _CLEAR
            if is_last_try or is_clear:
                return found
            waiting = ". No page so far answers the question; cancel indexing to ask anyway"

    def indexed(
        self, patience_s: float = math.inf, remark: str = ""
    ) -> Generator[Status, None, Contents]:
        """After `patience_s`, OCR that somebody else keeps going is no longer waited for."""
        indexing = self.documents.index(self.file.media, self.file.key, insist=False)
        until = time.monotonic() + patience_s
        try:
            while not indexing.wait(_HEARTBEAT_S):
                yield Status(f"{indexing.status} in {self.file.attachment.name}{remark}")
                if time.monotonic() > until and indexing.contents.scans_go_on:
                    break
        finally:
            indexing.cancel()
        return indexing.contents

    def _search(
        self, contents: Contents, question: str, context: str
    ) -> Generator[Status, None, FoundPages]:
        matcher, allowed, name = self.documents.matcher, self.file.pages, self.file.attachment.name
        yield Status(f"Searching {name}")
        notes = [*self.gaps(contents), *matcher.notes()]
        is_partial = not set(contents.unread()).isdisjoint(allowed)
        index, embedded = contents.page_index(), len(contents.vectors)
        try:
            ranking = yield from index.rank(question, matcher, context, allowed)
        finally:  # after Stop too
            if len(contents.vectors) > embedded:
                contents.store()
        if missing := missing_pages(question, index.page_count, index.numbers):
            notes.append(f"{name} has no page {missing[0]}; it has {index.page_count} pages.")
        if more := format_pages(ranking.named[self.count :]):
            notes.append(
                f"The question may also mean page {more} of {name};"
                " pick pages to read more at once."
            )
        intent = matcher.intent(question)
        texts = contents.pages.copy().values()
        has_read_all = not (is_partial or any(text.unread or text.is_textless for text in texts))
        is_remote = ranking.is_remote and is_specific(question)
        found = FoundPages(
            self._spread(),
            "unmatched" if index.words.has_text else "textless",
            index.printed,
            tuple(notes),
            scores=ranking.scores,
            passages=ranking.passages,
            margin=ranking.margin,
            is_partial=is_partial,
            nothing_bears=is_remote and has_read_all and intent == "lookup",
        )
        if not (pages := [page for page in ranking.pages if page in allowed]):
            return found
        if kind := {"topic": "summary", "list": "list"}.get(intent):
            notes.append(f"A {kind} rests only on the pages that were read.")
        # With few matches, the next page is the likeliest to hold the rest of a table or a list.
        nearby = (page + step for step in (1, -1) for page in pages)
        ordered = dict.fromkeys(chain(pages, nearby, allowed))
        best = tuple(islice((page for page in ordered if page in allowed), self.count))
        method: Method = "named" if ranking.named else "search"
        return replace(found, pages=best, method=method, notes=tuple(notes))

    def _spread(self) -> tuple[int, ...]:
        """The first page and others at even steps, ordered so that any few lie far apart."""
        pages = self.file.pages
        count = min(self.count, len(pages))
        # Reversed binary digits give 0, 1/2, 1/4, 3/4 and so on.
        steps = sorted(range(count), key=lambda step: f"{step:016b}"[::-1])
        return tuple(pages[step * len(pages) // count] for step in steps)

    def gaps(self, contents: Contents) -> Iterator[str]:
        """So that a page with ink on it never passes for one that has nothing to find."""
        if unsearched := contents.unread():
            cause = contents.problem or "Indexing was cancelled before it finished."
            cause = "OCR is still at work; ask again later." if contents.scans_go_on else cause
            cause = "That much of the file could not be read." if contents.complete else cause
            yield f"Did not fully search {self._describe(unsearched)}. {cause}"
        texts = {page: contents.pages[page] for page in self.file.pages if page in contents.pages}
        if unread := [page for page, text in texts.items() if text.unread]:
            is_most = all(texts[page].unread == "most" for page in unread)
            yield unread_note("most" if is_most else "some", self._describe(unread))
        if textless := [page for page, text in texts.items() if text.is_textless]:
            yield f"Search found marks but no text on {self._describe(textless)}."

    def _describe(self, pages: Sequence[int]) -> str:
        return f"{name_pages(pages)} of {self.file.attachment.name}"


def _with_both(new: FoundPages, before: FoundPages) -> FoundPages:
    """For a question that names something new, and may need what "it" stands for too."""
    in_turn = dict.fromkeys(chain.from_iterable(zip(new.pages, before.pages, strict=True)))
    return replace(new, pages=tuple(in_turn)[: len(new.pages)])
