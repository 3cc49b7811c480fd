"""One visitor's conversation on the Chat tab, and the log that is drawn from it."""

from dataclasses import dataclass, field, replace

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Message
from vlm_demo.core.options import Detail
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.chat import Conversation, Exchange
from vlm_demo.tasks.planning import Plan
from vlm_demo.tasks.reply import ChatEvent, Reply
from vlm_demo.ui.answer_view import copy_button, question_html, reply_html, seen_html
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.controls import action_button
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.visitor import Visitor


@dataclass
class ShownExchange(Exchange):
    cards: list[FileCard] = field(default_factory=list)
    seen: str = ""
    higher_detail: Detail | None = None

    def apply(self, event: ChatEvent | VlmDemoError, previews: Previews) -> None:
        self.reply.apply(event)
        if isinstance(event, Plan):
            self.seen = seen_html(event, previews)
            self.higher_detail = event.higher_detail


class ChatSession(Visitor):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.exchanges: list[ShownExchange] = []

    def add(self, question: str, cards: list[FileCard], model: str) -> None:
        message = Message("user", question, self.tray.attachments(cards))
        self.exchanges.append(ShownExchange(message, Reply(model), cards))

    def rewind(self, index: int, question: str, model: str) -> None:
        """Ask exchange `index` again with its files. Whatever followed it goes."""
        cards = self.exchanges[index].cards
        later = [card for exchange in self.exchanges[index + 1 :] for card in exchange.cards]
        self.tray.sent = [card for card in self.tray.sent if card not in later]
        del self.exchanges[index:]
        self.add(question, cards, model)

    def messages(self) -> list[Message]:
        for exchange in self.exchanges:
            attachments = self.tray.attachments(exchange.cards)
            exchange.question = replace(exchange.question, attachments=attachments)
        return Conversation(list(self.exchanges)).messages()

    def settle(self) -> None:
        for exchange in self.exchanges:
            exchange.reply.stop()

    def clear(self) -> None:
        super().clear()
        self.exchanges = []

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
    if is_last and exchange.higher_detail:
        label = f"Ask again in {exchange.higher_detail} detail"
        actions.append(action_button("detail", index, label))
    return actions
