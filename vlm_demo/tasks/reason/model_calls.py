"""One model's part in a reasoning run: whole replies, short passages, and the picture's print."""

import math
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import NamedTuple

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Done, FinishReason, Status, Text, Timings, Token, Usage
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.numbers import find_numbers
from vlm_demo.core.options import ChatOptions
from vlm_demo.documents.values import Value, labelled_values
from vlm_demo.prompt.planning import Framing
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.reason.answers import bare_answer, split_sentences
from vlm_demo.tasks.reason.outline import Mention, mentions
from vlm_demo.tasks.reason.prompts import ASK_BRIEFLY, fill
from vlm_demo.tasks.reply import ChatEvent, Seen
from vlm_demo.tasks.streams import Action

_BRIEF_TOKENS = 24
_PIXELS = 2_000_000  # enough to tell a legend's colours


class Said(NamedTuple):
    text: str
    probability: float  # 0 if the backend reports none

    @property
    def number(self) -> Decimal | None:
        """The one that it begins with."""
        first = (n for n in find_numbers(self.text) if n.values and not n.span[0])
        return next((number.value for number in first), None)


@dataclass
class ModelCalls:
    chat: ChatTask
    model: str
    question: Message
    options: ChatOptions
    passwords: Mapping[str, str]
    action: Action
    pages: list[tuple[Attachment, int]] = field(default_factory=list)  # these two are set by `read`
    values: list[Value] = field(default_factory=list)
    _times: list[float] = field(default_factory=lambda: [time.perf_counter()])  # then each token's
    _prompt_tokens: int = 0
    _cut_short: bool = False

    @property
    def continues(self) -> bool:
        """Whether the model can be given the start of its answer."""
        return self.chat.backend_for(self.model).spec.continues

    def reply(
        self, template: str, chain: str = "", start: str = "", checked: bool = False
    ) -> Generator[ChatEvent, None, None]:
        lead, text = fill(template, self.question.text, chain)
        framing = Framing(lead, start, asked=self.question.text, checked=checked)
        return self.chat.answer(*self._asking(text), framing)

    def passage(
        self, prompt: str, start: str, tokens: int, sentences: int = 1, regex: str = ""
    ) -> Generator[ChatEvent, None, Said]:
        """So many sentences that continue `start`. With a `regex`, one line and no files."""
        model, (message,), options, *_ = self._asking(fill(prompt, self.question.text)[1])
        most = options.sampling.max_tokens
        sampling = replace(options.sampling, max_tokens=min(most, tokens), regex=regex)
        if regex:
            message, sampling = replace(message, attachments=()), replace(sampling, stop=("\n",))
        framing = Framing("", start, asked=self.question.text, checked=False)
        asking = model, [message], replace(options, sampling=sampling), self.passwords, self.action
        written, logprobs, is_cut = "", [], False
        with closing(self.chat.answer(*asking, framing)) as events:
            for event in events:
                if isinstance(event, Text):
                    if len(split_sentences(written := written + event.text)) > sentences:
                        break
                elif isinstance(event, Token):
                    self._times.append(time.perf_counter())
                    logprobs.append(event.logprob)
                elif isinstance(event, Done):
                    is_cut = event.finish_reason == "length"
                    self._cut_short |= is_cut and most <= tokens  # only the user's limit counts
                elif isinstance(event, Status) or not regex:
                    yield event
        text = ". ".join(split_sentences(written)[:sentences]) + "…" * is_cut
        return Said(text, math.exp(sum(logprobs)) if logprobs else 0)

    def brief(self, prompt: str = "", start: str = "") -> Generator[ChatEvent, None, Said]:
        """A word or a number; empty if the model rambles. A second line is the user's format."""
        prompt = prompt or ("{question}" if "\n" in self.question.text else ASK_BRIEFLY)
        said = yield from self.passage(prompt, start, _BRIEF_TOKENS)
        return said._replace(text="" if said.text.endswith("…") else bare_answer(said.text))

    def read(self) -> Iterator[ChatEvent]:
        """Finds the labelled values of the first picture or page that the question is given."""
        plan = yield from self.chat.plan(*self._asking(self.question.text), Framing(checked=False))
        if plan:
            yield plan
            self._prompt_tokens = plan.prepared.prompt_tokens
            files = {f.digest: f for f in self.question.attachments if f.kind != "video"}
            self.pages = [(files[key], page) for key, page in Seen.of(plan).pages if key in files]
        for attachment, page in self.pages[:1]:
            yield Status("Reading the values")
            with suppress(VlmDemoError):  # the model then reads alone
                file = self.chat.planner.files.open(attachment, self.passwords)
                words = self.chat.planner.documents.words(file.media, file.key, page)
                self.values = labelled_values(words, file.picture(page, _PIXELS))

    def mentions(self, text: str) -> list[Mention]:
        return mentions(text, self.values, self.chat.planner.documents.matcher.embed)

    def done(self) -> Done:
        """One last event for all the passages, timed by the clock since they span requests."""
        started, *times = self._times
        rate = (len(times) - 1) / (times[-1] - times[0]) if times and times[-1] > times[0] else 0
        ending: FinishReason = "length" if self._cut_short else "stop"
        timings = Timings(times[0] - started if times else 0, rate)
        usage = Usage(self._prompt_tokens, len(times))
        return Done("cancelled" if self.action.cancelled else ending, usage, timings)

    def _asking(
        self, text: str
    ) -> tuple[str, list[Message], ChatOptions, Mapping[str, str], Action]:
        messages = [replace(self.question, text=text)]
        return self.model, messages, self.options, self.passwords, self.action
