"""A comparison as HTML, the newest question first so that it sits under the message box."""

from vlm_demo.tasks.comparing.task import IN_TURN
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.reply import Annotations
from vlm_demo.tasks.reports import SIDE_NAMES, describe_options
from vlm_demo.ui.answer_view import actions_html, answer_html, notes_html, question_html
from vlm_demo.ui.compare.marking import markings
from vlm_demo.ui.controls import action_button
from vlm_demo.ui.evidence.view import findings
from vlm_demo.ui.markdown import plain
from vlm_demo.ui.saved.export import export_buttons
from vlm_demo.ui.saved.work import SavedWork

_LEGEND = "A deeper shade is a less likely token. Point at one or tap it for the top five."


def comparison_html(session: SavedWork) -> str:
    blocks: list[str] = []
    for turn in reversed(session.conversation.path):
        newest, actions = not blocks, []
        if newest and not session.busy:
            hint = "With the current models and settings"
            actions = [action_button("retry", turn.depth, "Retry", hint=hint)]
            actions += export_buttons(session.kind)
        notes = [IN_TURN] * turn.in_turn + [_LEGEND] * (newest and session.shade_tokens)
        blocks += [
            f'<div class="asked">{question_html(session, turn)}</div>',
            f'<div class="outcome">{actions_html(actions)}{notes_html(notes)}</div>',
            *_panes(session, turn),
        ]
    return "\n\n".join(blocks)


def _panes(session: SavedWork, turn: Turn) -> list[str]:
    marks = markings(turn.replies, session.mark_words, session.shade_tokens)
    return [
        f'<section class="pane half"><h3>{name} · {plain(reply.model)}</h3>'
        f'<p class="hint setup">{describe_options(options)}</p>'
        f"{answer_html(session, turn, reply, body=marking.html() if marking else None)}</section>"
        for name, (options, reply), marking in zip(SIDE_NAMES, turn.sides, marks, strict=True)
    ]


def annotations(session: SavedWork, turn: Turn) -> list[Annotations]:
    """What `_panes` shows with each answer, for a download."""
    marks = markings(turn.replies, session.mark_words, session.shade_tokens)
    return [
        findings(session.evidence.of(turn, reply))
        + (marking.annotations() if marking else Annotations())
        for reply, marking in zip(turn.replies, marks, strict=True)
    ]
