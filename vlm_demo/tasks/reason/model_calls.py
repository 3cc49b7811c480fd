"""One model's part in a reasoning run: whole replies, or short passages from a given start."""

import math
import re
import time
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace

from vlm_demo.core.events import Done, Text, Timings, Token, Usage
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.planning import Framing, Plan
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.reason.answers import bare_answer, sentence_ends, settled
from vlm_demo.tasks.reason.calculation import without_format_request
from vlm_demo.tasks.reason.prompts import ASK_BRIEFLY, fill
from vlm_demo.tasks.reply import ChatEvent
from vlm_demo.tasks.streams import Action

# A line break ends a passage unless a list goes on; undecided until the next line shows.
_PASSAGE_END = re.compile(r"(?<=[^\s:])[ \t]*\n\s*(?=[^\s\-*•\d])")
_BRIEF_TOKENS = 24


@dataclass(frozen=True)
class Brief:
    """A short answer. Its probability is None if the backend reports none."""

    text: str
    probability: float | None

    def is_likelier_than(self, probability: float) -> bool:
        return self.probability is not None and self.probability > probability


@dataclass
class ModelCalls:
    chat: ChatTask
    model: str
    question: Message
    options: ChatOptions
    passwords: Mapping[str, str]
    action: Action
    _started_at: float = field(default_factory=time.perf_counter)
    _token_times: list[float] = field(default_factory=list)
    _prompt_tokens: int = 0
    _cut_short: bool = False
    _logprobs: list[float] = field(default_factory=list)  # of the latest passage

    @property
    def continues(self) -> bool:
        """Whether the model can be given the start of its answer."""
        return self.chat.backend_for(self.model).spec.continues

    def reply(
        self,
        template: str,
        chain: str = "",
        start: str = "",
        max_tokens: int | None = None,
        question: str = "",
    ) -> Generator[ChatEvent, None, None]:
        """`question` stands in for the user's, which still chooses the pages."""
        lead, text = fill(template, question or self.question.text, chain)
        sampling = self.options.sampling
        length = min(sampling.max_tokens, max_tokens or sampling.max_tokens)
        options = replace(self.options, sampling=replace(sampling, max_tokens=length))
        message = replace(self.question, text=text)
        framing = Framing(lead, start, asked=self.question.text)
        return self.chat.answer(
            self.model, [message], options, self.passwords, self.action, framing
        )

    def passage(
        self, template: str, start: str, max_tokens: int, sentences: int, question: str = ""
    ) -> Generator[ChatEvent, None, str]:
        """Continue `start` for a paragraph or so many sentences, and return what was added."""
        written = shown = ""
        self._logprobs = []
        question = question or without_format_request(self.question.text)
        with closing(self.reply(template, "", start, max_tokens, question)) as events:
            for event in events:
                self._count(event)
                if not isinstance(event, Text | Done):
                    yield event
                    continue
                written += _text_of(event, written)
                # What is shown stays, so words after a stop such as "Dr." wait until it is judged.
                ready = settled(written) if isinstance(event, Text) else written
                end = _end_of_passage(written, sentences)
                if end is not None and end >= len(ready) and ready != written:
                    end = None
                kept = ready[:end].rstrip()
                if len(kept) > len(shown):
                    yield Text(kept[len(shown) :])
                    shown = kept
                if end is not None:
                    break
        return shown

    def brief(self, question: str = "", start: str = "") -> Generator[ChatEvent, None, Brief]:
        """A word or a number, not shown as it comes; empty if the model rambles instead."""
        written = ""
        with closing(self.passage(ASK_BRIEFLY, start, _BRIEF_TOKENS, 1, question)) as events:
            for event in events:
                if isinstance(event, Text):
                    written += event.text
                else:
                    yield event
        probability = math.exp(sum(self._logprobs)) if self._logprobs else None
        return Brief("" if written.endswith("…") else bare_answer(written), probability)

    def done(self) -> Done:
        """One last event for all the passages, timed by the clock since they span requests."""
        times = self._token_times
        writing_s = times[-1] - times[0] if times else 0
        timings = Timings(
            times[0] - self._started_at if times else 0,
            (len(times) - 1) / writing_s if writing_s else 0,
        )
        usage = Usage(self._prompt_tokens, len(times))
        if self.action.cancelled:
            return Done("cancelled", usage, timings)
        return Done("length" if self._cut_short else "stop", usage, timings)

    def _count(self, event: ChatEvent) -> None:
        if isinstance(event, Token):
            self._token_times.append(time.perf_counter())
            self._logprobs.append(event.logprob)
        elif isinstance(event, Plan):
            self._prompt_tokens = event.prepared.prompt_tokens
        elif isinstance(event, Done) and event.finish_reason == "length":
            # Our own cap on a passage shows as an ellipsis; only the user's counts as cut short.
            self._cut_short |= event.usage.completion_tokens >= self.options.sampling.max_tokens


def _text_of(event: Text | Done, written: str) -> str:
    if isinstance(event, Text):
        return event.text
    unfinished = event.finish_reason == "length" and written.strip()[-1:] not in ".!?"
    return "…" if unfinished else ""


def _end_of_passage(text: str, sentences: int) -> int | None:
    ends = list(sentence_ends(text))[sentences - 1 : sentences]
    if paragraph := _PASSAGE_END.search(text):
        ends.append(paragraph.start())
    return min(ends, default=None)
