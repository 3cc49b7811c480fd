"""Summaries and lists that rest on every page: a request for each section, then for their notes."""

import re
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from vlm_demo.backends.contract import Backend, Part
from vlm_demo.core.errors import InputError, TooLongError, VlmDemoError
from vlm_demo.core.events import Done, FinishReason, Status, Text
from vlm_demo.core.limits import Limits
from vlm_demo.core.verdict import Verdict
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.search.terms import terms
from vlm_demo.documents.support import Claim
from vlm_demo.prompt.excerpts import WHOLE_PAGE
from vlm_demo.prompt.sources import SentPassage
from vlm_demo.prompt.sweep import Section, Sheet, Sweep, describe
from vlm_demo.tasks.citations import Citations, evidence_for
from vlm_demo.tasks.piecewise import LINE, SENTENCE, Asker, Pieces, plain, sentences_of
from vlm_demo.tasks.reply import ChatEvent
from vlm_demo.tasks.streams import Action

_POINT_TOKENS, _NOTE_TOKENS = 64, 400  # a slow model's notes are as short as points
_MOST_POINTS = 5
_MOST_CROPS = 3
_MOST_NAMED = 10
_FEWEST_TERMS = 3  # in a sentence that is worth a citation
_BRIEFLY = "Answer in one or two sentences."
_IN_FULL = "These are some of the pages. Write up to 200 words of notes on them for that task."
_NOTHING = "None"
_AS_A_LIST = f"Write one on each line, as the pages have it. If there is none, write {_NOTHING}."
_UNCOUNTED = f"Do not count them. {_AS_A_LIST}"
_NEXT_HALF = "\f"  # of a section that a server found too long
_NO_ITEM = re.compile(rf"\W*{_NOTHING}\b.*|.*[:：]\**|\W*", re.I)  # also "These are named:"


