"""One visitor's conversation on the Chat tab, and the log that is drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions, Detail
from vlm_demo.history.record import Record
from vlm_demo.prompt.planning import Plan
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.chat import Conversation, Exchange
from vlm_demo.tasks.chat_report import chat_record
from vlm_demo.tasks.reply import ChatEvent, Reply, settings_json
from vlm_demo.tasks.saving import forms
from vlm_demo.ui.answer_view import copy_button, question_html, reply_html, seen_html
from vlm_demo.ui.cards import FileCard, without_example
from vlm_demo.ui.controls import action_button
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.saved.export import export_buttons
from vlm_demo.ui.saved.seen import read_seen, write_seen
from vlm_demo.ui.saved.work import Contestant, SavedWork


@dataclass
class ShownExchange(Exchange):
    cards: list[FileCard]
    options: ChatOptions
    seen: str = ""
    higher_detail: Detail | None = None

    def apply(self, event: ChatEvent | VlmDemoError, previews: Previews) -> None:
        self.reply.apply(event)
        if isinstance(event, Plan):
            self.seen = seen_html(event, previews)
            self.higher_detail = event.higher_detail


class ChatSession(SavedWork):
    kind = "chat"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.exchanges: list[ShownExchange] = []

    def add(self, question: str, cards: list[FileCard], model: str, options: ChatOptions) -> None:
        message = Message("user", question, self.tray.attachments(cards))
        self.exchanges.append(ShownExchange(message, Reply(model), cards, options))

    def rewind(self, index: int, question: str, model: str, options: ChatOptions) -> None:
        """Ask exchange `index` again with its files. Whatever followed it goes."""
        cards = self.exchanges[index].cards
        later = [card for exchange in self.exchanges[index + 1 :] for card in exchange.cards]
        self.tray.sent = [card for card in self.tray.sent if card not in later]
        del self.exchanges[index:]
        self.add(question, cards, model, options)

    def messages(self, coming: Sequence[FileCard] = ()) -> list[Message]:
        exchanges = without_example(self.exchanges, coming)
        for exchange in exchanges:
            attachments = self.tray.attachments(exchange.cards)
            exchange.question = replace(exchange.question, attachments=attachments)
        return Conversation(list(exchanges)).messages()

    def settle(self) -> None:
        for exchange in self.exchanges:
            exchange.reply.stop()

    def empty(self) -> None:
        self.exchanges = []

    def questions(self) -> list[Message]:
        return [exchange.question for exchange in self.exchanges]

    def replies(self) -> list[Reply]:
        return [exchange.reply for exchange in self.exchanges]

    def last_used(self) -> list[Contestant]:
        return [(last.reply.model, last.options) for last in self.exchanges[-1:]]

    def record(self) -> Record:
        return chat_record(
            [
                (each, each.options, self.findings(each.reply, each.seen, each.question))
                for each in self.exchanges
            ]
        )

    def write(self) -> forms.Json:
        turns = [
            {
                "question": forms.write_question(exchange.question),
                "files": self.write_cards(exchange.cards),
                "settings": settings_json(exchange.options),
                "reply": forms.write_reply(exchange.reply),
                "seen": write_seen(exchange.seen),
                "higher_detail": exchange.higher_detail,
            }
            for exchange in self.exchanges
        ]
        return {"turns": turns}

    def read(self, body: forms.Json) -> None:
        self.exchanges = [
            ShownExchange(
                question=forms.read_question(turn["question"]),
                reply=forms.read_reply(turn["reply"]),
                cards=self.read_cards(turn["files"]),
                options=forms.read_settings(turn["settings"]),
                seen=read_seen(turn["seen"]),
                higher_detail=turn["higher_detail"],
            )
            for turn in body["turns"]
        ]

    def log(self) -> list[dict[str, str]]:
        exchanges = list(self.exchanges)
        log = []
        for index, exchange in enumerate(exchanges):
            edit = [action_button("edit", index, "Edit", exchange.question.text)]
            actions = _reply_actions(exchange, index, is_last=exchange is exchanges[-1])
            later = len(exchanges) - index - 1
            evidence = self.evidence.of(exchange.reply, exchange.seen, exchange.question.text)
            log += [
                {
                    "role": "user",
                    "content": question_html(exchange.question, self.tray, edit, later),
                },
                {
                    "role": "assistant",
                    "content": reply_html(
                        exchange.reply, exchange.seen, actions, evidence=evidence
                    ),
                },
            ]
        return log


def _reply_actions(exchange: ShownExchange, index: int, is_last: bool) -> list[str]:
    actions = copy_button(exchange.reply.text)
    if is_last:
        actions.append(action_button("retry", index, "Retry", hint="With the current settings"))
    if is_last and exchange.higher_detail and not exchange.reply.error:
        label = f"Ask again in {exchange.higher_detail} detail"
        actions.append(action_button("detail", index, label))
    return actions + export_buttons(ChatSession.kind) * is_last
