"""A reasoning run as JSON and as a document."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlm_demo.history.record import Record, Section
from vlm_demo.tasks.reason.arithmetic import check_arithmetic
from vlm_demo.tasks.reason.run import Draft, ReasonRun
from vlm_demo.tasks.reason.summariser import problems_in
from vlm_demo.tasks.reports import (
    Annotations,
    answer_section,
    describe_ending,
    question_json,
    question_section,
    reply_json,
)

AGREEMENT = {
    True: "The direct answer and the summary agree.",
    False: "The direct answer and the summary differ.",
}


def tally_lines(run: ReasonRun) -> list[tuple[str, str]]:
    """Each answer, and how many of the chains gave it."""
    silent = [("No answer stated", count)] if (count := _unanswered(run)) else []
    return [(answer, f"{n} of {len(run.drafts)}") for answer, n in [*run.votes, *silent]]


def _unanswered(run: ReasonRun) -> int:
    return sum(not (draft.unwritten or draft.chain.answer) for draft in run.drafts)


def run_json(run: ReasonRun) -> dict[str, Any]:
    replies = {"direct": run.direct, "summary": run.summary}
    return {
        **question_json(run.question),
        "direct": run.direct.text,
        "chains": [_chain_json(draft) for draft in run.drafts],
        "summary": run.summary.text if run.summary else "",
        "answer": run.answer,
        "agree": run.agree,
        "tally": [{"answer": answer, "chains": count} for answer, count in run.votes],
        "unanswered": _unanswered(run),
        "notes": run.notes,
        "stages": {name: reply_json(reply) for name, reply in replies.items() if reply},
    }


def _chain_json(draft: Draft) -> dict[str, Any]:
    steps = [
        {"title": step.title or f"Step {n}", "content": step.content, "problems": problems_in(step)}
        for n, step in enumerate(draft.chain.steps, 1)
    ]
    answer = draft.chain.answer
    written = {"stage": reply_json(draft.reply)} if draft.reply else {}
    return {
        "steps": steps,
        "answer": answer,
        "answer_problems": check_arithmetic(answer),
        **written,
    }


def reason_record(
    run: ReasonRun,
    earlier: Sequence[ReasonRun] = (),
    shown: Mapping[str, Annotations] | None = None,
) -> Record:
    """`shown` is for the stages "direct" and "summary"."""
    data, shown = run_json(run), shown or {}
    for stage, annotations in shown.items():
        data["stages"][stage] |= annotations.data
    sections = [question_section(run.question, run.notes), *_sections(run, shown)]
    if earlier:
        data["earlier"] = [{"origin": old.origin, **run_json(old)} for old in earlier]
        sections += [
            Section(f"Earlier: {old.origin}", children=_sections(old, {})[1:]) for old in earlier
        ]
    return Record(Section("Reasoning run", children=tuple(sections)), data)


def _flags(problems: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"Arithmetic: {problem}" for problem in problems)


def _sections(run: ReasonRun, shown: Mapping[str, Annotations]) -> tuple[Section, ...]:
    sections = [answer_section("Direct answer", run.direct, shown.get("direct", Annotations()))]
    for number, draft in enumerate(run.drafts, 1):
        steps = [
            Section(
                f"{n}. {step.title}" if step.title else f"Step {n}",
                step.content,
                _flags(problems_in(step)),
            )
            for n, step in enumerate(draft.chain.steps, 1)
        ]
        if answer := draft.chain.answer:
            steps.append(Section("Its answer", answer, _flags(check_arithmetic(answer))))
        heading = "Reasoning chain" + (f" {number}" if len(run.drafts) > 1 else "")
        remarks = describe_ending(draft.reply) if draft.reply else ("Supplied or edited by hand",)
        sections.append(Section(heading, "", remarks, tuple(steps)))
    if len(run.drafts) > 1:
        votes = tuple(f"{answer}: {share}" for answer, share in tally_lines(run))
        sections.append(Section("Tally", remarks=votes))
    if run.summary:
        mark = Annotations(() if run.agree is None else (AGREEMENT[run.agree],))
        summary = mark + shown.get("summary", Annotations())
        sections.append(answer_section("Summary", run.summary, summary))
    return tuple(sections)
