"""The state of one reasoning run, as it streams and as a person then changes it."""

import re
from dataclasses import dataclass, field

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Message
from vlm_demo.tasks.reason.agreement import same_answer, tally
from vlm_demo.tasks.reason.answers import short_answer
from vlm_demo.tasks.reason.arithmetic import check_arithmetic
from vlm_demo.tasks.reason.chain import Chain
from vlm_demo.tasks.reason.reasoner import ChainEvent
from vlm_demo.tasks.reply import Reply

_FIRST_RUN = "First run"
_OPENING_TAG = re.compile(r"\s*(<(?:thoughts?|think|thinking)>)")


@dataclass
class Draft:
    """One chain. With no reply, a person wrote or last changed it."""

    chain: Chain = field(default_factory=lambda: Chain((), ""))
    reply: Reply | None = None
    opening: str = ""
    edited: bool = False  # by a person who had seen what the model read

    @property
    def unwritten(self) -> bool:
        return self.reply is not None and not self.reply.finished

    def apply(self, event: ChainEvent | VlmDemoError) -> None:
        if self.reply is None or self.reply.closed:
            return
        if isinstance(event, Chain):
            self.chain = event
        else:
            self.reply.apply(event)
            if not self.opening and (tag := _OPENING_TAG.match(self.reply.streamed)):
                self.opening = tag[1]


@dataclass
class ReasonRun:
    """Whatever has an unfinished reply is still to be written; no summary means none is due."""

    question: Message
    direct: Reply
    drafts: list[Draft]
    summary: Reply | None
    origin: str = _FIRST_RUN
    # Values that the summary found contradicted: the chain, the step, and what the picture shows.
    misreadings: list[tuple[int, int, str]] = field(default_factory=list)

    @property
    def replies(self) -> list[Reply]:
        replies = [self.direct, *(draft.reply for draft in self.drafts), self.summary]
        return [reply for reply in replies if reply]

    @property
    def chains(self) -> list[Chain]:
        return [d.chain for d in self.drafts if d.chain.steps or d.chain.answer]

    @property
    def by_hand(self) -> bool:
        """Whether a person supplied or changed a chain, even if the model then went on from it."""
        return self.origin != _FIRST_RUN or any(draft.reply is None for draft in self.drafts)

    @property
    def answer(self) -> str:
        return short_answer(self.summary.text) if self.summary else ""

    @property
    def agree(self) -> bool | None:
        """None until there are two answers to compare."""
        if not (self.summary and self.direct.answered and self.summary.answered):
            return None
        return same_answer(self.direct.text, self.summary.text, self.question.text)

    @property
    def votes(self) -> list[tuple[str, int]]:
        return tally((draft.chain.answer for draft in self.drafts), self.question.text)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for reply in self.replies for note in reply.notes))

    def problems(self, chain: int, step: int) -> dict[str, str]:
        """Each fault of a step, with its kind."""
        shown = self.drafts[chain].chain.steps[step]
        slips = dict.fromkeys(check_arithmetic(shown.title, shown.content), "Arithmetic")
        return slips | {text: "Picture" for *at, text in self.misreadings if at == [chain, step]}

    def stop(self) -> None:
        for reply in self.replies:
            reply.stop()
