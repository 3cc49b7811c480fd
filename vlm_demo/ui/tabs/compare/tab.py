"""The Compare tab: its layout, and what each action does."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import gradio as gr

from vlm_demo.history.record import Record
from vlm_demo.prompt.planning import Plan
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.compare.task import Comparison, Contestant
from vlm_demo.tasks.conversation import Side, Turn
from vlm_demo.tasks.reports import SIDE_NAMES, compare_record
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.saved.work import SavedWork, Saving
from vlm_demo.ui.tab import Tab, Values
from vlm_demo.ui.tabs.compare.view import annotations, comparison_html
from vlm_demo.ui.widgets.composer import Composer
from vlm_demo.ui.widgets.controls import QUIETLY, board
from vlm_demo.ui.widgets.examples_view import welcome_html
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
