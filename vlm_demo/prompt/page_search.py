"""Which pages of one document a question is about, and how they were found."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Literal

from vlm_demo.core.events import Status
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.ocr import unread_note
from vlm_demo.documents.search.questions import (
    may_follow_up,
    refers_back,
    topic_terms,
    wants_overview,
    wants_summary,
)
from vlm_demo.documents.search.references import missing_pages, names_pages
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.prompt.files import OpenFile

if TYPE_CHECKING:
    from vlm_demo.documents.search.ranking import PageIndex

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
class Choice:
    pages: tuple[int, ...]  # best first
    method: Method
    printed: Mapping[int, str] = field(default_factory=dict)  # where it differs from the place
    notes: tuple[str, ...] = ()  # what limited the search
    asked_ago: int = 0  # how many follow-ups have kept these pages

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

    def follow(self, questions: Sequence[str]) -> Generator[Status, None, Choice]:
        """The pages for the last of the questions that have been asked of this document."""
        *earlier, question = questions[-_LONGEST_CHAIN:]
        if not earlier or names_pages(question):
            return (yield from self.find(question))
        if wants_overview(question) and not _is_about_the_answer(question):
            return (yield from self.find(question))
        if not may_follow_up(question):
            choice = yield from self.find(question)
            if choice.method in ("search", "named"):
                return choice
        before = yield from self.follow(earlier)
        if topic := topic_terms(question):
            index = yield from self._index()
            if index.found_only_elsewhere(topic, before.pages):
                new = yield from self.find(question, context=earlier[-1 - before.asked_ago])
                return _with_both(before, new) if refers_back(question) else new
        return replace(before, asked_ago=before.asked_ago + 1)

    def find(self, question: str, context: str = "") -> Generator[Status, None, Choice]:
        if wants_overview(question):
            return Choice(self._spread(), "overview")
        reranker = self.documents.reranker
        if reranker:
            reranker.start()
        index = yield from self._index()
        while reranker and not reranker.wait(_HEARTBEAT_S):
            yield Status("Loading the reranker")
        yield Status(f"Searching {self.file.attachment.name}")
        notes = [*self._unread_notes(), *self._illegible_notes()]
        if reranker and not reranker.ready:
            notes.append(
                f"Pages were ranked by their words alone, without the reranker. {reranker.problem}"
            )
            reranker = None
        ranking = index.rank(question, reranker, context)
        notes += self._naming_notes(question, ranking.named, index)
        pages = [page for page in ranking.pages if page in self._allowed]
        if not pages:
            method: Method = "unmatched" if index.has_text else "textless"
            return Choice(self._spread(), method, index.printed, tuple(notes))
        if wants_summary(question):
            notes.append("A summary rests only on the pages that were read.")
        # With few matches, the next page is the likeliest to hold the rest of a table or a list.
        nearby = (page + step for step in (1, -1) for page in pages)
        ordered = dict.fromkeys(chain(pages, nearby, self._allowed))
        best = tuple(islice((page for page in ordered if page in self._allowed), self.count))
        return Choice(best, "named" if ranking.named else "search", index.printed, tuple(notes))

    @property
    def _allowed(self) -> Sequence[int]:
        return self.file.attachment.pages or range(1, self.file.media.page_count + 1)

    def _spread(self) -> tuple[int, ...]:
        """The first page and others at even steps, ordered so that any few lie far apart."""
        pages = self._allowed
        count = min(self.count, len(pages))
        # Reversed binary digits give 0, 1/2, 1/4, 3/4 and so on.
        steps = sorted(range(count), key=lambda step: f"{step:016b}"[::-1])
        return tuple(pages[step * len(pages) // count] for step in steps)

    def _index(self) -> Generator[Status, None, "PageIndex"]:
        media, digest = self.file.media, self.file.key
        indexing = self.documents.index(media, digest, insist=False)
        try:
            while not indexing.wait(_HEARTBEAT_S):
                yield Status(f"{indexing.status} in {self.file.attachment.name}")
        finally:
            indexing.cancel()
        return self.documents.page_index(media, digest)

    def _unread_notes(self) -> list[str]:
        contents = self.documents.contents(self.file.media, self.file.key)
        unread = contents.unread()
        if not unread:
            return []
        if contents.complete:
            cause = "That much of the file could not be read."
        else:
            cause = contents.problem or "Indexing was cancelled before it finished."
        return [f"Did not fully search {self._describe(unread)}. {cause}"]

    def _illegible_notes(self) -> list[str]:
        """So that a page with ink on it never passes for one that has nothing to find."""
        pages = self.documents.contents(self.file.media, self.file.key).pages.copy()
        texts = {page: pages[page] for page in self._allowed if page in pages}
        notes = []
        if unread := [page for page, text in texts.items() if text.unread]:
            is_most = all(texts[page].unread == "most" for page in unread)
            notes.append(unread_note("most" if is_most else "some", self._describe(unread)))
        if textless := [page for page, text in texts.items() if text.is_textless]:
            notes.append(f"Search found marks but no text on {self._describe(textless)}.")
        return notes

    def _describe(self, pages: Sequence[int]) -> str:
        noun = "page" if len(pages) == 1 else "pages"
        return f"{noun} {format_pages(sorted(pages))} of {self.file.attachment.name}"

    def _naming_notes(self, question: str, named: Sequence[int], index: "PageIndex") -> list[str]:
        name, notes = self.file.attachment.name, []
        if missing := missing_pages(question, index.page_count, index.numbers):
            notes.append(f"{name} has no page {missing[0]}; it has {index.page_count} pages.")
        if len(named) > self.count:
            notes.append(
                f"The question may also mean page {format_pages(named[self.count :])} of {name};"
                " pick pages to read more at once."
            )
        return notes


def _with_both(before: Choice, new: Choice) -> Choice:
    """For a question that needs what "it" stands for, and something from elsewhere too."""
    in_turn = dict.fromkeys(chain.from_iterable(zip(before.pages, new.pages, strict=True)))
    return replace(new, pages=tuple(in_turn)[: len(new.pages)])


def _is_about_the_answer(question: str) -> bool:
    """After an answer, "summarise that" means the answer and "summarise this" the document."""
    return "that" in question.lower().rstrip(".?! ").split()[-1:]
