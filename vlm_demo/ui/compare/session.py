"""One visitor's comparison: shared questions, and each side's own answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vlm_demo.core.messages import Message
from vlm_demo.history.record import Record
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.chat import Conversation, Exchange
from vlm_demo.tasks.comparing.report import Round, compare_record
from vlm_demo.tasks.comparing.task import Side
from vlm_demo.tasks.reply import Annotations, Reply, settings_json
from vlm_demo.tasks.saving import forms
from vlm_demo.ui.cards import FileCard, without_example
from vlm_demo.ui.compare.marking import Marking, markings
from vlm_demo.ui.saved.seen import read_seen, write_seen
from vlm_demo.ui.saved.work import Contestant, SavedWork


@dataclass
class CompareTurn:
    question: Message
    cards: list[FileCard]
    sides: list[Side]
    in_turn: bool
    seen: dict[int, str] = field(default_factory=dict)


class CompareSession(SavedWork):
    kind = "compare"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.turns: list[CompareTurn] = []
        self.mark_words = False
        self.shade_tokens = False

    def history(self, side: int, coming: Sequence[FileCard]) -> list[Exchange]:
        return [
            Exchange(
                replace(turn.question, attachments=self.tray.attachments(turn.cards)),
                turn.sides[side].reply,
            )
            for turn in without_example(self.turns, coming)
        ]

    def add(
        self, text: str, cards: list[FileCard], pair: Sequence[Contestant], in_turn: bool
    ) -> CompareTurn:
        question = Message("user", text, self.tray.attachments(cards))
        sides = [
            Side(Conversation([*self.history(n, cards), Exchange(question, Reply(model))]), options)
            for n, (model, options) in enumerate(pair)
        ]
        self.turns.append(CompareTurn(question, cards, sides, in_turn))
        return self.turns[-1]

    def settle(self) -> None:
        for side in self.turns[-1].sides if self.turns else ():
            side.reply.stop()

    def reloaded(self) -> None:
        super().reloaded()
        self.mark_words = self.shade_tokens = False

    def empty(self) -> None:
        self.turns = []

    def questions(self) -> list[Message]:
        return [turn.question for turn in self.turns]

    def replies(self) -> list[Reply]:
        return [side.reply for turn in self.turns for side in turn.sides]

    def last_used(self) -> list[Contestant]:
        return [(side.reply.model, side.options) for last in self.turns[-1:] for side in last.sides]

    def record(self) -> Record:
        return compare_record(
            [Round(turn.sides, self._annotations(turn), turn.in_turn) for turn in self.turns]
        )

    def markings(self, turn: CompareTurn) -> list[Marking | None]:
        return markings([side.reply for side in turn.sides], self.mark_words, self.shade_tokens)

    def _annotations(self, turn: CompareTurn) -> list[Annotations]:
        return [
            self.findings(side.reply, turn.seen.get(index, ""), turn.question)
            + (marking.annotations() if marking else Annotations())
            for index, (side, marking) in enumerate(
                zip(turn.sides, self.markings(turn), strict=True)
            )
        ]

    def write(self) -> forms.Json:
        turns = [
            {
                "question": forms.write_question(turn.question),
                "files": self.write_cards(turn.cards),
                "in_turn": turn.in_turn,
                "sides": [
                    {
                        "settings": settings_json(side.options),
                        "reply": forms.write_reply(side.reply, with_tokens=True),
                        "seen": write_seen(turn.seen.get(index, "")),
                    }
                    for index, side in enumerate(turn.sides)
                ],
            }
            for turn in self.turns
        ]
        return {"turns": turns}

    def read(self, body: forms.Json) -> None:
        self.turns = [self._read_turn(form) for form in body["turns"]]

    def _read_turn(self, form: forms.Json) -> CompareTurn:
        question = forms.read_question(form["question"])
        sides = [
            Side(
                Conversation([Exchange(question, forms.read_reply(side["reply"]))]),
                forms.read_settings(side["settings"]),
            )
            for side in form["sides"]
        ]
        seen = {index: read_seen(side["seen"]) for index, side in enumerate(form["sides"])}
        return CompareTurn(question, self.read_cards(form["files"]), sides, form["in_turn"], seen)
