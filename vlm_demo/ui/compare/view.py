"""A comparison as HTML, the newest question first so that it sits under the message box."""

from collections.abc import Sequence
from itertools import groupby

from vlm_demo.tasks.comparing.marks import Shade, Span, differing_words, shades
from vlm_demo.tasks.comparing.report import SIDE_NAMES, describe_options
from vlm_demo.tasks.comparing.task import IN_TURN
from vlm_demo.tasks.reply import Reply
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
    mark_words, shade_tokens = session.mark_words, session.shade_tokens
    replies = [side.reply for side in turn.sides]
    comparable = mark_words and all(reply.finished and reply.text for reply in replies)
    changed = differing_words(*(r.streamed for r in replies)) if comparable else ([], [])
    panes = []
    for index, (side, reply) in enumerate(zip(turn.sides, replies, strict=True)):
        body = None
        if reply.text and (mark_words or shade_tokens):
            body = marked_html(reply, changed[index], shades(reply) if shade_tokens else [])
        seen = turn.seen.get(index, "")
        evidence = session.evidence.of(reply, seen, turn.question.text)
        answer = reply_html(reply, seen, copy_button(reply.text), body, evidence=evidence)
        panes.append(
            f'<section class="pane half"><h3>{SIDE_NAMES[index]} · {plain(reply.model)}</h3>'
            f'<p class="hint setup">{describe_options(side.options)}</p>'
            f"{answer}</section>"
        )
    return panes


def marked_html(reply: Reply, changed: Sequence[Span], shaded: Sequence[Shade]) -> str:
    """The text as it was written, since marks and Markdown could not both hold."""
    text = reply.streamed
    differs = {at for start, end in changed for at in range(start, end)}
    first = len(text) - len(text.lstrip())

    def piece(start: int, end: int) -> str:
        html = ""
        for marked, places in groupby(range(max(start, first), end), differs.__contains__):
            run = plain("".join(text[at] for at in places))
            html += f"<mark>{run}</mark>" if marked else run
        return html

    tokens = "".join(_token(shade, piece(*shade.span)) for shade in shaded)
    return f'<div class="answer-text marked">{tokens or piece(0, len(text))}</div>'


def _token(shade: Shade, html: str) -> str:
    lines = [f"{chance:6.1%}  {text!r}" for text, chance in shade.alternatives]
    tip = plain("\n".join([f"Chosen at {shade.probability:.1%}", *lines]))
    doubt = f"--doubt:{1 - shade.probability:.2f}"
    return f'<span class="token-shade" tabindex="0" style="{doubt}" data-tip="{tip}">{html}</span>'
