"""The Transcribe tab: its layout, and what each action does."""

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.stored.transcriptions import StoredTranscription
from vlm_demo.tasks.transcribe.result import MethodChoice
from vlm_demo.ui.assets import Example, welcome_html
from vlm_demo.ui.job_tab import JobTab
from vlm_demo.ui.saved_work import Saving
from vlm_demo.ui.tabs.transcribe.session import TranscribeSession
from vlm_demo.ui.tabs.transcribe.view import download, pages_html, progress_html
from vlm_demo.ui.widgets.controls import EVERY_TIME, Click, Values, board, html_area
from vlm_demo.ui.widgets.files_view import files_html
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.model_picker import ModelPicker

_NO_FILES = (
    '<h2>Files</h2><p class="hint">Add PDFs or pictures. A document\'s pages appear here for you'
    " to pick.</p>"
)


class TranscribeTab(JobTab[TranscribeSession]):
    name = "transcribe"
    job_type = StoredTranscription
    upload_label = "Choose, drop or paste PDFs and pictures"
    start_labels = ("Transcribe", "Start again")

    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        super().__init__(page, runtime, saving, lambda: TranscribeSession(runtime))
        choices = [self._method, self._picker.dropdown]
        changes = [choice.change for choice in choices]
        gr.on(changes, self._advise, set(choices), self._method_card, **EVERY_TIME)

    def _main_column(self) -> list:
        self._welcome = welcome_html(
            "Turn pages into Markdown",
            "Reports, scans and photos of pages, with their tables and formulas. Add a file"
            + (", or try an example." if self.examples else "."),
            self.examples,
        )
        self._progress = html_area(elem_id="transcribe-progress")
        self._log = board(self._welcome, "transcribe-log")
        return [self._log, self._progress]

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
            self._markers = gr.Checkbox(label="Mark where each page begins in downloads")
        with gr.Column(elem_classes="panel-card"):
            self._picker = ModelPicker(self.runtime, "transcribe-model", transcribes=True)
        self._files = html_area(_NO_FILES, elem_id="transcribe-files", elem_classes="files-panel")
        return {self._method, self._markers, self._picker.dropdown}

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

    def _controls(self, session: TranscribeSession) -> dict:
        if not (job := session.job):
            return {}
        model = {self._picker.dropdown: job.model} if self._picker.offers(job.model) else {}
        return {self._method: job.method, **model}

    def _files_html(self, session: TranscribeSession) -> str:
        return files_html(session.tray) if session.tray.sent else _NO_FILES

    def _prepare(self, session: TranscribeSession, values: Values, example: Example | None) -> None:
        if example:  # files that were waiting stay, and are transcribed too
            session.add([str(example.file)], example=True)
        session.start(values[self._method], self._picker.read(values), afresh=True)

    def _take_up(self, session: TranscribeSession, values: Values) -> None:
        session.start(values[self._method], self._picker.read(values), afresh=False)

    def _turn(self, session: TranscribeSession, click: Click) -> None:
        session.turn_to(click)

    def _download(self, session: TranscribeSession, what: str, values: Values) -> tuple[str, str]:
        return download(session, what, values[self._markers])
