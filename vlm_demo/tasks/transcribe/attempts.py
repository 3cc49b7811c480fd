"""olmOCR's method for one page: ask, validate, turn, and ask again a little hotter."""

import re
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from typing import Literal

from vlm_demo.backends.contract import Request
from vlm_demo.core.errors import InputError, UnusableModelError, VlmDemoError
from vlm_demo.core.events import Done, Status, Text
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.transcribe.asking import Asker
from vlm_demo.tasks.transcribe.loops import is_looping, words_of
from vlm_demo.tasks.transcribe.prompts import UPRIGHT_HEADER
from vlm_demo.tasks.transcribe.response import (
    PageResponse,
    could_become_response,
    parse_response,
)
from vlm_demo.tasks.transcribe.result import PageResult
from vlm_demo.tasks.transcribe.source import SourcePage

TEMPERATURES = (0.1, 0.1, 0.2, 0.3, 0.5, 0.8, 0.9, 1.0)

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
_MOST_OF: dict[Fault, int] = {"error": 2, "unfaithful": 2}  # more heat cures neither
_CHECK_EVERY = 64  # characters
_SHARED_WORDS = 0.5
_PICTURE_LINK = re.compile(r"!\[([^\]\n]*)\]\([^)\n]*\)")


class Attempts:
    def __init__(self, asker: Asker, page: SourcePage, action: Action) -> None:
        self._asker = asker
        self._page = page
        self._action = action
        self._faults: Counter[Fault] = Counter()
        self._error: VlmDemoError | None = None
        self._turn = 0
        self._helped = False
        self._result = PageResult(page.number, method="model")

    def run(self) -> Generator[Status, None, PageResult]:
        """The page; or, if no reply passes, a result with no text that is marked `fallback`."""
        for attempt in range(len(TEMPERATURES)):
            if self._action.cancelled:
                break
            outcome = yield from self._attempt(attempt)
            if isinstance(outcome, PageResponse):
                return self._accepted(outcome)
            self._faults[outcome] += 1
            if self._faults[outcome] == _MOST_OF.get(outcome):
                break
            if outcome == "malformed" and not self._asker.recipe.trained and attempt:
                self._helped, self._turn = True, self._page.second_opinion.turn
        return self._given_up()

    def _attempt(self, attempt: int) -> Generator[Status, None, PageResponse | Fault]:
        chosen = self._asker.options.chat_options.sampling
        sampling = replace(
            chosen,
            temperature=max(chosen.temperature, TEMPERATURES[attempt]),
            seed=((chosen.seed or 0) + attempt) % 2**63,
        )
        try:
            request = self._asker.request(self._page, sampling, self._turn, self._helped)
            reply, fault = yield from self._listen(request, attempt)
        except UnusableModelError:
            raise
        except VlmDemoError as error:
            self._error = error
            return "error"
        return fault or self._judge(parse_response(reply))

    def _listen(
        self, request: Request, attempt: int
    ) -> Generator[Status, None, tuple[str, Fault | None]]:
        # A model that cannot continue the header writes the text alone, and is given it here.
        reply, checked = UPRIGHT_HEADER if self._helped else "", 0
        fault: Fault | None = None
        again = f"Attempt {attempt + 1} of {len(TEMPERATURES)}: " if attempt else ""
        stream = self._action.start(self._asker.backend, request)
        try:
            for event in stream:
                if isinstance(event, Status):
                    yield Status(again + event.text)
                elif isinstance(event, Done):
                    self._count(event)
                    fault = fault or (None if event.finish_reason == "stop" else "length")
                elif isinstance(event, Text) and not fault:
                    reply += event.text
                    if not could_become_response(reply):
                        fault = "malformed"
                    elif len(reply) - checked >= _CHECK_EVERY:
                        checked = len(reply)
                        fault = "loop" if is_looping(reply, self._page.words) else None
                        yield Status(f"{again}{len(reply):,} characters written")
                    if fault:
                        stream.cancel()
        finally:
            stream.cancel()
        return reply, fault

    def _judge(self, response: PageResponse | None) -> PageResponse | Fault:
        if response is None:
            return "malformed"
        if not response.is_rotation_valid:
            direction = -1 if self._asker.recipe.clockwise else 1
            self._turn = (self._turn + direction * response.rotation_correction) % 360
            return "turned"
        # A link to a picture leads nowhere, as there are no such files.
        text = _PICTURE_LINK.sub(r"\1", response.natural_text or "").strip()
        if not text:
            return "empty"
        if self._helped and not _agree(words_of(text), self._page.words()):
            return "unfaithful"  # with the header written for it, any chatter would pass
        return response.model_copy(update={"natural_text": text})

    def _count(self, done: Done) -> None:
        self._result = replace(
            self._result,
            prompt_tokens=self._result.prompt_tokens + done.usage.prompt_tokens,
            completion_tokens=self._result.completion_tokens + done.usage.completion_tokens,
        )

    def _accepted(self, response: PageResponse) -> PageResult:
        looped = self._faults["loop"]
        return replace(
            self._result,
            markdown=response.natural_text or "",
            rotation=self._turn,
            language=response.primary_language,
            is_table=response.is_table,
            is_diagram=response.is_diagram,
            notes=("The model was stopped in a loop, and asked again.",) if looped else (),
        )

    def _given_up(self) -> PageResult:
        faults = ", ".join(f"{_FAULTS[fault]} ({n}×)" for fault, n in self._faults.items())
        note = f"{self._asker.backend.spec.name}'s reply {faults}, so the layout method was used."
        return replace(
            self._result,
            fallback=True,
            cut_short=bool(self._faults["loop"] or self._faults["length"]),
            model_failed=self._error is not None and not isinstance(self._error, InputError),
            notes=(note, *([str(self._error)] if self._error else [])),
        )


def _agree(first: Counter[str], second: Counter[str]) -> bool:
    return (first & second).total() > _SHARED_WORDS * max(first.total(), second.total())
