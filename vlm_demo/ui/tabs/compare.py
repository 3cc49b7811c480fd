"""The Compare tab. Its newest question comes first, so that it sits under the message box."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import gradio as gr

from vlm_demo.history.record import Record
from vlm_demo.prompt.planning import Plan
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.compare import (
    IN_TURN,
    SIDE_NAMES,
    Comparison,
    Shade,
    Span,
    differing_words,
    shades,
)
from vlm_demo.tasks.conversation import Side, Turn
from vlm_demo.tasks.reports import Annotations, conversation_record, describe_options
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.assets import welcome_html
from vlm_demo.ui.marks import labels_of, mark_annotations, mark_html
from vlm_demo.ui.saved_tab import SavedTab
from vlm_demo.ui.saved_work import SavedWork, Saving
from vlm_demo.ui.widgets.answer_view import answer_html, download_buttons, question_html
from vlm_demo.ui.widgets.composer import Composer
from vlm_demo.ui.widgets.controls import (
    QUIETLY,
    Values,
    action_button,
    actions_html,
    board,
    notes_html,
)
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.model_picker import ModelPicker
from vlm_demo.ui.widgets.settings_panel import SettingsPanel

_LEGEND = "A deeper shade is a less likely token. Point at one or tap it for the top five."


class CompareTab(SavedTab):
    name, noun = "compare", "comparison"

    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        super().__init__(page, runtime, saving)
        switched = [self._words.change, self._tokens.change]
        inputs = [self._words, self._tokens, self.bookmark]
        gr.on(switched, self._switch, inputs, self.log, trigger_mode="always_last", **QUIETLY)

    def main_column(self) -> None:
        self.composer = Composer("compare", self.sessions.get)
        with gr.Row(elem_classes="switches"):
            self._words = gr.Checkbox(label="Mark the words that differ", container=False)
            self._tokens = gr.Checkbox(label="Shade tokens by probability", container=False)
            self._text_layer = gr.Checkbox(label="Send PDF text layers", container=False)
        invitation = "Both get the same pages. Choose two models, or one model with two settings."
        self._welcome = welcome_html("Two models, one question", invitation, self.examples)
        self.log = board(self._welcome, "compare-log")

    def side_column(self) -> set:
        runtime, self.sides = self.runtime, []
        for name, model in zip(SIDE_NAMES, runtime.default_pair(), strict=True):
            side = name.lower()
            with gr.Column(elem_classes="panel-card"):
                picker = ModelPicker(runtime, f"compare-model-{side}", f"Model {name}", model)
            with gr.Accordion(f"Settings {name}", open=False, elem_id=f"compare-settings-{side}"):
                self.sides.append((picker, SettingsPanel(runtime, offers_pictures_only=False)))
        return {self._text_layer}

    def _switch(self, request: gr.Request, words: bool, tokens: bool, bookmark: str) -> str:
        session = self.session(request, bookmark)
        session.mark_words, session.shade_tokens = words, tokens
        return self.draw(session)

    def own_controls(self, session: SavedWork) -> dict:
        return {self._text_layer: not session.conversation.path[-1].sides[0].options.pictures_only}

    def chosen(self, values: Values) -> tuple[Side, ...]:
        return tuple(
            Side(replace(options, pictures_only=not values[self._text_layer]), reply)
            for options, reply in super().chosen(values)
        )

    def new_turn(self, session: SavedWork, values: Values, text: str) -> Turn:
        turn = super().new_turn(session, values, text)
        first, second = (reply.model for reply in turn.replies)
        return replace(turn, in_turn=not self.runtime.pool.fit_together(first, second))

    def answer(
        self, session: SavedWork, turn: Turn, values: Values, action: Action
    ) -> Iterator[list[Plan]]:
        return Comparison(self.runtime.chat, turn, session.passwords, action).advance()

    def draw(self, session: SavedWork) -> str:
        blocks: list[str] = []
        labels = labels_of(session)
        for turn in reversed(session.conversation.path):
            newest, actions = not blocks, []
            if newest and not session.busy:
                hint = "With the current models and settings"
                retry = action_button("retry", turn.depth, "Retry", hint=hint)
                actions = [retry, download_buttons(self.name)]
            notes = [IN_TURN] * turn.in_turn + [_LEGEND] * (newest and session.shade_tokens)
            blocks.append(f'<div class="asked">{question_html(session, turn)}</div>')
            blocks.append(f'<div class="outcome">{actions_html(actions)}{notes_html(notes)}</div>')
            blocks += [
                f'<section class="pane half"><h3>{SIDE_NAMES[side]} · {plain(reply.model)}</h3>'
                f'<p class="hint setup">{describe_options(options)}</p>'
                f"{answer_html(session, turn, reply, body=marks.html)}"
                f"{mark_html(labels, turn, side)}</section>"
                for side, ((options, reply), marks) in enumerate(
                    zip(turn.sides, _marks(session, turn), strict=True)
                )
            ]
        return "\n\n".join(blocks) or self._welcome

    def record(self, session: SavedWork) -> Record:
        return conversation_record(session.conversation, partial(_annotations, session))


def _annotations(session: SavedWork, turn: Turn) -> list[Annotations]:
    labels, marks = labels_of(session), _marks(session, turn)
    return [
        session.evidence.annotations(turn, reply) + marks[n] + mark_annotations(labels, turn, n)
        for n, reply in enumerate(turn.replies)
    ]


def _marks(session: SavedWork, turn: Turn) -> list[Annotations]:
    """What the two switches add to each side's answer, on the page and in a download."""
    words, tokens, replies = session.mark_words, session.shade_tokens, turn.replies
    comparable = words and all(reply.finished and reply.text for reply in replies)
    changed = differing_words(*(reply.streamed for reply in replies)) if comparable else ([], [])
    return [
        _marked(reply.streamed, spans, shades(reply) if tokens else [])
        if reply.text and (words or tokens)
        else Annotations()
        for reply, spans in zip(replies, changed, strict=True)
    ]


def _marked(text: str, changed: Sequence[Span], shaded: Sequence[Shade]) -> Annotations:
    """The text stays as it was written, since marks and Markdown could not both hold."""
    differs = {at for start, end in changed for at in range(start, end)}
    first = len(text) - len(text.lstrip())

    def piece(start: int, end: int) -> str:
        html = ""
        for marked, places in groupby(range(max(start, first), end), differs.__contains__):
            run = plain("".join(text[at] for at in places))
            html += f"<mark>{run}</mark>" if marked else run
        return html

    html = "".join(_token(shade, piece(*shade.span)) for shade in shaded) or piece(0, len(text))
    marks = Annotations(html=f'<div class="answer-text marked">{html}</div>')
    if words := [text[start:end] for start, end in changed]:
        remark = f"Words that differ: {' · '.join(words)}"
        marks += Annotations((remark,), {"differing_words": words})
    if tokens := [(text[slice(*shade.span)], shade) for shade in shaded]:
        chances = " · ".join(f"{token.strip()} {s.probability:.1%}" for token, s in tokens)
        data = [
            {"text": token, "probability": s.probability, "alternatives": s.alternatives}
            for token, s in tokens
        ]
        marks += Annotations((f"Token probabilities: {chances}",), {"tokens": data})
    return marks


def _token(shade: Shade, html: str) -> str:
    lines = [f"{chance:6.1%}  {text!r}" for text, chance in shade.alternatives]
    tip = plain("\n".join([f"Chosen at {shade.probability:.1%}", *lines]))
    doubt = f"--doubt:{1 - shade.probability:.2f}"
    return f'<span class="token-shade" tabindex="0" style="{doubt}" data-tip="{tip}">{html}</span>'
