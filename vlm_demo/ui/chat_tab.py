"""The Chat tab: its layout, and what each action does."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.core.options import ChatOptions
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Cancellation, merge
from vlm_demo.ui.assets import load_examples
from vlm_demo.ui.chat_session import ChatSession
from vlm_demo.ui.composer import Composer, question_in, uploads
from vlm_demo.ui.controls import QUIETLY, action_relay, notice_html, read_action
from vlm_demo.ui.files_view import files_html
from vlm_demo.ui.markdown import LATEX_DELIMITERS
from vlm_demo.ui.model_picker import ModelPicker
from vlm_demo.ui.settings_panel import SettingsPanel
from vlm_demo.ui.visitor import Sessions

Values = dict[Any, Any]
_WELCOME = (
    '<div class="welcome"><h2>Ask about your own files</h2>'
    "<p>Drop in a chart, a photo, a PDF or a video, or try an example.</p></div>"
)


class ChatTab:
    def __init__(self, page: gr.Blocks, runtime: Runtime) -> None:
        self._runtime = runtime
        self._examples = load_examples("chat")
        self._sessions = Sessions(page, lambda: ChatSession(runtime))
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=5, min_width=320, elem_classes="conversation"):
                self._log = self._chatbot()
                self._composer = Composer("chat", self._sessions.get)
                self._clear = gr.Button("Clear conversation", size="sm", elem_classes="quiet")
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                with gr.Column(elem_classes="panel-card"):
                    self._picker = ModelPicker(runtime, "chat-model")
                with gr.Accordion("Settings", open=False, elem_id="chat-settings"):
                    self._settings = SettingsPanel(runtime)
                self._composer.add_files_panel()
        self._listen(page)

    def _chatbot(self) -> gr.Chatbot:
        # Messages arrive as HTML that we rendered and escaped, with their own buttons:
        # Gradio's would copy and edit that HTML, not the text.
        return gr.Chatbot(
            elem_id="chat-log",
            label="Conversation",
            show_label=False,
            height=None,
            render_markdown=False,
            sanitize_html=False,  # it would strip the buttons' data attributes
            allow_tags=False,
            latex_delimiters=LATEX_DELIMITERS,
            buttons=[],
            feedback_options=None,
            placeholder=_WELCOME,
            examples=[
                {"text": example.question, "files": [str(example.thumbnail)]}
                for example in self._examples
            ],
        )

    def _listen(self, page: gr.Blocks) -> None:
        composer = self._composer
        options = {self._picker.dropdown, *self._settings.components}
        outputs = [self._log, composer.box, composer.notice, composer.files]
        every_time = {"trigger_mode": "multiple", **QUIETLY}
        for event in (
            composer.box.submit(self._send, {composer.box, *options}, outputs, **every_time),
            self._log.example_select(self._try_example, options, outputs, **QUIETLY),
            action_relay("chat-log").click(self._ask_again, options, outputs, **every_time),
            page.load(lambda: None, **QUIETLY),
        ):
            self._picker.refresh_after(event)
        composer.box.stop(self._stop, queue=False, **every_time)
        gr.on([self._clear.click, self._log.clear], self._start_over, None, outputs, **QUIETLY)

    def _send(self, values: Values, request: gr.Request) -> Iterator[dict]:
        box = values[self._composer.box]
        if question_in(box):
            yield from self._ask(self._sessions.get(request), values, box, from_box=True)
        else:
            yield {self._composer.notice: ""}

    def _try_example(
        self, values: Values, request: gr.Request, event: gr.SelectData
    ) -> Iterator[dict]:
        example = self._examples[event.index]
        box = {"text": example.question, "files": [str(example.file)]}
        yield from self._ask(self._sessions.get(request), values, box, from_box=False)

    def _ask(
        self, session: ChatSession, values: Values, box: dict[str, Any], from_box: bool
    ) -> Iterator[dict]:
        yield self._composer.opening(box)
        try:
            options = self._settings.read(values)
            self._runtime.chat.check(question_in(box), options)
            with session.run() as cancellation:
                take = session.tray.take if from_box else session.tray.take_example
                session.add(question_in(box), take(uploads(box)), values[self._picker.dropdown])
                yield from self._answer(session, options, cancellation, clear_box=from_box)
        except InputError as error:
            yield self._composer.refused(session, box, error)
        else:
            yield self._redraw(session)

    def _ask_again(
        self, values: Values, request: gr.Request, event: gr.EventData
    ) -> Iterator[dict]:
        session, action = self._sessions.get(request), read_action(event)
        yield {self._composer.notice: ""}
        index = next((i for i in range(len(session.exchanges)) if str(i) == action["id"]), None)
        if index is None:
            yield self._redraw(session)
            return
        exchange = session.exchanges[index]
        question = action["value"].strip() if action["action"] == "edit" else exchange.question.text
        try:
            options = self._settings.read(values)
            if action["action"] == "detail":
                options = replace(options, detail=exchange.higher_detail or options.detail)
            self._runtime.chat.check(question, options)
            with session.run() as cancellation:
                session.rewind(index, question, values[self._picker.dropdown])
                yield from self._answer(session, options, cancellation, clear_box=False)
        except InputError as error:
            yield {self._composer.notice: notice_html(str(error))}
        else:
            yield self._redraw(session)

    def _answer(
        self,
        session: ChatSession,
        options: ChatOptions,
        cancellation: Cancellation,
        clear_box: bool,
    ) -> Iterator[dict]:
        composer, exchange = self._composer, session.exchanges[-1]
        events = self._runtime.chat.answer(
            exchange.reply.model, session.messages(), options, session.passwords, cancellation
        )
        try:
            buttons = composer.buttons(busy=True, clear=clear_box)
            yield {self._log: session.log(), composer.notice: "", **buttons}
            yield {composer.files: files_html(session.tray)}
            for arrivals in merge({"answer": events}, cancellation):
                for _, event in arrivals:
                    exchange.apply(event, session.previews)
                yield {self._log: session.log()}
        finally:
            exchange.reply.stop()

    def _redraw(self, session: ChatSession) -> dict:
        return {self._log: session.log(), **self._composer.buttons(session.busy)}

    def _stop(self, request: gr.Request) -> None:
        self._sessions.get(request).stop()

    def _start_over(self, request: gr.Request) -> dict:
        session = self._sessions.get(request)
        session.clear()
        composer = self._composer
        return {
            **self._redraw(session),
            composer.notice: "",
            composer.files: files_html(session.tray),
        }
