"""The Transcribe tab: its layout, and what each action does."""

from collections.abc import Iterator
from contextlib import suppress

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Action, merge
from vlm_demo.tasks.transcribe.result import MethodChoice, TranscribeOptions
from vlm_demo.ui.assets import Example, welcome_html
from vlm_demo.ui.job_tab import JobTab
from vlm_demo.ui.tabs.transcribe.session import TranscribeSession
from vlm_demo.ui.tabs.transcribe.view import pages_html, progress_html
from vlm_demo.ui.widgets.controls import EVERY_TIME, Values, board, html_area
from vlm_demo.ui.widgets.files_view import files_html
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.model_picker import ModelPicker

_NO_FILES = (
    '<h2>Files</h2><p class="hint">Add PDFs or pictures. A document\'s pages appear here for you'
    " to pick.</p>"
)


class TranscribeTab(JobTab[TranscribeSession]):
    name = "transcribe"
    upload_label = "Choose, drop or paste PDFs and pictures"
    start_labels = ("Transcribe", "Start again")

    def __init__(self, page: gr.Blocks, runtime: Runtime) -> None:
        super().__init__(page, runtime, lambda: TranscribeSession(runtime))
        choices = [self._method, self._picker.dropdown]
        changes = [choice.change for choice in choices]
        gr.on(changes, self._advise, set(choices), self._method_card, **EVERY_TIME)
        self._markers.input(self._mark_pages, self._markers, self._progress, **EVERY_TIME)

    def _main_column(self) -> list:
        self._welcome = welcome_html(
            "Turn pages into Markdown",
            "Reports, scans and photos of pages, with their tables and formulas. Add a file"
            + (", or try an example." if self.examples else "."),
            self.examples,
        )
        self._progress = html_area(elem_id="transcribe-progress")
        self._log = board(self._welcome, "transcribe-log")
        self._markers = gr.Checkbox(label="Mark where each page begins in downloads", render=False)
        return [self._log, self._progress, self._markers]

    def _side_column(self) -> set:
        with gr.Column(elem_classes="panel-card"):
            self._method = gr.Radio(
                ["auto", "model", "docling", "layout"],
                value="auto",
                label="Method",
                elem_id="transcribe-method",
            )
            advice = self._advice("auto", self.runtime.pool.default_model())
            self._method_card = html_area(advice, elem_id="transcribe-advice")
            self._markers.render()
        with gr.Column(elem_classes="panel-card"):
            self._picker = ModelPicker(self.runtime, "transcribe-model", transcribes=True)
        self._files = html_area(_NO_FILES, elem_id="transcribe-files", elem_classes="files-panel")
        return {self._method, self._picker.dropdown}

    def _advise(self, values: Values) -> str:
        try:
            return self._advice(values[self._method], self._picker.read(values))
        except InputError:
            return ""  # the model's card says why

    def _advice(self, method: MethodChoice, model: str) -> str:
        why = self.runtime.transcriber.choose(method, model).why
        return f'<p class="hint">{plain(why)}</p>'

    def _log_html(self, session: TranscribeSession) -> str:
        return pages_html(session) or ("" if session.busy else self._welcome)

    def _draw(self, session: TranscribeSession) -> dict:
        return {self._log: self._log_html(session), self._progress: progress_html(session)}

    def _redraw(self, session: TranscribeSession, problem: object = "") -> dict:
        return {**super()._redraw(session, problem), self._markers: session.page_markers}

    def _mark_pages(self, request: gr.Request, wanted: bool) -> str:
        session = self.sessions.get(request)
        session.page_markers = wanted
        return progress_html(session)

    def _files_html(self, session: TranscribeSession) -> str:
        return files_html(session.tray) if session.tray.sent else _NO_FILES

    def _prepare(self, session: TranscribeSession, values: Values, example: Example | None) -> None:
        if example:  # files that were waiting stay, and are transcribed too
            session.add([str(example.file)], example=True)
        session.start_afresh()

    def _work(self, session: TranscribeSession, values: Values, action: Action) -> Iterator[dict]:
        """One file after another. A file that fails leaves the rest to go on."""
        chat = self.runtime.settings.chat_options
        options = TranscribeOptions(values[self._method], self._picker.read(values), chat)
        files = filter(None, (each.remaining for each in session.transcripts()))
        action.expect(sum(len(file.pages or ()) for file in files), chat.sampling.max_tokens)
        session.status, session.problems = "", []
        yield self._redraw(session)
        for card_id in [each.card_id for each in session.transcripts()]:
            file = session.remaining(card_id)
            if file is None or action.cancelled:
                continue
            with suppress(VlmDemoError):  # which `pages` meets too, and reports
                session.notes[card_id] = self.runtime.transcriber.notes(file, session.passwords)
            with action.part() as of_file:  # so that removing a file ends only its own work
                events = self.runtime.transcriber.pages(file, options, session.passwords, of_file)
                for arrivals in merge({card_id: events}, of_file):
                    for _, event in arrivals:
                        session.apply(card_id, event)
                    if not session.holds(card_id):
                        of_file.cancel()
                    yield self._draw(session)
