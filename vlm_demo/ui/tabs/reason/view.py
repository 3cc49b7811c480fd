"""A reasoning run as HTML: three columns, and the earlier results below them."""

from vlm_demo.tasks.conversation import Conversation, Turn
from vlm_demo.tasks.reason.arithmetic import check_arithmetic
from vlm_demo.tasks.reason.chain import Step
from vlm_demo.tasks.reason.report import AGREEMENT, tally_lines
from vlm_demo.tasks.reason.run import Draft, ReasonRun
from vlm_demo.tasks.reason.summariser import problems_in
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.saved.export import export_buttons
from vlm_demo.ui.saved.work import SavedWork
from vlm_demo.ui.widgets.answer_view import (
    actions_html,
    answer_html,
    notes_html,
    question_html,
    reply_html,
    text_html,
)
from vlm_demo.ui.widgets.controls import action_button
from vlm_demo.ui.widgets.markdown import plain

_EDITOR_BUTTONS = "edit=Save and summarise,edit-continue=Save and continue"


def earlier_runs(conversation: Conversation, turn: Turn) -> list[ReasonRun]:
    """Those shown below a version. One with no summary was only a step on the way to the next."""
    runs = [each.run for each in conversation.turns[: conversation.turns.index(turn)] if each.run]
    return [run for run in runs if run is runs[0] or run.summary]


def run_html(session: SavedWork, turn: Turn, run: ReasonRun) -> str:
    idle = not session.busy
    downloads = export_buttons(session.kind) if idle else []
    direct = answer_html(session, turn, run.direct, notes=())
    chains = "".join(_draft(run, index, session.previews, idle) for index in range(len(run.drafts)))
    several = len(run.drafts) > 1
    blocks = [
        f'<div class="asked">{question_html(session, turn, editable=False)}</div>',
        f'<div class="outcome">{_mark(run)}{actions_html(downloads)}{notes_html(run.notes)}</div>',
        _column("direct", "Direct answer", direct),
        _column(
            "chain several" if several else "chain",
            f"{len(run.drafts)} reasoning chains" if several else "Reasoning chain",
            f'{_tally(run) if several else ""}<div class="drafts">{chains}</div>',
        ),
        _column("summary", "Summary", _summary(session, turn, run, idle)),
        *(_earlier(old) for old in reversed(earlier_runs(session.conversation, turn))),
    ]
    return "\n\n".join(blocks)


def _column(kind: str, heading: str, content: str) -> str:
    return f'<section class="pane {kind}"><h3>{heading}</h3>{content}</section>'


def _mark(run: ReasonRun) -> str:
    if run.agree is None:
        return ""
    sign, kind = ("=", "agree") if run.agree else ("≠", "differ")
    return f'<p class="mark {kind}" role="status"><b>{sign}</b> {AGREEMENT[run.agree]}</p>'


def _tally(run: ReasonRun) -> str:
    votes = "".join(f"<li>{plain(text)} <b>{share}</b></li>" for text, share in tally_lines(run))
    return f'<ul class="tally" aria-label="Answers of the chains">{votes}</ul>' if votes else ""


def _draft(run: ReasonRun, index: int, previews: Previews, idle: bool) -> str:
    draft = run.drafts[index]
    heading = f"<h4>Chain {index + 1}</h4>" if len(run.drafts) > 1 else ""
    body = _chain(draft, index if idle else None)
    if draft.reply:
        body = reply_html(draft.reply, body, previews, notes=())
    else:
        body += '<p class="facts">Supplied or edited by you</p>'
    return f'<div class="draft">{heading}{body}</div>'


def _chain(draft: Draft, index: int | None) -> str:
    """With an index, each step gets its buttons."""
    steps = "".join(
        _step(step, number, None if index is None else f"{index}.{number - 1}")
        for number, step in enumerate(draft.chain.steps, 1)
    )
    answer = draft.chain.answer
    ending = (
        f'<div class="chain-answer"><b>Its answer</b>{text_html(answer)}</div>' if answer else ""
    )
    return f'<div class="steps" role="list">{steps}</div>{ending}{_flags(check_arithmetic(answer))}'


def _flags(problems: list[str]) -> str:
    return "".join(f'<p class="problem">Arithmetic: {plain(problem)}</p>' for problem in problems)


def _step(step: Step, number: int, target: str | None) -> str:
    flags = _flags(problems_in(step))
    buttons = target and [
        action_button("edit", target, "Edit", step.content),
        action_button("delete", target, "Delete"),
        action_button("continue", target, "Continue", hint="Write the chain again after this step"),
    ]
    return (
        f'<div class="step" role="listitem" data-editable="{_EDITOR_BUTTONS}">'
        f'<p class="step-title"><span>{number}</span>{plain(step.title or f"Step {number}")}</p>'
        f"{text_html(step.content)}{flags}{actions_html(buttons or [])}</div>"
    )


def _summary(session: SavedWork, turn: Turn, run: ReasonRun, idle: bool) -> str:
    again = [action_button("summarise", "", "Summarise again")] if idle else []
    if run.summary is None:
        return f'<p class="hint">The chain has changed.</p>{actions_html(again)}'
    return answer_html(session, turn, run.summary, again, notes=())


def _earlier(run: ReasonRun) -> str:
    chains = "".join(f'<div class="draft">{_chain(draft, None)}</div>' for draft in run.drafts)
    summary = text_html(run.summary.text) if run.summary else ""
    return (
        f'<section class="pane earlier"><h3>Earlier result: {plain(run.origin.lower())}</h3>'
        f'<div class="drafts">{chains}<div class="draft"><h4>Summary</h4>'
        f"{summary or '<p class=hint>None was written.</p>'}{_mark(run)}</div></div></section>"
    )
