"""Summaries and lists that rest on every page: a request for each section, then for their notes."""

import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from vlm_demo.backends.contract import Backend, Part
from vlm_demo.core.errors import InputError, TooLongError, VlmDemoError
from vlm_demo.core.events import Done, FinishReason, Status, Text, Timings, Usage
from vlm_demo.core.limits import Limits
from vlm_demo.core.verdict import Evidence, Verdict
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.search.terms import terms
from vlm_demo.prompt.sources import SentPassage
from vlm_demo.prompt.sweep import Section, Sheet, Sweep, describe, request_for
from vlm_demo.tasks.citations import Citations, evidence_for
from vlm_demo.tasks.reply import ChatEvent
from vlm_demo.tasks.streams import Action

_NOTE_TOKENS = 64  # what is kept of one section, or of several notes
_MOST_POINTS = 5
_MOST_CROPS = 3
_MOST_NAMED = 10
_MOST_REPEATS = 3  # a small model that goes round in circles would run to its length limit
_FEWEST_TERMS = 3  # in a sentence that is worth a citation
_BRIEFLY = "Answer in one or two sentences."
_NOTHING = "None"
_AS_A_LIST = f"Write one on each line, as the pages have it. If there is none, write {_NOTHING}."
# Neither "e.g. this" nor a list's "2. Next" ends a sentence.
_SENTENCE = re.compile(
    r".*?(?:(?:[^\d\s]|\d{3})[.!?](?=\s+[^\sa-z])|[。！？]|\S(?= *\n\s*[^\sa-z]))", re.S
)
_LINE = re.compile(r".*?\n", re.S)
_BULLET = re.compile(r"^\s*(?:[-*•–]|\d{1,3}[.)])\s+")
_ALL = (0.0, 0.0, 1.0, 1.0)  # of a page

Pieces = Iterator[Status | str]


