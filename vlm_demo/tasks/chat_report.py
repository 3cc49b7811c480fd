"""A chat as JSON and as a document."""

from collections.abc import Sequence

from vlm_demo.core.options import ChatOptions
from vlm_demo.history.record import Record, Section
from vlm_demo.tasks.chat import Exchange
from vlm_demo.tasks.reply import answer_json, describe_ending, question_json, question_section


def chat_record(exchanges: Sequence[tuple[Exchange, ChatOptions]]) -> Record:
    sections, turns, system = [], [], ""
    for number, (exchange, options) in enumerate(exchanges, 1):
        question, reply = exchange.question, exchange.reply
        changed, system = options.system.strip() != system, options.system.strip()
        asked = question_section(question, [f"System prompt: {system or 'none'}"] * changed)
        answer = Section("Answer", reply.text, (*describe_ending(reply), *reply.notes))
        sections.append(Section(f"Turn {number}", children=(asked, answer), role="turn"))
        turns.append(question_json(question) | answer_json(reply, options))
    return Record(Section("Conversation", children=tuple(sections)), {"turns": turns})
