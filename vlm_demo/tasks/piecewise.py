"""The requests of a whole-document answer, each read a sentence or a line at a time."""

import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from vlm_demo.backends.contract import Backend, Part
from vlm_demo.core.events import Done, Status, Text, Timings, Usage
from vlm_demo.documents.search.terms import words
from vlm_demo.prompt.sweep import Sweep, request_for
from vlm_demo.tasks.streams import Action

# Neither "e.g. this" nor a list's "2. Next" ends a sentence.
SENTENCE = re.compile(
    r".*?(?:(?:[^\d\s]|\d{3})[.!?](?=\s+[^\sa-z])|[。！？]|\S(?= *\n\s*[^\sa-z]))", re.S
)
LINE = re.compile(r".*?\n", re.S)
_BULLET = re.compile(r"^\s*(?:[-*•–]|\d{1,3}[.)])\s+")
_THOUGHT = re.compile(r"\s*<think>.*?(</think>|\Z)", re.S)
_MOST_REPEATS = 3  # in a row; a small model that goes round in circles would run to its limit

Pieces = Iterator[Status | str]


class Asker:
    def __init__(self, backend: Backend, sweep: Sweep, action: Action) -> None:
        self._backend, self._sweep, self._action = backend, sweep, action
        self._least_tokens = 0  # raised once the model has spent all of a request's on thought
        self.done = Done("stop", Usage(0, 0), Timings())  # the last, with the usage of all

    def ask(
        self,
        parts: Sequence[Part],
        how: str,
        tokens: int,
        unit: re.Pattern[str],
        status: str,
        told: Sequence[str] = (),
    ) -> Pieces:
        """The answer a `unit` at a time, without thoughts, repeats, what is `told` or a cut end."""
        if self._action.cancelled:
            return
        blank, most = self._sweep.blank, max(tokens, self._least_tokens)
        request = request_for(blank, [*parts, f"{self._sweep.question}\n{how}".strip()])
        request = replace(request, sampling=replace(blank.sampling, max_tokens=most))
        pages = " ".join(part for part in parts if isinstance(part, str)) if unit is LINE else ""
        cutter = _Cutter(unit, told, pages)
        with self._action.part() as part:
            for event in part.start(self._backend, request):
                # Until the model first answers, its own status tells of downloads and queues.
                is_early = not self.done.usage.prompt_tokens
                yield event if is_early and isinstance(event, Status) else Status(status)
                if isinstance(event, Done):
                    self._count(event, is_ours=cutter.is_circling)
                elif isinstance(event, Text):
                    yield from cutter.add(event.text)
                if cutter.is_circling:
                    part.cancel()
        if not cutter.is_thinking:
            yield cutter.end(is_whole=self.done.finish_reason == "stop")
        elif most < blank.sampling.max_tokens:
            self._least_tokens = blank.sampling.max_tokens
            yield from self.ask(parts, how, tokens, unit, status, told)

    def _count(self, done: Done, is_ours: bool) -> None:
        """`is_ours` if it was we who ended it, and not the user."""
        before, now = self.done.usage, done.usage
        usage = Usage(
            before.prompt_tokens + now.prompt_tokens,
            before.completion_tokens + now.completion_tokens,
        )
        self.done = Done("stop" if is_ours else done.finish_reason, usage, done.timings)


class _Cutter:
    """A unit may come once, or as often as `pages` has it."""

    def __init__(self, unit: re.Pattern[str], told: Sequence[str], pages: str) -> None:
        self._unit, self._said, self._pages = unit, Counter(told), _spaced(pages)
        self._rest, self._repeats = "", 0

    @property
    def is_circling(self) -> bool:
        return self._repeats >= _MOST_REPEATS

    @property
    def is_thinking(self) -> bool:
        return bool(_THOUGHT.match(self._rest))

    def add(self, text: str) -> Iterator[str]:
        self._rest += text
        if (thought := _THOUGHT.match(self._rest)) and thought[1]:
            self._rest = self._rest[thought.end() :]
        while not (self.is_thinking or self.is_circling) and (
            found := self._unit.match(self._rest)
        ):
            self._rest = self._rest[found.end() :]
            if not (line := plain(found[0])):
                continue
            if self._said[line] < max(1, self._pages.count(_spaced(line))):
                self._said[line] += 1
                self._repeats = 0
                yield found[0]
            else:
                self._repeats += 1

    def end(self, is_whole: bool) -> str:
        """What was cut off counts only if it is all that there is."""
        is_kept = (is_whole or not self._said) and not self.is_circling
        return self._rest if is_kept and plain(self._rest) not in self._said else ""


def sentences_of(pieces: Pieces) -> Generator[Status, None, list[str]]:
    sentences = []
    for piece in pieces:
        if isinstance(piece, Status):
            yield piece
        elif piece.strip():
            sentences.append(plain(piece))
    return sentences


def plain(piece: str) -> str:
    return " ".join(_BULLET.sub("", piece).split())


def _spaced(text: str) -> str:
    """Each word has its own two spaces, so that `count` finds whole words and their neighbours."""
    return "".join(f" {word} " for word in words(text)) or "\n"