class WholeDocument:
    """One answer. It grows as the pages are read, so Stop leaves what was found so far."""

    def __init__(
        self, backend: Backend, sweep: Sweep, documents: Documents, action: Action, limits: Limits
    ) -> None:
        self._sweep, self._documents = sweep, documents
        self._sheets = [sheet for section in sweep.sections for sheet in section]
        self._page_count = sum(len(file.pages) for file in sweep.files)
        self._action, self._most_tokens = action, sweep.blank.sampling.max_tokens
        self._citations = Citations(self._sheets, name_files=len(sweep.files) > 1)
        self._minutes, self._began = limits.reading_minutes, time.monotonic()
        self._point_tokens = max(1, min(_POINT_TOKENS, self._most_tokens // 2))
        self._read: list[Sheet] = []
        self._covered: list[Sheet] = []  # read, and part of the answer
        self._notes: list[str] = []
        self._cut: list[Sheet] = []  # whose list met the length limit
        self._supported: list[tuple[str, Sheet]] = []
        self._unsupported: list[str] = []
        self._asker = Asker(backend, sweep, action)
        self._is_late = False

    def answer(self) -> Iterator[ChatEvent]:
        self._action.expect(len(self._sweep.sections) + _MOST_POINTS, _POINT_TOKENS)
        first_s = 0.0
        try:
            yield self._progress()
            for event in self._list() if self._sweep.is_list else self._summarise():
                if isinstance(event, Text):
                    first_s = first_s or time.monotonic() - self._began
                yield event
        except VlmDemoError:
            if first_s:
                yield Text(self._shortfall("the model failed"))
            raise
        reason: FinishReason = self._asker.done.finish_reason
        cause = "the other pages could not be opened"
        if len(self._covered) < len(self._read):
            cause = "the model wrote nothing about the rest"
        if self._action.cancelled:
            reason, cause = "cancelled", "it was stopped"
        elif self._is_late:
            reason, cause = "length", f"the limit of {self._minutes:g} minutes was reached"
        if shortfall := self._shortfall(cause):
            yield Text(shortfall)
        yield self._progress()
        timings = replace(self._asker.done.timings, first_token_s=first_s)
        yield Done("length" if self._cut else reason, self._asker.done.usage, timings)
        if reason != "cancelled":
            yield self._verdict(is_complete=not shortfall)

    def _summarise(self) -> Iterator[ChatEvent]:
        """A point for each part of a long document, then the answer from those points."""
        sections, points, told = self._sweep.sections, list[str](), list[str]()
        if len(sections) == 1:
            pieces = self._ask_of(sections[0], "", self._most_tokens, SENTENCE)
        else:
            count = max(1, min(_MOST_POINTS, self._most_tokens // _POINT_TOKENS - 2))
            for part in range(count):
                start, end = (step * len(sections) // count for step in (part, part + 1))
                sentences, noted = yield from self._point(sections[start:end])
                if sentences:
                    for sentence in sentences:
                        self._check(sentence, noted)
                    self._covered += noted
                    told += sentences
                    points.append(" ".join(sentences))
                    yield Text(f"- {points[-1]}{self._citations.cite(noted)}\n")
            left = self._most_tokens - len(points) * self._point_tokens
            has_room = len(self._notes) * _NOTE_TOKENS <= self._sweep.room
            notes = self._notes if has_room and not self._sweep.is_slow else points
            pieces = self._ask_of_notes(notes, "", left, told) if points and left else iter(())
        if (yield from self._cited(pieces, "\n" * bool(points))) and not points:
            self._covered = self._read
            if not self._supported:
                yield Text(self._citations.cite(self._read))

    def _cited(self, pieces: Pieces, gap: str) -> Generator[ChatEvent, None, bool]:
        """Each sentence with its page, if it has one. Returns whether there were any."""
        is_first = True
        for piece in pieces:
            if isinstance(piece, Status):
                yield piece
            elif piece == _NEXT_HALF:
                gap = "\n\n" * (not is_first)
            elif piece.strip():
                source = self._check(piece, self._sheets)
                text = gap + piece.lstrip() if is_first or gap else piece
                yield Text(text.rstrip() + self._citations.cite([source] if source else []))
                is_first, gap = False, ""
        return not is_first

    def _point(
        self, sections: Sequence[Section]
    ) -> Generator[ChatEvent, None, tuple[list[str], list[Sheet]]]:
        """Its sentences, and the pages that they rest on."""
        notes, noted = [], []
        is_brief, brief = self._sweep.is_slow, (_BRIEFLY, self._point_tokens)
        how, tokens = brief if is_brief else (_IN_FULL, min(_NOTE_TOKENS, self._sweep.room // 3))
        for section in self._in_time(sections):
            before = len(self._read)
            if note := (yield from sentences_of(self._ask_of(section, how, tokens, SENTENCE))):
                notes.append(note)
                noted += self._read[before:]
            yield self._progress()
        self._notes += map(" ".join, notes)
        step = max(2, self._sweep.room // tokens - 1)
        while len(notes) > is_brief:
            texts, notes, is_brief = [" ".join(note) for note in notes], [], True
            for start in range(0, len(texts), step):
                joining = self._ask_of_notes(texts[start : start + step], *brief)
                notes.append((yield from sentences_of(joining)))
        return notes[0] if notes else [], noted

    def _check(self, sentence: str, among: Sequence[Sheet]) -> Sheet | None:
        if len(terms(sentence)) < _FEWEST_TERMS:
            return None
        source, claim = self._citations.source(sentence, among), Claim("", sentence)
        if source and (not claim.numbers or claim.share_in(source.text) == 1):  # 3.5 is not 5.3
            self._supported.append((sentence, source))
            return source
        self._unsupported.append(sentence)
        return None

    def _list(self) -> Iterator[ChatEvent]:
        """Each item once, and only if it is in the text or a picture may show it."""
        listed, how = Counter[str](), _AS_A_LIST if self._sweep.is_slow else _UNCOUNTED
        self._covered = self._read
        for section in self._in_time(self._sweep.sections):
            pictured = [sheet for sheet in section if sheet.is_pictured]
            for piece in self._ask_of(section, how, self._most_tokens, LINE):
                if isinstance(piece, Status):
                    yield piece
                    continue
                item = plain(piece)
                if _NO_ITEM.fullmatch(item):
                    continue
                if (key := item.casefold().strip("*.,;。")) in listed:
                    listed[key] += 1
                    continue
                if source := self._citations.source(item, section):
                    self._supported.append((item, source))
                elif not pictured:
                    self._unsupported.append(item)
                    continue
                listed[key] = 1
                yield Text(f"- {item}{self._citations.cite([source] if source else pictured)}\n")
            yield self._progress()
        if self._read:
            once = ", not counting repeats" * (listed.total() > len(listed))
            yield Text(f"\n{len(listed) or _NOTHING} found on {describe(self._read)}{once}.")

    def _in_time(self, sections: Sequence[Section]) -> Iterator[Section]:
        for section in sections:
            is_over = time.monotonic() - self._began > 60 * self._minutes
            self._is_late |= is_over and bool(self._read)
            if self._is_late or self._action.cancelled:
                return
            yield section

    def _ask_of(self, section: Section, how: str, tokens: int, unit: re.Pattern[str]) -> Pieces:
        parts: list[Part] = []
        opened = []
        for sheet in section:
            with suppress(InputError):  # the answer names the pages that were read
                parts += sheet.parts()
                opened.append(sheet)
        if not opened:
            return
        status = f"Reading {describe(opened)} ({len(self._read) / len(self._sheets):.0%} done)"
        try:
            yield from self._asker.ask(parts, how, tokens, unit, status)
        except TooLongError:  # a server's tokens are only estimated
            if len(opened) == 1:
                raise
            for half in (opened[: len(opened) // 2], opened[len(opened) // 2 :]):
                yield from self._ask_of(half, how, tokens, unit)
                yield _NEXT_HALF
        else:
            self._read += [] if self._action.cancelled else opened
            if self._sweep.is_list and self._asker.done.finish_reason == "length":
                self._cut += opened

    def _ask_of_notes(
        self, notes: Sequence[str], how: str, tokens: int, told: Sequence[str] = ()
    ) -> Pieces:
        parts = [f"{note}\n\n" for note in notes]
        return self._asker.ask(parts, how, tokens, SENTENCE, "Joining the notes", told)

    def _progress(self) -> Sweep:
        notes = [f"Read {self._share(self._read)}, a section at a time."] if self._read else []
        if self._sweep.is_list and self._unsupported:
            named = "; ".join(item[:60] for item in self._unsupported[:_MOST_NAMED])
            count = len(self._unsupported)
            notes.append(f"Left out {count} that the model named and the pages lack: {named}")
        places = ((sheet.file.attachment.digest, sheet.name, sheet.page) for sheet in self._read)
        read = tuple(SentPassage(*place, "", WHOLE_PAGE) for place in places)
        return replace(self._sweep, passages=read, notes=(*self._sweep.notes, *notes))

    def _missed(self, sheets: Sequence[Sheet]) -> int:
        """How many pages are not wholly among them."""
        pages = {(id(sheet.file), sheet.page) for sheet in sheets}
        pages -= {(id(sheet.file), sheet.page) for sheet in set(self._sheets).difference(sheets)}
        return self._page_count - len(pages)

    def _share(self, sheets: Sequence[Sheet]) -> str:
        if not (missed := self._missed(sheets)):
            return describe(sheets)
        count = f"{self._page_count - missed:,} of {self._page_count:,} pages"
        return f"only {describe(sheets)} ({count})" if sheets else "no page"

    def _shortfall(self, cause: str) -> str:
        lines = []
        if self._missed(self._covered):
            lines.append(f"This covers {self._share(self._covered)}, because {cause}.")
        if self._cut:
            lines.append(f"The list for {describe(self._cut)} met the answer's length limit.")
        return "".join(f"\n\n{line}" for line in lines)

    def _verdict(self, is_complete: bool) -> Verdict:
        doubts = [] if is_complete else ["Part of the document was not covered."]
        if self._sweep.is_list:
            doubts.append("The model may have missed some, or listed some that do not belong.")
        elif self._unsupported or not self._supported:
            doubts.append("Some of what it says stands on no single page, so it was not checked.")
        shown = self._supported[:_MOST_CROPS] or [("", sheet) for sheet in self._read[:1]]
        evidence = [evidence_for(*each, self._documents) for each in shown]
        sure = ["Every page was read, and each sentence's words and numbers are on its page."]
        return Verdict("low" if doubts else "high", tuple(doubts or sure), tuple(evidence))
