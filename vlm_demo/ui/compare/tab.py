"""The Compare tab: its layout, and what each action does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import gradio as gr

from vlm_demo.runtime import Runtime
from vlm_demo.tasks.chat import Conversation
from vlm_demo.tasks.comparing.report import SIDE_NAMES
from vlm_demo.tasks.comparing.task import Comparison
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.streams import Cancellation
from vlm_demo.ui.answer_view import seen_html
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.compare.session import CompareSession, CompareTurn
from vlm_demo.ui.compare.view import comparison_html
from vlm_demo.ui.composer import Composer
from vlm_demo.ui.controls import QUIETLY, Action, board
from vlm_demo.ui.examples_view import welcome_html
from vlm_demo.ui.model_picker import ModelPicker
from vlm_demo.ui.saved.saving import Saving
from vlm_demo.ui.saved.work import Contestant
from vlm_demo.ui.settings_panel import SettingsPanel
from vlm_demo.ui.tab import Tab, Values, Work


class CompareTab(Tab[CompareSession]):
    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        super().__init__(page, runtime, saving, CompareSession)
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

    def draw(self, session: CompareSession) -> str:
        return (session.turns and comparison_html(session)) or self._welcome

    def own_controls(self, session: CompareSession) -> dict:
        return {self._text_layer: any(not used.pictures_only for _, used in session.last_used())}

    def _pair(self, values: Values) -> list[Contestant]:
        pictures_only = not values[self._text_layer]
        return [
            (values[picker.dropdown], replace(settings.read(values), pictures_only=pictures_only))
            for picker, settings in zip(self._pickers, self._settings, strict=True)
        ]

    def upcoming(self, session: CompareSession, values: Values) -> list[Upcoming]:
        coming = session.tray.waiting
        return [
            Upcoming(model, options, Conversation(session.history(index, coming)).messages())
            for index, (model, options) in enumerate(self._pair(values))
        ]

    def prepare(
        self, session: CompareSession, values: Values, question: str
    ) -> Callable[[list[FileCard]], Work]:
        pair = self._pair(values)
        for _, options in pair:
            self.runtime.chat.check(question, options)
        in_turn = not self.runtime.pool.fit_together(pair[0][0], pair[1][0])
        return lambda cards: partial(
            self._advance, session, session.add(question, cards, pair, in_turn)
        )

    def act(self, session: CompareSession, values: Values, action: Action) -> Work | None:
        if action.name != "retry" or not session.turns:
            return None
        record = self.prepare(session, values, session.turns[-1].question.text)
        return record(session.turns.pop().cards)

    def ask_again(self, session: CompareSession, values: Values, question: str) -> Work | None:
        if session.turns and session.turns[-1].question.text == question:
            return self.act(session, values, Action("retry", "", ""))
        return super().ask_again(session, values, question)

    def _advance(
        self, session: CompareSession, turn: CompareTurn, cancellation: Cancellation
    ) -> Iterator[None]:
        drawn: dict[int, object] = {}
        comparison = Comparison(self.runtime.chat, turn.sides, session.passwords, cancellation)
        for _ in comparison.advance(turn.in_turn):
            for index, side in enumerate(turn.sides):
                if side.plan and drawn.get(index) is not side.plan:
                    drawn[index], turn.seen[index] = (
                        side.plan,
                        seen_html(side.plan, session.previews),
                    )
            yield
        for side in turn.sides:
            side.plan = None  # it holds the decoded pictures
