"""Questions and answers as JSON and as the sections of a document."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.core.verdict import Verdict
from vlm_demo.history.record import Figure, Record, Section
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.tasks.compare import IN_TURN, SIDE_NAMES
from vlm_demo.tasks.conversation import Conversation, Turn
from vlm_demo.tasks.reply import Reply, as_json, summarise_run
from vlm_demo.tasks.saving import Json, settings_json

NOT_FOUND = "not found in the text"
_MOST_QUOTED = 3  # of an answer's regions; its JSON has them all


@dataclass(frozen=True)
class Annotations:
    """What the page shows with an answer beyond the reply itself, so that its downloads can too."""

    remarks: tuple[str, ...] = ()
    data: Mapping[str, Any] = field(default_factory=dict)  # the same, as fields of its JSON
    html: str = ""  # the text with marks on it
    figures: Callable[[], Sequence[Figure]] | None = None  # drawn only for a web page

    def __add__(self, other: "Annotations") -> "Annotations":
        data, figures = {**self.data, **other.data}, other.figures or self.figures
        return Annotations(self.remarks + other.remarks, data, other.html or self.html, figures)


def conversation_record(
    conversation: Conversation, annotate: Callable[[Turn], Sequence[Annotations]]
) -> Record:
    """The turns on view in a chat or a comparison. `annotate` gives one for each side."""
    compared = len(conversation.turns[0].sides) > 1
    sections, turns, system = [], [], ""
    for turn in conversation.path:
        notes = [IN_TURN] * turn.in_turn
        if not compared and system != (system := turn.sides[0].options.system.strip()):
            notes.append(f"System prompt: {system or 'none'}")
        children, answers = [question_section(turn.question, notes)], []
        for index, shown in enumerate(annotate(turn)):
            options, reply = turn.sides[index]
            heading = f"Answer {SIDE_NAMES[index]}" if compared else "Answer"
            setup = [describe_options(options)] * compared
            children.append(answer_section(heading, reply, shown, *setup, *reply.notes))
            answer = {"answer": reply.text, **reply_json(reply), "settings": settings_json(options)}
            answers.append({**answer, **shown.data})
        number, count = conversation.version(turn)
        heading = f"Turn {turn.depth + 1}" + f", version {number} of {count}" * (count > 1)
        sections.append(Section(heading, children=tuple(children), role="turn"))
        asked = question_json(turn.question) | {"version": number, "versions": count}
        answered = {"in_turn": turn.in_turn, "sides": answers} if compared else answers[0]
        turns.append(asked | answered)
    title = "Comparison" if compared else "Conversation"
    return Record(Section(title, children=tuple(sections)), {"turns": turns})


def question_json(question: Message) -> Json:
    files = question.attachments
    return {
        "question": question.text,
        "files": [file.name for file in files],
        "picked": [{"file": file.name, "pages": list(file.pages)} for file in files if file.pages],
    }


def reply_json(reply: Reply) -> Json:
    """What a reply cost and what it saw, or why it failed; without its text."""
    if reply.error:
        return {"model": reply.model, "error": str(reply.error)}
    data = {name: value for name, value in as_json(reply.answer()).items() if name != "answer"}
    numbers = reply.verdict and reply.verdict.not_found
    return data | ({"not_found": list(numbers)} if numbers else {})


def question_section(question: Message, notes: Sequence[str] = ()) -> Section:
    files = question.attachments
    picked = [f"Pages picked in {f.name}: {format_pages(f.pages)}" for f in files if f.pages]
    return Section("Question", question.text, (*picked, *notes), files=files, role="question")


def answer_section(heading: str, reply: Reply, shown: Annotations, *notes: str) -> Section:
    remarks = (*describe_verdict(reply.verdict), *shown.remarks, *describe_ending(reply), *notes)
    return Section(heading, reply.text, remarks, html=shown.html, crops=shown.figures or tuple)


def describe_verdict(verdict: Verdict | None) -> list[str]:
    if verdict is None:
        return []
    places = [
        f"Evidence in {each.file}, page {each.page}"
        + f": “{' '.join(each.text.split())}”" * bool(each.text)
        for each in verdict.evidence[:_MOST_QUOTED]
    ]
    level = f"{verdict.confidence.title()} confidence."
    return [" ".join([level, *verdict.reasons]), *doubts(verdict), *opinions(verdict), *places]


def opinions(verdict: Verdict) -> list[str]:
    opinion = (
        f"Second opinion, by a small text reader and not the model: “{verdict.second_opinion}”"
    )
    return [opinion] * bool(verdict.second_opinion)


def doubts(verdict: Verdict) -> list[str]:
    numbers = ", ".join(verdict.not_found)
    return [f"{numbers}: {NOT_FOUND} of the pages used."] * bool(numbers)


def describe_ending(reply: Reply) -> tuple[str, ...]:
    ending = reply.error or (reply.done and summarise_run(reply.done))
    return (f"{reply.model} · {ending}",) if ending else ()


def describe_options(options: ChatOptions) -> str:
    sampling = options.sampling
    facts = [f"{options.detail or 'default'} detail", f"temperature {sampling.temperature:g}"]
    facts += [f"top-p {sampling.top_p:g}"] if sampling.top_p < 1 else []
    facts += [] if sampling.seed is None else [f"seed {sampling.seed}"]
    facts += ["system prompt"] if options.system.strip() else []
    facts += [] if options.pictures_only else ["text layer"]
    return " · ".join(facts)
