"""One visitor's comparison: shared questions, and each side's own answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.chat import Conversation, Exchange
from vlm_demo.tasks.comparing.task import Side
from vlm_demo.tasks.reply import Reply
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.visitor import Visitor

Contestant = tuple[str, ChatOptions]


@dataclass
class CompareTurn:
    question: Message
    cards: list[FileCard]
    sides: list[Side]
    in_turn: bool
    seen: dict[int, str] = field(default_factory=dict)


class CompareSession(Visitor):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.turns: list[CompareTurn] = []
        self.mark_words = False
        self.shade_tokens = False

    def history(self, side: int) -> list[Exchange]:
        return [
            Exchange(
                replace(turn.question, attachments=self.tray.attachments(turn.cards)),
                turn.sides[side].reply,
            )
            for turn in self.turns
        ]

    def add(
        self, text: str, cards: list[FileCard], pair: Sequence[Contestant], in_turn: bool
    ) -> CompareTurn:
        question = Message("user", text, self.tray.attachments(cards))
        sides = [
            Side(Conversation([*self.history(index), Exchange(question, Reply(model))]), options)
            for index, (model, options) in enumerate(pair)
        ]
        self.turns.append(CompareTurn(question, cards, sides, in_turn))
        return self.turns[-1]

    def settle(self) -> None:
        for side in self.turns[-1].sides if self.turns else ():
            side.reply.stop()

    def reloaded(self) -> None:
        super().reloaded()
        self.mark_words = self.shade_tokens = False

    def clear(self) -> None:
        super().clear()
        self.turns = []
