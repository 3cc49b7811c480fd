"""A comparison as HTML, the newest question first so that it sits under the message box."""

from vlm_demo.tasks.comparing.report import SIDE_NAMES, describe_options
from vlm_demo.tasks.comparing.task import IN_TURN
from vlm_demo.ui.answer_view import (
    actions_html,
    copy_button,
    notes_html,
    question_html,
    reply_html,
)
from vlm_demo.ui.compare.session import CompareSession, CompareTurn
from vlm_demo.ui.controls import action_button
from vlm_demo.ui.markdown import plain
from vlm_demo.ui.saved.export import export_buttons

_LEGEND = "A deeper shade is a less likely token. Point at one or tap it for the top five."


def comparison_html(session: CompareSession) -> str:
    turns = list(session.turns)
    actions = []
    if not session.busy:
        actions = [action_button("retry", "", "Retry", hint="With the current models and settings")]
        actions += export_buttons(session.kind)
    blocks = []
    for turn in reversed(turns):
        newest = turn is turns[-1]
        notes = [IN_TURN] * turn.in_turn + [_LEGEND] * (newest and session.shade_tokens)
        buttons = actions_html(actions if newest else [])
        blocks += [
            f'<div class="asked">{question_html(turn.question, session.tray)}</div>',
            f'<div class="outcome">{buttons}{notes_html(notes)}</div>',
            *_panes(session, turn),
        ]
    return "\n\n".join(blocks)


def _panes(session: CompareSession, turn: CompareTurn) -> list[str]:
    panes = []
    for index, (side, marking) in enumerate(zip(turn.sides, session.markings(turn), strict=True)):
        reply, body = side.reply, marking.html() if marking else None
        seen = turn.seen.get(index, "")
        evidence = session.evidence.of(reply, seen, turn.question.text)
        answer = reply_html(reply, seen, copy_button(reply.text), body, evidence=evidence)
        panes.append(
            f'<section class="pane half"><h3>{SIDE_NAMES[index]} · {plain(reply.model)}</h3>'
            f'<p class="hint setup">{describe_options(side.options)}</p>'
            f"{answer}</section>"
        )
    return panes
