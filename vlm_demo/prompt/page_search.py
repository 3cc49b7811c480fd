"""Which pages of one document a question is about, and how they were found."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Literal

from vlm_demo.core.events import Status
from vlm_demo.documents.contents import Contents
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.ocr import unread_note
from vlm_demo.documents.search import wording
from vlm_demo.media.page_ranges import format_pages, name_pages
from vlm_demo.prompt.files import OpenFile

Method = Literal["search", "named", "overview", "unmatched", "textless"]

_HEARTBEAT_S = 0.2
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

    @property
    def nothing_bears(self) -> bool:
        """Every page was searched, and none has to do with the question."""
        return self.method == "unmatched" and not self.is_partial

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
        if not earlier or wording.starts_afresh(question):
            return (yield from self.find(question))
        if not wording.may_follow_up(question):
            choice = yield from self.find(question)
            if choice.method in ("search", "named"):
                return choice
        before = yield from self.follow(earlier)
        if topic := wording.topic_terms(question):
            contents = yield from self.indexed()
            if contents.page_index().found_only_elsewhere(topic, before.pages):
                new = yield from self.find(question, context=earlier[-1 - before.asked_ago])
                return _with_both(before, new) if wording.refers_back(question) else new
        return replace(before, asked_ago=before.asked_ago + 1)

    def find(self, question: str, context: str = "") -> Generator[Status, None, FoundPages]:
        if wording.wants_overview(question):
            return FoundPages(self._spread(), "overview")
        matcher = self.documents.matcher
        matcher.start()
        contents = yield from self.indexed()
        index, allowed, name = contents.page_index(), self.file.pages, self.file.attachment.name
        yield from matcher.load()
        yield Status(f"Searching {name}")
        notes = [*self.gaps(contents), *matcher.notes()]
        ranking = index.rank(question, matcher.reranker, context)
        if missing := wording.missing_pages(question, index.page_count, index.numbers):
            notes.append(f"{name} has no page {missing[0]}; it has {index.page_count} pages.")
        if more := format_pages(ranking.named[self.count :]):
            notes.append(
                f"The question may also mean page {more} of {name};"
                " pick pages to read more at once."
            )
        pages = [page for page in ranking.pages if page in allowed]
        if not pages:
            method: Method = "unmatched" if index.has_text else "textless"
            return FoundPages(self._spread(), method, index.printed, tuple(notes))
        if wording.wants_summary(question):
            notes.append("A summary rests only on the pages that were read.")
        # With few matches, the next page is the likeliest to hold the rest of a table or a list.
        nearby = (page + step for step in (1, -1) for page in pages)
        ordered = dict.fromkeys(chain(pages, nearby, allowed))
        best = tuple(islice((page for page in ordered if page in allowed), self.count))
        return FoundPages(best, "named" if ranking.named else "search", index.printed, tuple(notes))

    def _spread(self) -> tuple[int, ...]:
        """The first page and others at even steps, ordered so that any few lie far apart."""
        pages = self.file.pages
        count = min(self.count, len(pages))
        # Reversed binary digits give 0, 1/2, 1/4, 3/4 and so on.
        steps = sorted(range(count), key=lambda step: f"{step:016b}"[::-1])
        return tuple(pages[step * len(pages) // count] for step in steps)

    def indexed(self) -> Generator[Status, None, Contents]:
        indexing = self.documents.index(self.file.media, self.file.key, insist=False)
        try:
            while not indexing.wait(_HEARTBEAT_S):
                yield Status(f"{indexing.status} in {self.file.attachment.name}")
        finally:
            indexing.cancel()
        return indexing.contents

    def gaps(self, contents: Contents) -> Iterator[str]:
        """So that a page with ink on it never passes for one that has nothing to find."""
        if unsearched := contents.unread():
            cause = contents.problem or "Indexing was cancelled before it finished."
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


def _with_both(before: FoundPages, new: FoundPages) -> FoundPages:
    """For a question that needs what "it" stands for, and something from elsewhere too."""
    in_turn = dict.fromkeys(chain.from_iterable(zip(before.pages, new.pages, strict=True)))
    return replace(new, pages=tuple(in_turn)[: len(new.pages)])
