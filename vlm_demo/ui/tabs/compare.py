"""The Compare tab: its layout, and what each action does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import gradio as gr

from vlm_demo.history.record import Record
from vlm_demo.prompt.planning import Plan
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.compare import (
    IN_TURN,
    Comparison,
    Contestant,
    Shade,
    Span,
    differing_words,
    shades,
)
from vlm_demo.tasks.conversation import Side, Turn
from vlm_demo.tasks.reply import Annotations, Reply
from vlm_demo.tasks.reports import SIDE_NAMES, compare_record, describe_options
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.assets import welcome_html
from vlm_demo.ui.evidence import findings
from vlm_demo.ui.export import export_buttons
from vlm_demo.ui.saved_work import SavedWork, Saving
from vlm_demo.ui.tab import Tab, Values
from vlm_demo.ui.widgets.answer_view import answer_html, question_html
from vlm_demo.ui.widgets.composer import Composer
from vlm_demo.ui.widgets.controls import QUIETLY, action_button, actions_html, board, notes_html
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.model_picker import ModelPicker
from vlm_demo.ui.widgets.settings_panel import SettingsPanel


class CompareTab(Tab):
    name = "compare"

    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        super().__init__(page, runtime, saving)
        self._welcome = welcome_html(
            "Two models, one question",
            "Both get the same pages. Choose two models, or one model with two settings.",
            self.examples,
        )
        self._pickers: list[ModelPicker] = []
        self._settings: list[SettingsPanel] = []
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=7, min_width=320, elem_classes="conversation"):
                self.composer = Composer("compare", self.sessions.get)
                with gr.Row(elem_classes="switches"):
                    words = gr.Checkbox(label="Mark the words that differ", container=False)
                    tokens = gr.Checkbox(label="Shade tokens by probability", container=False)
                    self._text_layer = gr.Checkbox(label="Send PDF text layers", container=False)
                self.log = board(self._welcome, "compare-log")
                clear = self.clear_button("comparison")
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                for side, model in zip(SIDE_NAMES, runtime.default_pair(), strict=True):
                    self._side_controls(side, model)
                self.composer.add_files_panel()
        controls = list(zip(self._pickers, self._settings, strict=True))
        self.listen({self._text_layer}, controls, clear)
        gr.on(
            [words.change, tokens.change],
            self._switch,
            [words, tokens, self.bookmark],
            self.log,
            trigger_mode="always_last",
            **QUIETLY,
        )

    def _side_controls(self, side: str, model: str) -> None:
        with gr.Column(elem_classes="panel-card"):
            elem_id = f"compare-model-{side.lower()}"
            self._pickers.append(ModelPicker(self.runtime, elem_id, f"Model {side}", model))
        with gr.Accordion(
            f"Settings {side}", open=False, elem_id=f"compare-settings-{side.lower()}"
        ):
            self._settings.append(SettingsPanel(self.runtime, offers_pictures_only=False))

    def _switch(self, request: gr.Request, words: bool, tokens: bool, bookmark: str) -> str:
        session = self._greet(request, bookmark)
        session.mark_words, session.shade_tokens = words, tokens
        return self.draw(session)

    def draw(self, session: SavedWork) -> str:
        return comparison_html(session) or self._welcome

    def record(self, session: SavedWork) -> Record:
        return compare_record(session.conversation, partial(annotations, session))

    def own_controls(self, session: SavedWork) -> dict:
        return {self._text_layer: not session.conversation.path[-1].sides[0].options.pictures_only}

    def sides(self, values: Values) -> tuple[Side, ...]:
        return tuple(
            Side(replace(options, pictures_only=not values[self._text_layer]), reply)
            for options, reply in super().sides(values)
        )

    def new_turn(self, session: SavedWork, values: Values, text: str) -> Turn:
        turn = super().new_turn(session, values, text)
        first, second = (reply.model for reply in turn.replies)
        return replace(turn, in_turn=not self.runtime.pool.fit_together(first, second))

    def answer(
        self, session: SavedWork, turn: Turn, values: Values, action: Action
    ) -> Iterator[list[Plan]]:
        pair = [Contestant(turn.messages(index), *side) for index, side in enumerate(turn.sides)]
        comparison = Comparison(self.runtime.chat, pair, session.passwords, action)
        return comparison.advance(turn.in_turn)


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
