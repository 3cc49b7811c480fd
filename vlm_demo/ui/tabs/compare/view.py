"""A comparison as HTML, the newest question first so that it sits under the message box."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from vlm_demo.tasks.compare.marks import Shade, Span, differing_words, shades
from vlm_demo.tasks.compare.task import IN_TURN
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.reply import Annotations, Reply
from vlm_demo.tasks.reports import SIDE_NAMES, describe_options
from vlm_demo.ui.evidence.view import findings
from vlm_demo.ui.saved.export import export_buttons
from vlm_demo.ui.saved.work import SavedWork
from vlm_demo.ui.widgets.answer_view import actions_html, answer_html, notes_html, question_html
from vlm_demo.ui.widgets.controls import action_button
from vlm_demo.ui.widgets.markdown import plain

_LEGEND = "A deeper shade is a less likely token. Point at one or tap it for the top five."


@dataclass(frozen=True)
class Marking:
    text: str
    changed: Sequence[Span]
    shaded: Sequence[Shade]

    def html(self) -> str:
        """The text as it was written, since marks and Markdown could not both hold."""
        text = self.text
        differs = {at for start, end in self.changed for at in range(start, end)}
        first = len(text) - len(text.lstrip())

        def piece(start: int, end: int) -> str:
            html = ""
            for marked, places in groupby(range(max(start, first), end), differs.__contains__):
                run = plain("".join(text[at] for at in places))
                html += f"<mark>{run}</mark>" if marked else run
            return html

        tokens = "".join(_token(shade, piece(*shade.span)) for shade in self.shaded)
        return f'<div class="answer-text marked">{tokens or piece(0, len(text))}</div>'

    def annotations(self) -> Annotations:
        remarks: list[str] = []
        data: dict[str, object] = {}
        if words := [self.text[start:end] for start, end in self.changed]:
            remarks.append(f"Words that differ: {' · '.join(words)}")
            data["differing_words"] = words
        if tokens := [(self.text[slice(*shade.span)], shade) for shade in self.shaded]:
            chances = " · ".join(f"{text.strip()} {s.probability:.1%}" for text, s in tokens)
            remarks.append(f"Token probabilities: {chances}")
            data["tokens"] = [
                {"text": text, "probability": s.probability, "alternatives": s.alternatives}
                for text, s in tokens
            ]
        return Annotations(tuple(remarks), data, self.html())


def markings(replies: Sequence[Reply], words: bool, tokens: bool) -> list[Marking | None]:
    """One for each of a turn's two replies, or None where it is shown as usual."""
    comparable = words and all(reply.finished and reply.text for reply in replies)
    changed = differing_words(*(r.streamed for r in replies)) if comparable else ([], [])
    return [
        Marking(reply.streamed, spans, shades(reply) if tokens else [])
        if reply.text and (words or tokens)
        else None
        for reply, spans in zip(replies, changed, strict=True)
    ]


def _token(shade: Shade, html: str) -> str:
    lines = [f"{chance:6.1%}  {text!r}" for text, chance in shade.alternatives]
    tip = plain("\n".join([f"Chosen at {shade.probability:.1%}", *lines]))
    doubt = f"--doubt:{1 - shade.probability:.2f}"
    return f'<span class="token-shade" tabindex="0" style="{doubt}" data-tip="{tip}">{html}</span>'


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
