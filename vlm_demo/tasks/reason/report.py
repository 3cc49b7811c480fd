"""A reasoning run as JSON and as a document."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlm_demo.history.record import Record, Section
from vlm_demo.tasks.reason.arithmetic import check_arithmetic
from vlm_demo.tasks.reason.run import ReasonRun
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
        "chains": [_chain_json(run, index) for index in range(len(run.drafts))],
        "summary": run.summary.text if run.summary else "",
        "answer": run.answer,
        "agree": run.agree,
        "tally": [{"answer": answer, "chains": count} for answer, count in run.votes],
        "unanswered": _unanswered(run),
        "notes": run.notes,
        "stages": {name: reply_json(reply) for name, reply in replies.items() if reply},
    }


def _chain_json(run: ReasonRun, index: int) -> dict[str, Any]:
    chain, reply = run.drafts[index].chain, run.drafts[index].reply
    steps = [
        {"title": step.title or f"Step {n + 1}", "content": step.content}
        | {"problems": list(run.problems(index, n))}
        for n, step in enumerate(chain.steps)
    ]
    answer = {"answer": chain.answer, "answer_problems": check_arithmetic(chain.answer)}
    return {"steps": steps} | answer | ({"stage": reply_json(reply)} if reply else {})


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


def flags(run: ReasonRun, chain: int, step: int | None = None) -> tuple[str, ...]:
    """The faults of a step, or else of the chain's answer."""
    if step is None:
        return tuple(f"Arithmetic: {s}" for s in check_arithmetic(run.drafts[chain].chain.answer))
    return tuple(f"{kind}: {text}" for text, kind in run.problems(chain, step).items())


def _sections(run: ReasonRun, shown: Mapping[str, Annotations]) -> tuple[Section, ...]:
    sections = [answer_section("Direct answer", run.direct, shown.get("direct", Annotations()))]
    for number, draft in enumerate(run.drafts, 1):
        steps = [
            Section(
                f"{n}. {step.title}" if step.title else f"Step {n}",
                step.content,
                flags(run, number - 1, n - 1),
            )
            for n, step in enumerate(draft.chain.steps, 1)
        ]
        if answer := draft.chain.answer:
            steps.append(Section("Its answer", answer, flags(run, number - 1)))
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