class WholeDocument:
    """One answer. It grows as the pages are read, so Stop leaves what was found so far."""

    def __init__(
        self, backend: Backend, sweep: Sweep, documents: Documents, action: Action, limits: Limits
    ) -> None:
        self._backend, self._sweep, self._documents = backend, sweep, documents
        self._sheets = [sheet for section in sweep.sections for sheet in section]
        self._action, self._most_tokens = action, sweep.blank.sampling.max_tokens
        self._citations = Citations(self._sheets, name_files=len(sweep.files) > 1)
        self._minutes, self._began = limits.reading_minutes, time.monotonic()
        self._read: list[Sheet] = []
        self._cut: list[Sheet] = []  # whose list met the length limit
        self._supported: list[tuple[str, Sheet]] = []
        self._unsupported: list[str] = []
        self._last = Done("stop", Usage(0, 0), Timings())  # with the usage of all the requests
        self._is_late = False

    def answer(self) -> Iterator[ChatEvent]:
        self._action.expect(len(self._sweep.sections) + _MOST_POINTS, _NOTE_TOKENS)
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
        reason: FinishReason = self._last.finish_reason
        cause = "the other pages could not be opened"
        if self._action.cancelled:
            reason, cause = "cancelled", "it was stopped"
        elif self._is_late:
            reason, cause = "length", f"the limit of {self._minutes:g} minutes was reached"
        if shortfall := self._shortfall(cause):
            yield Text(shortfall)
        yield self._progress()
        timings = replace(self._last.timings, first_token_s=first_s)
        yield Done("length" if self._cut else reason, self._last.usage, timings)
        if reason != "cancelled":
            yield self._verdict(is_complete=not shortfall)

    def _summarise(self) -> Iterator[ChatEvent]:
        """A point for each part of a long document, then the answer from those points."""
        sections, points, told = self._sweep.sections, list[str](), list[str]()
        if len(sections) == 1:
            pieces = self._ask_of(sections[0], "", self._most_tokens, _SENTENCE)
        else:
            count = max(1, min(_MOST_POINTS, self._most_tokens // _NOTE_TOKENS - 2))
            for part in range(count):
                start, end = (step * len(sections) // count for step in (part, part + 1))
                before = len(self._read)
                if sentences := (yield from self._point(sections[start:end])):
                    for sentence in sentences:
                        self._check(sentence, self._read[before:])
                    told += sentences
                    points.append(" ".join(sentences))
                    yield Text(f"- {points[-1]}{self._citations.cite(self._read[before:])}\n")
            left = max(self._most_tokens - len(points) * _NOTE_TOKENS, _NOTE_TOKENS)
            pieces = self._ask_of_notes(points, "", left, told) if points else iter(())
        is_first = True
        for piece in pieces:
            if isinstance(piece, Status):
                yield piece
            elif piece.strip():
                source = self._check(piece, self._sheets)
                text = "\n" * bool(points) + piece.lstrip() if is_first else piece
                yield Text(text.rstrip() + self._citations.cite([source] if source else []))
                is_first = False
        if not (points or self._supported):
            yield Text(self._citations.cite(self._read))

    def _point(self, sections: Sequence[Section]) -> Generator[ChatEvent, None, list[str]]:
        notes = []
        for section in self._in_time(sections):
            asking = self._ask_of(section, _BRIEFLY, _NOTE_TOKENS, _SENTENCE)
            notes.append((yield from _sentences(asking)))
            yield self._progress()
        step = max(2, self._sweep.room // _NOTE_TOKENS - 1)
        while len(notes) > 1:
            texts, notes = [" ".join(note) for note in notes], []
            for start in range(0, len(texts), step):
                asking = self._ask_of_notes(texts[start : start + step], _BRIEFLY, _NOTE_TOKENS)
                notes.append((yield from _sentences(asking)))
        return notes[0] if notes else []

    def _check(self, sentence: str, among: Sequence[Sheet]) -> Sheet | None:
        if len(terms(sentence)) < _FEWEST_TERMS:
            return None
        if source := self._citations.source(sentence, among):
            self._supported.append((sentence, source))
        else:
            self._unsupported.append(sentence)
        return source

    def _list(self) -> Iterator[ChatEvent]:
        """Each item once, and only if it is in the text or a picture may show it."""
        listed = set()
        for section in self._in_time(self._sweep.sections):
            pictured = [sheet for sheet in section if sheet.is_pictured]
            for piece in self._ask_of(section, _AS_A_LIST, self._most_tokens, _LINE):
                if isinstance(piece, Status):
                    yield piece
                    continue
                item = _plain(piece)
                if (key := terms(item)) in ([], terms(_NOTHING)) or tuple(key) in listed:
                    continue
                if source := self._citations.source(item, section):
                    self._supported.append((item, source))
                elif not pictured:
                    self._unsupported.append(item)
                    continue
                listed.add(tuple(key))
                yield Text(f"- {item}{self._citations.cite([source] if source else pictured)}\n")
            self._cut += section if self._last.finish_reason == "length" else []
            yield self._progress()
        if self._read:
            yield Text(f"\n{len(listed) or _NOTHING} found on {describe(self._read)}.")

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
            yield from self._ask(parts, how, tokens, unit, status)
        except TooLongError:  # a server's tokens are only estimated
            if len(opened) == 1:
                raise
            for half in (opened[: len(opened) // 2], opened[len(opened) // 2 :]):
                yield from self._ask_of(half, how, tokens, unit)
                yield "\n"
        else:
            self._read += [] if self._action.cancelled else opened

    def _ask_of_notes(
        self, notes: Sequence[str], how: str, tokens: int, told: Sequence[str] = ()
    ) -> Pieces:
        parts = [f"{note}\n\n" for note in notes]
        return self._ask(parts, how, tokens, _SENTENCE, "Joining the notes", told)

    def _ask(
        self,
        parts: Sequence[Part],
        how: str,
        tokens: int,
        unit: re.Pattern[str],
        status: str,
        told: Sequence[str] = (),
    ) -> Pieces:
        """The answer a `unit` at a time, without repeats, what is `told` or a cut-off end."""
        if self._action.cancelled:
            return
        blank = self._sweep.blank
        blank = replace(blank, sampling=replace(blank.sampling, max_tokens=tokens))
        request = request_for(blank, [*parts, f"{self._sweep.question}\n{how}".strip()])
        said, rest, repeats = set(told), "", 0
        with self._action.part() as part:
            for event in part.start(self._backend, request):
                # Until the model first answers, its own status tells of downloads and queues.
                is_early = not self._last.usage.prompt_tokens
                yield event if is_early and isinstance(event, Status) else Status(status)
                if isinstance(event, Done):
                    self._count(event, is_ours=repeats >= _MOST_REPEATS)
                rest += event.text if isinstance(event, Text) else ""
                while found := unit.match(rest):
                    rest, words = rest[found.end() :], _plain(found[0])
                    if words and words in said:
                        repeats += 1
                    else:
                        said.add(words)
                        yield found[0]
                if repeats >= _MOST_REPEATS:
                    part.cancel()
        is_whole = self._last.finish_reason == "stop" and repeats < _MOST_REPEATS
        if (is_whole or not said) and _plain(rest) not in said:
            yield rest

    def _count(self, done: Done, is_ours: bool) -> None:
        """`is_ours` if it was we who ended it, and not the user."""
        before, now = self._last.usage, done.usage
        usage = Usage(
            before.prompt_tokens + now.prompt_tokens,
            before.completion_tokens + now.completion_tokens,
        )
        self._last = Done("stop" if is_ours else done.finish_reason, usage, done.timings)

    def _progress(self) -> Sweep:
        notes = [f"Read {describe(self._read)}, a section at a time."] if self._read else []
        if self._sweep.is_list and self._unsupported:
            named = "; ".join(item[:60] for item in self._unsupported[:_MOST_NAMED])
            count = len(self._unsupported)
            notes.append(f"Left out {count} that the model named and the pages lack: {named}")
        read = (SentPassage(s.file.attachment.digest, s.name, s.page, "", _ALL) for s in self._read)
        return replace(self._sweep, passages=tuple(read), notes=(*self._sweep.notes, *notes))

    def _shortfall(self, cause: str) -> str:
        lines, read = [], {(sheet.name, sheet.page) for sheet in self._read}
        total = sum(len(file.pages) for file in self._sweep.files)
        if len(read) < total:
            what = f"only {describe(self._read)} ({len(read):,} of {total:,} pages)"
            lines.append(f"This covers {what if read else 'no page'}, because {cause}.")
        if self._cut:
            lines.append(f"The list for {describe(self._cut)} met the answer's length limit.")
        return "".join(f"\n\n{line}" for line in lines)

    def _verdict(self, is_complete: bool) -> Verdict:
        doubts = [] if is_complete else ["Part of the document was not covered."]
        if self._sweep.is_list:
            doubts.append("The model may have missed some, or listed some that do not belong.")
        elif self._unsupported or not self._supported:
            doubts.append("Some of what it says stands on no single page, so it was not checked.")
        evidence: list[Evidence] = []
        for statement, sheet in self._supported[:_MOST_CROPS]:
            with suppress(VlmDemoError):  # its citation still opens the page
                evidence += filter(None, [evidence_for(statement, sheet, self._documents)])
        sure = ["Every page was read, and each sentence's words and numbers are on its page."]
        return Verdict("low" if doubts else "high", tuple(doubts or sure), tuple(evidence))


def _sentences(pieces: Pieces) -> Generator[Status, None, list[str]]:
    sentences = []
    for piece in pieces:
        if isinstance(piece, Status):
            yield piece
        elif piece.strip():
            sentences.append(_plain(piece))
    return sentences


def _plain(piece: str) -> str:
    return " ".join(_BULLET.sub("", piece).split())
