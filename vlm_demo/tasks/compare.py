"""One question put to two models, or to one with two settings, and how the answers differ."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import groupby, pairwise

from vlm_demo.core.events import Status
from vlm_demo.core.messages import Message
from vlm_demo.core.numbers import DIGITS
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.planning import Framing, Plan
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.reply import ChatEvent, Reply, follow
from vlm_demo.tasks.streams import Action

SIDE_NAMES = ("A", "B")
IN_TURN = "These two models do not fit in memory together, so they answer in turn."
_MORE_PAGES = "This answer is from more pages than the other side had room for."
_ALTERNATIVES = 5

Span = tuple[int, int]
# A number with its separators, one Chinese or Japanese character, or a word.
_WORD = re.compile(
    rf"(?<!\w)[-−]?{DIGITS}(?!\w)|[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|[%$€£<>]"
)
_EXACT_UP_TO_WORDS = 2000  # past this the exact match takes seconds


@dataclass
class _Side:
    """While it is being answered."""

    messages: Sequence[Message]  # with only this side's answers
    options: ChatOptions
    reply: Reply
    framing: Framing
    plan: Plan | None = None


class Comparison:
    """Both sides answer from the same pages. One that fails drops out, and the other goes on."""

    def __init__(
        self, chat: ChatTask, turn: Turn, passwords: Mapping[str, str], action: Action
    ) -> None:
        self._chat, self._passwords, self._action = chat, passwords, action
        self._in_turn = turn.in_turn
        framing = Framing(top_logprobs=_ALTERNATIVES)
        self._sides = [_Side(turn.messages(n), *side, framing) for n, side in enumerate(turn.sides)]

    def advance(self) -> Iterator[list[Plan]]:
        """Fill in both replies, yielding a few times a second with any new plans."""
        sides = self._sides
        self._action.expect(len(sides), max(s.options.sampling.max_tokens for s in sides))
        yield from self._run(self._open, sides)
        yield from self._run(self._plan, sides)
        yield from self._answer(sides)
        # A server may have had room for fewer pages than were planned.
        while side := self._ahead():
            side.reply.notes.append(_MORE_PAGES)
            again = replace(side, reply=Reply(side.reply.model))
            yield from self._answer([again])
            if not again.reply.answered:  # stopped or failed, so the finished answer stands
                return
            side.plan = again.plan
            side.reply.become(again.reply)

    def _answer(self, sides: Sequence[_Side]) -> Iterator[list[Plan]]:
        seen = [side.plan.pages for side in self._sides if side.plan]
        if len(set(seen)) > 1:
            for side in sides:
                side.framing = replace(side.framing, only=frozenset.intersection(*seen))
            yield from self._run(self._plan, sides)
        for side in sides:
            side.reply.status = "Waiting for its turn" if self._in_turn else "Starting"
        for group in [[side] for side in sides] if self._in_turn else [sides]:
            yield from self._run(self._generate, group)

    def _ahead(self) -> _Side | None:
        """The side that answered from more pages than the other."""
        seen = [(s, s.plan.pages) for s in self._sides if s.plan and s.reply.answered]
        return next((side for side, pages in seen if any(pages > other for _, other in seen)), None)

    def _run(
        self, stage: Callable[[_Side], Iterator[ChatEvent]], sides: Sequence[_Side]
    ) -> Iterator[list[Plan]]:
        going = [side for side in sides if not (side.reply.finished or self._action.cancelled)]
        return follow([(side.reply, stage(side)) for side in going], self._action)

    def _open(self, side: _Side) -> Iterator[Status]:
        yield Status(f"Preparing {side.reply.model}")
        (other,) = (each for each in self._sides if each is not side)
        other.framing = replace(other.framing, peer=self._chat.backend_for(side.reply.model).spec)

    def _plan(self, side: _Side) -> Iterator[Status]:
        asked = side.reply.model, side.messages, side.options
        side.plan = yield from self._chat.plan(*asked, self._passwords, self._action, side.framing)

    def _generate(self, side: _Side) -> Iterator[ChatEvent]:
        assert side.plan
        for event in self._chat.generate(side.reply.model, side.plan, self._action):
            side.plan = event if isinstance(event, Plan) else side.plan
            yield event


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
    groups = [(at, [t for _, t in run]) for at, run in groupby(reply.tokens, lambda t: t[0])]
    found = []
    for (start, tokens), (end, _) in pairwise([*groups, (len(reply.streamed), [])]):
        others = tuple(
            (other.data.decode(errors="backslashreplace"), math.exp(other.logprob))
            for other in tokens[0].alternatives
        )
        if end > start:
            found.append(Shade((start, end), math.exp(sum(t.logprob for t in tokens)), others))
    return found
