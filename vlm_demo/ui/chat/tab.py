"""The Chat tab: its layout, and what each action does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import gradio as gr

from vlm_demo.core.options import ChatOptions
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.streams import Cancellation, merge
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.chat.session import ChatSession
from vlm_demo.ui.composer import Composer
from vlm_demo.ui.controls import Action
from vlm_demo.ui.examples_view import welcome_html
from vlm_demo.ui.formulas import LATEX_DELIMITERS
from vlm_demo.ui.model_picker import ModelPicker
from vlm_demo.ui.saved.saving import Saving
from vlm_demo.ui.settings_panel import SettingsPanel
from vlm_demo.ui.tab import Tab, Values, Work


class ChatTab(Tab[ChatSession]):
    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        super().__init__(page, runtime, saving, ChatSession)
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=5, min_width=320, elem_classes="conversation"):
                self.log = self._chatbot()
                self.composer = Composer("chat", self.sessions.get)
                clear = self.clear_button("conversation")
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                with gr.Column(elem_classes="panel-card"):
                    self._picker = ModelPicker(self.runtime, "chat-model")
                with gr.Accordion("Settings", open=False, elem_id="chat-settings"):
                    self._settings = SettingsPanel(runtime)
                self.composer.add_files_panel()
        self.listen(set(), [(self._picker, self._settings)], clear)

    def _chatbot(self) -> gr.Chatbot:
        # Messages arrive as HTML that we rendered and escaped, with their own buttons:
        # Gradio's would copy and edit that HTML, not the text.
        return gr.Chatbot(
            elem_id="chat-log",
            label="Conversation",
            show_label=False,
            height=None,
            autoscroll=False,  # Gradio's would not let go while text streams; page.js follows
            render_markdown=False,
            sanitize_html=False,  # it would strip the buttons' data attributes
            allow_tags=False,
            latex_delimiters=LATEX_DELIMITERS,
            buttons=[],
            feedback_options=None,
            placeholder=welcome_html(
                "Ask about your own files",
                "Drop in a chart, a photo, a PDF or a video"
                + (", or try an example." if self.examples else "."),
                self.examples,
            ),
        )

    def draw(self, session: ChatSession) -> list[dict[str, str]]:
        return session.log()

    def upcoming(self, session: ChatSession, values: Values) -> list[Upcoming]:
        model, options = values[self._picker.dropdown], self._settings.read(values)
        return [Upcoming(model, options, session.messages(session.tray.waiting))]

    def prepare(
        self, session: ChatSession, values: Values, question: str
    ) -> Callable[[list[FileCard]], Work]:
        options = self._settings.read(values)
        self.runtime.chat.check(question, options)

        def record(cards: list[FileCard]) -> Work:
            session.add(question, cards, values[self._picker.dropdown], options)
            return partial(self._answer, session, options)

        return record

    def act(self, session: ChatSession, values: Values, action: Action) -> Work | None:
        exchange = action.among(session.exchanges)
        if exchange is None:
            return None
        question = action.value.strip() if action.name == "edit" else exchange.question.text
        options = self._settings.read(values)
        if action.name == "detail":
            options = replace(options, detail=exchange.higher_detail or options.detail)
        self.runtime.chat.check(question, options)
        session.rewind(int(action.id), question, values[self._picker.dropdown], options)
        return partial(self._answer, session, options)

    def ask_again(self, session: ChatSession, values: Values, question: str) -> Work | None:
        """The newest answer is replaced, or the model would only repeat it."""
        if session.exchanges and session.exchanges[-1].question.text == question:
            return self.act(session, values, Action("retry", str(len(session.exchanges) - 1), ""))
        return super().ask_again(session, values, question)

    def _answer(
        self, session: ChatSession, options: ChatOptions, cancellation: Cancellation
    ) -> Iterator[None]:
        exchange = session.exchanges[-1]
        events = self.runtime.chat.answer(
            exchange.reply.model, session.messages(), options, session.passwords, cancellation
        )

        def follow() -> Iterator[None]:
            for arrivals in merge({"answer": events}, cancellation):
                for _, event in arrivals:
                    exchange.apply(event, session.previews)
                yield
            exchange.reply.stop()

        return follow()
