"""A comparison as JSON and as a document."""

from collections.abc import Sequence
from typing import NamedTuple

from vlm_demo.core.options import ChatOptions
from vlm_demo.history.record import Record, Section
from vlm_demo.tasks.comparing.task import IN_TURN, Side
from vlm_demo.tasks.reply import (
    Annotations,
    answer_json,
    answer_section,
    question_json,
    question_section,
)

SIDE_NAMES = ("A", "B")


class Round(NamedTuple):
    sides: Sequence[Side]
    annotations: Sequence[Annotations]  # one for each side
    in_turn: bool


def compare_record(rounds: Sequence[Round]) -> Record:
    sections, turns = [], []
    for number, (sides, annotations, in_turn) in enumerate(rounds, 1):
        question = sides[0].conversation.exchanges[-1].question
        children, results = [question_section(question, [IN_TURN] * in_turn)], []
        for name, side, shown in zip(SIDE_NAMES, sides, annotations, strict=True):
            notes = (describe_options(side.options), *side.reply.notes)
            children.append(answer_section(f"Answer {name}", side.reply, shown, *notes))
            results.append(answer_json(side.reply, side.options, shown))
        sections.append(Section(f"Turn {number}", children=tuple(children), role="turn"))
        turns.append({**question_json(question), "in_turn": in_turn, "sides": results})
    return Record(Section("Comparison", children=tuple(sections)), {"turns": turns})


def describe_options(options: ChatOptions) -> str:
    sampling = options.sampling
    facts = [f"{options.detail or 'default'} detail", f"temperature {sampling.temperature:g}"]
    facts += [f"top-p {sampling.top_p:g}"] if sampling.top_p < 1 else []
    facts += [] if sampling.seed is None else [f"seed {sampling.seed}"]
    facts += ["system prompt"] if options.system.strip() else []
    facts += [] if options.pictures_only else ["text layer"]
    return " · ".join(facts)
