"""A comparison as JSON and as a document."""

from collections.abc import Sequence

from vlm_demo.core.options import ChatOptions
from vlm_demo.history.record import Record, Section
from vlm_demo.tasks.comparing.task import Side
from vlm_demo.tasks.reply import answer_json, describe_ending, question_json, question_section

SIDE_NAMES = ("A", "B")


def compare_record(rounds: Sequence[Sequence[Side]]) -> Record:
    sections, turns = [], []
    for number, sides in enumerate(rounds, 1):
        question = sides[0].conversation.exchanges[-1].question
        answers = [
            Section(
                f"Answer {name}",
                side.reply.text,
                (*describe_ending(side.reply), describe_options(side.options), *side.reply.notes),
            )
            for name, side in zip(SIDE_NAMES, sides, strict=True)
        ]
        children = (question_section(question), *answers)
        sections.append(Section(f"Turn {number}", children=children, role="turn"))
        results = [answer_json(side.reply, side.options) for side in sides]
        turns.append({**question_json(question), "sides": results})
    return Record(Section("Comparison", children=tuple(sections)), {"turns": turns})


def describe_options(options: ChatOptions) -> str:
    sampling = options.sampling
    facts = [f"{options.detail or 'default'} detail", f"temperature {sampling.temperature:g}"]
    facts += [f"top-p {sampling.top_p:g}"] if sampling.top_p < 1 else []
    facts += [] if sampling.seed is None else [f"seed {sampling.seed}"]
    facts += ["system prompt"] if options.system.strip() else []
    facts += [] if options.pictures_only else ["text layer"]
    return " · ".join(facts)
