"""The turns on view in a chat or a comparison, as JSON and as a document."""

from collections.abc import Callable, Sequence

from vlm_demo.core.options import ChatOptions
from vlm_demo.history.record import Record, Section
from vlm_demo.tasks.compare import IN_TURN
from vlm_demo.tasks.conversation import Conversation, Turn
from vlm_demo.tasks.reply import (
    Annotations,
    answer_json,
    answer_section,
    question_json,
    question_section,
)

SIDE_NAMES = ("A", "B")
Annotate = Callable[[Turn], Sequence[Annotations]]  # one for each side


def chat_record(conversation: Conversation, annotate: Annotate) -> Record:
    sections, turns, system = [], [], ""
    for turn in conversation.path:
        ((options, reply),), (shown,) = turn.sides, annotate(turn)
        changed, system = options.system.strip() != system, options.system.strip()
        asked = question_section(turn.question, [f"System prompt: {system or 'none'}"] * changed)
        answer = answer_section("Answer", reply, shown, *reply.notes)
        sections.append(_turn_section(conversation, turn, asked, answer))
        turns.append(_turn_json(conversation, turn) | answer_json(reply, options, shown))
    return Record(Section("Conversation", children=tuple(sections)), {"turns": turns})


def compare_record(conversation: Conversation, annotate: Annotate) -> Record:
    sections, turns = [], []
    for turn in conversation.path:
        children, results = [question_section(turn.question, [IN_TURN] * turn.in_turn)], []
        for name, (options, reply), shown in zip(
            SIDE_NAMES, turn.sides, annotate(turn), strict=True
        ):
            notes = (describe_options(options), *reply.notes)
            children.append(answer_section(f"Answer {name}", reply, shown, *notes))
            results.append(answer_json(reply, options, shown))
        sections.append(_turn_section(conversation, turn, *children))
        turns.append(_turn_json(conversation, turn) | {"in_turn": turn.in_turn, "sides": results})
    return Record(Section("Comparison", children=tuple(sections)), {"turns": turns})


def _turn_section(conversation: Conversation, turn: Turn, *children: Section) -> Section:
    number, count = conversation.version(turn)
    heading = f"Turn {turn.depth + 1}" + f", version {number} of {count}" * (count > 1)
    return Section(heading, children=children, role="turn")


def _turn_json(conversation: Conversation, turn: Turn) -> dict[str, object]:
    number, count = conversation.version(turn)
    return question_json(turn.question) | {"version": number, "versions": count}


def describe_options(options: ChatOptions) -> str:
    sampling = options.sampling
    facts = [f"{options.detail or 'default'} detail", f"temperature {sampling.temperature:g}"]
    facts += [f"top-p {sampling.top_p:g}"] if sampling.top_p < 1 else []
    facts += [] if sampling.seed is None else [f"seed {sampling.seed}"]
    facts += ["system prompt"] if options.system.strip() else []
    facts += [] if options.pictures_only else ["text layer"]
    return " · ".join(facts)
