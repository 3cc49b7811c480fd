"""A chat as JSON and as a document."""

from collections.abc import Sequence

from vlm_demo.core.options import ChatOptions
from vlm_demo.history.record import Record, Section
from vlm_demo.tasks.chat import Exchange
from vlm_demo.tasks.reply import (
    Annotations,
    answer_json,
    answer_section,
    question_json,
    question_section,
)


def chat_record(exchanges: Sequence[tuple[Exchange, ChatOptions, Annotations]]) -> Record:
    sections, turns, system = [], [], ""
    for number, (exchange, options, shown) in enumerate(exchanges, 1):
        question, reply = exchange.question, exchange.reply
        changed, system = options.system.strip() != system, options.system.strip()
        asked = question_section(question, [f"System prompt: {system or 'none'}"] * changed)
        answer = answer_section("Answer", reply, shown, *reply.notes)
        sections.append(Section(f"Turn {number}", children=(asked, answer), role="turn"))
        turns.append(question_json(question) | answer_json(reply, options, shown))
    return Record(Section("Conversation", children=tuple(sections)), {"turns": turns})
