"""One question put to two models, or to one with two settings, and how the answers differ."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from itertools import groupby, pairwise

from vlm_demo.backends.contract import Spec
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Status, Token
from vlm_demo.core.messages import Message
from vlm_demo.core.numbers import DIGITS
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.fitting import Pages
from vlm_demo.prompt.planning import Framing, Plan
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.reply import ChatEvent, Reply
from vlm_demo.tasks.streams import Action, merge

ALTERNATIVES = 5
IN_TURN = "These two models do not fit in memory together, so they answer in turn."


@dataclass
class Contestant:
    """A side while it is being answered."""

    messages: Sequence[Message]  # with only this side's answers
    options: ChatOptions
    reply: Reply
    spec: Spec | None = None
    plan: Plan | None = None

    def apply(self, event: ChatEvent | Spec | VlmDemoError) -> None:
        if isinstance(event, Spec):
            self.spec = event
            return
        self.plan = event if isinstance(event, Plan) else self.plan
        self.reply.apply(event)


@dataclass(frozen=True)
class Comparison:
    """One question, answered by both sides. A side that fails drops out and the other goes on."""

    chat: ChatTask
    sides: Sequence[Contestant]
    passwords: Mapping[str, str]
    action: Action

    def advance(self, in_turn: bool) -> Iterator[list[Plan]]:
        """Fill in both replies, yielding a few times a second with any new plans."""
        sides = self.sides
        self.action.expect(len(sides), max(s.options.sampling.max_tokens for s in sides))
        try:
            yield from self._run(self._open, sides)
            yield from self._run(self._plan, sides)
            yield from self._answer(sides, in_turn)
            # A server may have had room for fewer pages than were planned.
            while (ahead := self._ahead()) and not self.action.cancelled:
                for side in ahead:
                    side.reply.start_over()
                yield from self._answer(ahead, in_turn)
        finally:
            for side in sides:
                side.reply.stop()

    def _answer(self, sides: Sequence[Contestant], in_turn: bool) -> Iterator[list[Plan]]:
        seen = [side.plan.pages for side in self.sides if side.plan]
        if len(set(seen)) > 1:
            yield from self._run(partial(self._plan, only=frozenset.intersection(*seen)), sides)
        for side in sides:
            side.reply.status = "Waiting for its turn" if in_turn else "Starting"
        for group in [[side] for side in sides] if in_turn else [sides]:
            yield from self._run(self._generate, group)

    def _ahead(self) -> list[Contestant]:
        """The sides that answered from more pages than another."""
        seen = [(s, s.plan.pages) for s in self.sides if s.plan and s.reply.answered]
        return [side for side, pages in seen if any(pages > other for _, other in seen)]

    def _run(
        self, stage: Callable[[Contestant], Iterable[ChatEvent | Spec]], sides: Sequence[Contestant]
    ) -> Iterator[list[Plan]]:
        going = [side for side in sides if not (side.reply.finished or self.action.cancelled)]
        for arrivals in merge(dict(enumerate(map(stage, going))), self.action):
            for index, event in arrivals:
                going[index].apply(event)
            yield [event for _, event in arrivals if isinstance(event, Plan)]

    def _open(self, side: Contestant) -> Iterator[Status | Spec]:
        yield Status(f"Preparing {side.reply.model}")
        yield self.chat.backend_for(side.reply.model).spec

    def _plan(self, side: Contestant, only: Pages | None = None) -> Iterator[ChatEvent]:
        peer = next((other.spec for other in self.sides if other is not side), None)
        framing = Framing(top_logprobs=ALTERNATIVES, peer=peer, only=only)
        plan = yield from self.chat.plan(
            side.reply.model,
            side.messages,
            side.options,
            self.passwords,
            self.action,
            framing,
        )
        if plan:
            yield plan

    def _generate(self, side: Contestant) -> Iterator[ChatEvent]:
        if side.plan:
            yield from self.chat.generate(side.reply.model, side.plan, self.action)


Span = tuple[int, int]
# A number with its separators, one Chinese or Japanese character, or a word.
_WORD = re.compile(
    rf"(?<!\w)[-−]?{DIGITS}(?!\w)|[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|[%$€£<>]"
)
_EXACT_UP_TO_WORDS = 2000  # past this the exact match takes seconds


def differing_words(first: str, second: str) -> tuple[list[Span], list[Span]]:
    """The words of each text that the other lacks in that place, whatever their case."""
    words = list(_WORD.finditer(first)), list(_WORD.finditer(second))
    a, b = ([word[0].casefold() for word in side] for side in words)
    matcher = SequenceMatcher(None, a, b, autojunk=len(b) > _EXACT_UP_TO_WORDS)
    changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
    return (
        [word.span() for _, start, end, _, _ in changes for word in words[0][start:end]],
        [word.span() for _, _, _, start, end in changes for word in words[1][start:end]],
    )


@dataclass(frozen=True)
class Shade:
    span: Span  # in `reply.streamed`
    probability: float
    alternatives: tuple[tuple[str, float], ...]


def shades(reply: Reply) -> list[Shade]:
    """One for each token with text; tokens that spell one character between them share one."""
    groups = [
        (at, [token for _, token in run]) for at, run in groupby(reply.tokens, lambda t: t[0])
    ]
    return [
        Shade(
            (start, end),
            math.exp(sum(token.logprob for token in tokens)),
            tuple((spell(other), math.exp(other.logprob)) for other in tokens[0].alternatives),
        )
        for (start, tokens), (end, _) in pairwise([*groups, (len(reply.streamed), [])])
        if end > start
    ]


def spell(token: Token) -> str:
    return token.data.decode(errors="backslashreplace")
