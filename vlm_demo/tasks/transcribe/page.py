"""One page of a file, and asking a model about it without waiting for one that is stuck."""

import re
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from vlm_demo.backends.contract import Backend, Request
from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Done, Status, Text
from vlm_demo.documents.layout.reader import LaidOut, LayoutReader
from vlm_demo.media.file import MediaFile
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.transcribe.result import PageResult

Fault = Literal["malformed", "loop", "length", "turned", "empty", "unfaithful", "error"]
_FAULTS: dict[Fault, str] = {
    "malformed": "was not in the form asked for",
    "loop": "was stopped in a loop",
    "length": "was cut short at the token cap",
    "turned": "called the page rotated",
    "empty": "held no text",
    "unfaithful": "did not match the page",
    "error": "ended in an error",
}

_CHECK_EVERY = 64  # characters
_SHORTEST_LOOP = 300  # characters; anything shorter costs little to wait for
_FEWEST_REPEATS = 5
_LONGEST_UNIT = 1500
_PROBE = 24
# What a page has room for, where there are no words to count: dot leaders and empty table rows.
_LONGEST_LINE = 1000
_MOST_ROWS = 120
_MISREAD_ALLOWANCE = 1.5
_MARKUP = re.compile(r"</?[a-zA-Z][^<>]*>|\\[a-zA-Z]+|&\w+;")


@dataclass
class Page:
    media: MediaFile
    number: int
    layout: LayoutReader
    action: Action
    prompt_tokens: int = 0  # over all requests
    completion_tokens: int = 0

    @cached_property
    def laid_out(self) -> LaidOut:
        return self.layout.read(self.media, self.number)

    @cached_property
    def second_opinion(self) -> LaidOut:
        """The layout method's reading, for checking a model's; empty if it has none."""
        try:
            return self.laid_out
        except VlmDemoError:
            return LaidOut()

    def words(self) -> Counter[str]:
        return words_of(self.second_opinion.markdown)

    def status(self, *parts: str) -> Status:
        return Status(" · ".join((f"Page {self.number} of {self.media.page_count}", *parts)))

    def ask(
        self,
        backend: Backend,
        request: Request,
        *stage: str,
        is_hopeless: Callable[[str], bool] = lambda start: False,
    ) -> Generator[Status, None, tuple[str, Fault | None]]:
        """The reply, and why it is not whole. `stage` goes into the progress."""
        reply, checked = "", 0
        fault: Fault | None = None
        stream = self.action.start(backend, request)
        try:
            for event in stream:
                if isinstance(event, Status):
                    yield self.status(*stage, event.text)
                elif isinstance(event, Done):
                    self.prompt_tokens += event.usage.prompt_tokens
                    self.completion_tokens += event.usage.completion_tokens
                    fault = fault or (None if event.finish_reason == "stop" else "length")
                elif isinstance(event, Text) and not fault:
                    reply += event.text
                    if is_hopeless(reply):
                        fault = "malformed"
                    elif len(reply) - checked >= _CHECK_EVERY:
                        checked = len(reply)
                        fault = "loop" if is_looping(reply, self.words) else None
                        yield self.status(*stage, f"{len(reply):,} characters written")
                    if fault:
                        stream.cancel()
        finally:
            stream.cancel()
        return reply, fault

    def given_up(
        self, backend: Backend, faults: Counter[Fault], error: VlmDemoError | None = None
    ) -> PageResult:
        """A result that still needs its text from the layout method."""
        listed = ", ".join(f"{_FAULTS[fault]} ({n}×)" for fault, n in faults.items())
        note = f"{backend.spec.name}'s reply {listed}, so the layout method was used."
        return PageResult(
            self.number,
            fallback=True,
            cut_short=bool(faults["loop"] or faults["length"]),
            model_failed=error is not None and not isinstance(error, InputError),
            notes=(note, str(error)) if error else (note,),
        )


def agree(first: Counter[str], second: Counter[str], share: float = 0.5) -> bool:
    return (first & second).total() > share * max(first.total(), second.total())


def words_of(text: str) -> Counter[str]:
    """Each Chinese or Japanese character counts as a word."""
    return Counter(re.findall(r"[\u3040-\u9fff]|[^\W_]+", _MARKUP.sub(" ", text).casefold()))


def is_looping(reply: str, page_words: Callable[[], Counter[str]]) -> bool:
    """Whether the reply ends in more repeats than the page holds. Asks for its words only then."""
    reply = reply.replace("\\n", "\n")  # as JSON writes it
    reply = re.sub(r"<loc_\d*>?", "", reply)  # DocTags gives each repeat a place of its own
    unit = _repeating_unit(reply)
    if not unit:
        return False
    count = _repeats(reply, unit)
    # The unit may begin inside a word or a tag, so take the words that every copy adds.
    words = words_of(unit * 3) - words_of(unit * 2)
    if not words:
        is_row = unit.strip() and ("\n" in unit or re.search("<tr|<nl>", unit * 2))
        return count > _MOST_ROWS if is_row else count * len(unit) > _LONGEST_LINE
    on_page = page_words()
    supported = sorted(on_page[word] / times for word, times in words.items())
    return count > _MISREAD_ALLOWANCE * supported[len(supported) // 2] + _FEWEST_REPEATS


def _repeating_unit(text: str) -> str:
    """The shortest piece of which the text ends in many copies."""
    probe, end = text[-_PROBE:], len(text) - 1
    while (found := text.rfind(probe, max(0, len(text) - _LONGEST_UNIT - _PROBE), end)) >= 0:
        unit = text[found + _PROBE :]
        if not unit:
            break
        if text.endswith(unit * max(_FEWEST_REPEATS, _SHORTEST_LOOP // len(unit))):
            return unit
        end = found + _PROBE - 1
    return ""


def _repeats(text: str, unit: str) -> int:
    count = 0
    while text.endswith(unit, 0, len(text) - count * len(unit)):
        count += 1
    return count
