"""The Transcribe tab: its layout, and what each action does."""

from collections.abc import Callable, Iterator
from functools import partial

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Cancellation, merge
from vlm_demo.tasks.transcribing.result import MethodChoice, TranscribeOptions
from vlm_demo.ui.assets import load_examples
from vlm_demo.ui.controls import (
    QUIETLY,
    action_relay,
    board,
    html_area,
    notice_html,
    read_action,
)
from vlm_demo.ui.examples_view import welcome_html
from vlm_demo.ui.files_view import files_html
from vlm_demo.ui.markdown import plain
from vlm_demo.ui.model_picker import ModelPicker
from vlm_demo.ui.transcribe.session import TranscribeSession
from vlm_demo.ui.transcribe.view import pages_html, progress_html
from vlm_demo.ui.visitor import Sessions

_EVERY_TIME = {"trigger_mode": "multiple", **QUIETLY}
_NO_FILES = (
    '<h2>Files</h2><p class="hint">Add PDFs or pictures. A document\'s pages appear here for you'
    " to pick.</p>"
)


class TranscribeTab:
    def __init__(self, page: gr.Blocks, runtime: Runtime) -> None:
        self.runtime = runtime
        self.sessions = Sessions(page, lambda: TranscribeSession(runtime))
        self.examples = load_examples("transcribe", runtime.settings.examples)
        self._welcome = welcome_html(
            "Turn pages into Markdown",
            "Reports, scans and photos of pages, with their tables. Add a file, or try this one.",
            self.examples,
        )
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=7, min_width=320, elem_classes="conversation"):
                self._main_column()
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                self._side_column()
        self._listen(page)

    def _main_column(self) -> None:
        self._notice = html_area(elem_id="transcribe-notice", elem_classes="notice")
        # As a "composer" it takes drops and pastes from page.js, and its stand-ins for big files.
        with gr.Row(elem_id="transcribe-input", elem_classes=["composer", "dropzone"]):
            self._upload = gr.UploadButton(
                "Choose, drop or paste PDFs and pictures",
                file_count="multiple",
                elem_classes="pick-files",
            )
            self._resume = gr.Button("Continue", variant="primary", visible=False)
            self._start = gr.Button("Transcribe", variant="primary")
            self._stop = gr.Button("Stop", variant="stop", visible=False)
        self._progress = html_area(elem_id="transcribe-progress")
        self._log = board(self._welcome, "transcribe-log")
        self._clear = gr.Button("Clear", size="sm", elem_classes="quiet")

    def _side_column(self) -> None:
        with gr.Column(elem_classes="panel-card"):
            self._method = gr.Radio(
                ["auto", "model", "layout"],
                value="auto",
                label="Method",
                elem_id="transcribe-method",
            )
            advice = self._advice("auto", self.runtime.pool.default_model())
            self._method_card = html_area(advice, elem_id="transcribe-advice")
        with gr.Column(elem_classes="panel-card"):
            self._picker = ModelPicker(self.runtime, "transcribe-model")
        self._files = html_area(_NO_FILES, elem_id="transcribe-files", elem_classes="files-panel")

    def _listen(self, page: gr.Blocks) -> None:
        choices = [self._method, self._picker.dropdown]
        buttons = [self._resume, self._start, self._stop]
        everything = [self._log, self._progress, self._notice, self._files, *buttons]
        runs = [
            self._start.click(self._begin, choices, everything, **_EVERY_TIME),
            self._resume.click(self._continue, choices, everything, **_EVERY_TIME),
            action_relay("transcribe-log").click(self._click, choices, everything, **_EVERY_TIME),
        ]
        for event in runs:
            self._picker.refresh_after(event)
        self._stop.click(self._halt, queue=False, **_EVERY_TIME)
        self._upload.upload(self._add, self._upload, everything, **_EVERY_TIME)
        action_relay("transcribe-files").click(self._pick, None, everything, **_EVERY_TIME)
        self._clear.click(self._forget, None, everything, **QUIETLY)
        secret = gr.Textbox(visible=False)
        page.load(self._reload, secret, everything, js="() => vlmDemo.secret()", **QUIETLY)
        changes = [choice.change for choice in choices]
        gr.on(changes, self._advice, choices, self._method_card, **_EVERY_TIME)

    def _advice(self, method: MethodChoice, model: str) -> str:
        _, why = self.runtime.transcriber.method_for(method, model)
        return f'<p class="hint">{plain(why)}</p>'

    def _options(self, method: MethodChoice, model: str) -> TranscribeOptions:
        return TranscribeOptions(method, model, self.runtime.settings.chat_options)

    def _draw(self, session: TranscribeSession) -> dict:
        pages = pages_html(session) or ("" if session.busy else self._welcome)
        return {self._log: pages, self._progress: progress_html(session)}

    def _controls(self, session: TranscribeSession) -> dict:
        transcripts, busy = session.transcripts(), session.busy
        begun = any(each.pages for each in transcripts)
        unfinished = begun and any(each.remaining for each in transcripts)
        label, variant = ("Start again", "secondary") if begun else ("Transcribe", "primary")
        return {
            self._start: gr.update(value=label, variant=variant, visible=not busy),
            self._resume: gr.update(visible=unfinished and not busy),
            self._stop: gr.update(visible=busy),
        }

    def _redraw(self, session: TranscribeSession, problem: object = "") -> dict:
        files = files_html(session.tray) if session.tray.sent else _NO_FILES
        notice = notice_html(str(problem))
        panels = {self._files: files, self._notice: notice}
        return {**self._draw(session), **self._controls(session), **panels}

    def _reload(self, request: gr.Request, secret: str) -> dict:
        return self._redraw(self.sessions.resume(request, secret or ""))

    def _add(self, request: gr.Request, uploads: list[str] | None) -> Iterator[dict]:
        session = self.sessions.get(request)
        yield {self._notice: '<p class="working" role="status">Opening files</p>'}
        try:
            session.add(uploads or [])
        except InputError as error:
            yield self._redraw(session, error)
        else:
            yield self._redraw(session)

    def _pick(self, request: gr.Request, event: gr.EventData) -> dict:
        session = self.sessions.get(request)
        session.tray.act(read_action(event))
        return self._redraw(session)

    def _forget(self, request: gr.Request) -> dict:
        session = self.sessions.get(request)
        session.clear()
        return self._redraw(session)

    def _halt(self, request: gr.Request) -> None:
        self.sessions.get(request).stop()

    def _begin(self, request: gr.Request, method: MethodChoice, model: str) -> Iterator[dict]:
        session = self.sessions.get(request)
        yield from self._run(session, self._options(method, model), session.start_afresh)

    def _continue(self, request: gr.Request, method: MethodChoice, model: str) -> Iterator[dict]:
        session = self.sessions.get(request)
        yield from self._run(session, self._options(method, model), session.check_ready)

    def _click(
        self, request: gr.Request, event: gr.EventData, method: MethodChoice, model: str
    ) -> Iterator[dict]:
        session, action = self.sessions.get(request), read_action(event)
        if action.name == "example" and (example := action.among(self.examples)):
            ready = partial(session.start_example, str(example.file))
            yield from self._run(session, self._options(method, model), ready)
            return
        try:
            session.turn_to(action)
        except InputError as error:
            yield {self._notice: notice_html(str(error))}
        else:
            yield {self._log: self._draw(session)[self._log], self._notice: ""}

    def _run(
        self, session: TranscribeSession, options: TranscribeOptions, ready: Callable[[], None]
    ) -> Iterator[dict]:
        yield {self._notice: ""}
        try:
            with session.run() as cancellation:
                ready()
                session.status, session.problems = "", []
                yield self._redraw(session)
                for _ in self._transcribe(session, options, cancellation):
                    yield self._draw(session)
        except InputError as error:
            yield self._redraw(session, error)
        else:
            yield self._redraw(session)

    def _transcribe(
        self, session: TranscribeSession, options: TranscribeOptions, cancellation: Cancellation
    ) -> Iterator[None]:
        """One file after another. A file that fails leaves the rest to go on."""
        for card_id in [each.card_id for each in session.transcripts()]:
            file = session.remaining(card_id)
            if file is None or cancellation.cancelled:
                continue
            with cancellation.part() as of_file:  # so that removing a file ends only its own work
                events = self.runtime.transcriber.pages(file, options, session.passwords, of_file)
                for arrivals in merge({card_id: events}, of_file):
                    for _, event in arrivals:
                        session.apply(card_id, event)
                    if not session.holds(card_id):
                        of_file.cancel()
                    yield
