"""The Batch tab: its layout, and what each action does."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.batch.exports import FORMS, export_dataset
from vlm_demo.tasks.batch.finding import is_table
from vlm_demo.tasks.batch.lines import corrected
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.results import write_rows
from vlm_demo.tasks.batch.scores import TITLES
from vlm_demo.tasks.extract.schema import read_schema
from vlm_demo.tasks.report.html import document
from vlm_demo.tasks.resumable import Record
from vlm_demo.tasks.stored.datasets import row_key
from vlm_demo.tasks.stored.runs import StoredRun
from vlm_demo.ui.assets import Example, welcome_html
from vlm_demo.ui.job_tab import JobTab, Write
from vlm_demo.ui.saved_work import NOT_OPEN, Saving
from vlm_demo.ui.tabs.batch_session import BatchSession
from vlm_demo.ui.tabs.batch_view import (
    RESULT_FORMATS,
    downloads_html,
    progress_html,
    results_html,
    uploads_html,
)
from vlm_demo.ui.tabs.field_editor import FieldEditor, is_schema
from vlm_demo.ui.tabs.review import WINDOW, review_of
from vlm_demo.ui.tabs.review_pane import ReviewPane
from vlm_demo.ui.tabs.run_comparison import RunComparison
from vlm_demo.ui.widgets.controls import Click, Values, html_area, notice_html
from vlm_demo.ui.widgets.model_picker import ModelPicker
from vlm_demo.ui.widgets.settings_panel import SettingsPanel


class BatchTab(JobTab[BatchSession]):
    name = "batch"
    job_type = StoredRun
    upload_label = "Choose or drop documents, a zip or a table"
    start_labels = ("Run", "Run again")

    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        super().__init__(page, runtime, saving, lambda: BatchSession(runtime))

    def _main_column(self) -> list:
        self._welcome = welcome_html(
            "Is a model good enough for your documents?",
            "Add them, name the fields to read or ask a question, and press Run. Check the doubtful"
            " values against their pages. Your corrections become labels, by which other models"
            " and settings are compared.",
            self.examples,
        )
        with gr.Column(elem_id="batch-setup"):
            with gr.Row(elem_id="batch-asking"):
                self._question = _line("Question", "To ask of each document", 1)
                box = _line("Fields", "Or what to read: vendor, date:date, total:money", 2)
            self._fields = FieldEditor(box, self.session)
        self._progress = html_area(elem_id="batch-progress")
        self._log = html_area(self._welcome, elem_id="batch-log")
        ReviewPane(self.session, self._log, self._log_html)
        self._downloads = html_area(elem_id="batch-downloads")
        self._asking = [self._question, *self._fields.components]
        return [self._log, self._progress, self._downloads, *self._asking]

    def _side_column(self) -> set:
        with gr.Column(elem_classes="panel-card"):
            self._picker = ModelPicker(self.runtime, "batch-model")
        with gr.Column(elem_classes="panel-card"):
            self._instruction = _line("Instruction", "Added to each prompt", 1)
            modes = ["direct", "reason"]
            self._mode = gr.Radio(modes, value="direct", label="Mode", elem_id="batch-mode")
        self._files = html_area(uploads_html([]), elem_id="batch-files", elem_classes="files-panel")
        with gr.Accordion("Settings", open=False, elem_id="batch-settings"):
            self._settings = SettingsPanel(self.runtime, offers_auto=True)
        own = [self._instruction, self._mode, self._picker.dropdown]
        return {*self._asking, *own, *self._settings.components}

    def _log_html(self, session: BatchSession) -> str:
        return results_html(session) if session.uploads or session.job else self._welcome

    def _files_html(self, session: BatchSession) -> str:
        return uploads_html(list(session.uploads.values()))

    def _draw(self, session: BatchSession) -> dict:
        return {
            self._log: self._log_html(session),
            self._progress: progress_html(session),
            self._downloads: downloads_html(session),
        }

    def _asked(self, session: BatchSession) -> dict:
        if (dataset := session.dataset) is None:
            return {}
        return {self._question: dataset.question} | self._fields.showing(dataset.fields)

    def _controls(self, session: BatchSession) -> dict:
        shown = self._asked(session)
        if run := session.job:
            own = run.options
            shown |= {self._mode: own.mode, self._instruction: own.instruction}
            shown |= {self._picker.dropdown: own.model} if self._picker.offers(own.model) else {}
            shown |= self._settings.showing(own.chat)
        return shown

    def _add(self, request: gr.Request, uploads: list[str] | None) -> Iterator[dict]:
        """A JSON Schema among them gives the fields."""
        schemas = [each for each in uploads or () if is_schema(Path(each))]
        yield from super()._add(request, [each for each in uploads or () if each not in schemas])
        for path in map(Path, schemas):
            try:
                yield self._fields.showing(read_schema(path, path.name))
            except VlmDemoError as error:
                yield {self._notice: notice_html(error)}

    def _begin(self, values: Values, request: gr.Request, example: Example | None = None) -> dict:
        drawn = super()._begin(values, request, example)
        return drawn | self._asked(self.session(request)) if example else drawn

    def _prepare(self, session: BatchSession, values: Values, example: Example | None) -> None:
        question, mode = (values[self._question] or "").strip(), values[self._mode]
        fields = () if example else self._fields.read(values)
        if example:
            session.add_example(example.file)
            question = "" if is_table(example.file.name) or example.schema else example.question
            if example.schema:
                fields, mode = read_schema(example.schema, example.schema.name), "direct"
        options = BatchOptions(
            self._picker.read(values),
            self._settings.read(values),
            mode,
            (values[self._instruction] or "").strip(),
            fields,
            self.runtime.settings.summary_model,
            self.runtime.prompts,
        )
        before = review_of(session)
        session.start(question, options)
        if (
            before
            and (review := review_of(session))
            and before.run.dataset.id == review.run.dataset.id
        ):
            review.choices["step"] = before.choices["step"]

    def _take_up(self, session: BatchSession, values: Values) -> None:
        session.take_up()

    def _turn(self, session: BatchSession, click: Click) -> None:
        if (review := review_of(session)) is None:
            return
        if click.name == "rows" and click.number is not None and click.number < len(review.rows):
            review.first_shown = click.number - click.number % WINDOW
        elif click.id == "metric" and click.value in TITLES:
            session.metric = click.value
        elif click.id in ("step", "against", "by"):
            review.choices[click.id] = click.value

    def _download(
        self, session: BatchSession, what: str, values: Values
    ) -> tuple[str, str | Write]:
        kind, _, form = what.partition(".")
        dataset, review = session.dataset, review_of(session)
        stem = Path(dataset.contents.name.partition(" and ")[0]).stem[:40] if dataset else ""
        if dataset and kind == "dataset" and form in FORMS:
            return f"{stem}-{form}{FORMS[form][1]}", lambda path: export_dataset(
                dataset.labelled(), form, path, self.runtime.chat.planner, session.passwords
            )
        if review and kind == "results" and form in RESULT_FORMATS:
            rows = partial(_as_shown, review.run, session.metric)
            return f"{stem}-results.{form}", lambda path: write_rows(rows, path, review.run.locate)
        if review and kind == "report":
            return f"{stem}-report.html", document(RunComparison(session, review).report())
        raise InputError(NOT_OPEN)


def _as_shown(run: StoredRun, metric: str) -> Iterator[Record]:
    labels = run.dataset.labels()
    return (corrected(row, labels.get(row_key(row), {})) for row in run.scored_rows(metric))


def _line(label: str, placeholder: str, scale: int) -> gr.Textbox:
    return gr.Textbox(label=label, placeholder=placeholder, max_lines=4, scale=scale, min_width=240)
