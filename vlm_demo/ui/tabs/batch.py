"""The Batch tab: its layout, and what each action does."""

from collections.abc import Iterator

import gradio as gr

from vlm_demo.runtime import Runtime
from vlm_demo.tasks.batch.finding import is_table
from vlm_demo.tasks.batch.options import BatchOptions, parse_fields
from vlm_demo.tasks.batch.runner import BatchRunner
from vlm_demo.tasks.batch.scores import DEFAULT_METRIC, TITLES
from vlm_demo.tasks.streams import Action, merge
from vlm_demo.ui.assets import Example, welcome_html
from vlm_demo.ui.job_tab import JobTab
from vlm_demo.ui.tabs.batch_session import BatchSession
from vlm_demo.ui.tabs.batch_view import progress_html, scores_html, table_html, uploads_html
from vlm_demo.ui.widgets.controls import EVERY_TIME, Values, html_area
from vlm_demo.ui.widgets.model_picker import ModelPicker
from vlm_demo.ui.widgets.settings_panel import SettingsPanel

_ROWS_AT_ONCE = 4  # other visitors share the model


class BatchTab(JobTab[BatchSession]):
    name = "batch"
    upload_label = "Choose or drop a table, pictures and PDFs"
    start_labels = ("Run", "Run again")

    def __init__(self, page: gr.Blocks, runtime: Runtime) -> None:
        super().__init__(page, runtime, lambda: BatchSession(runtime))
        self._metric.change(self._mark_by, self._metric, self._everything, **EVERY_TIME)

    def _main_column(self) -> list:
        self._welcome = welcome_html(
            "Ask many questions at once",
            "Add a table of questions with its pictures, and get scores. Reason mode shows whether"
            " reasoning improves them. Or add files alone, with one question or some fields.",
            self.examples,
        )
        with gr.Row(elem_id="batch-asking"):
            modes = ["direct", "reason"]
            self._mode = gr.Radio(
                modes, value="direct", label="Mode", min_width=230, elem_id="batch-mode"
            )
            self._question = _line("Question", "For files without a table")
            self._fields = _line("Fields", "Such as vendor, total")
            self._instruction = _line("Instruction", "Follows each question")
        self._progress = html_area(elem_id="batch-progress")
        self._scores = html_area(elem_id="batch-scores")
        self._log = html_area(self._welcome, elem_id="batch-log")
        return [self._log, self._scores, self._progress]

    def _side_column(self) -> set:
        with gr.Column(elem_classes="panel-card"):
            self._metric = gr.Dropdown(
                [(title, name) for name, title in TITLES.items()],
                value=DEFAULT_METRIC,
                label="Score by",
                filterable=False,
                elem_id="batch-metric",
            )
        with gr.Column(elem_classes="panel-card"):
            self._picker = ModelPicker(self.runtime, "batch-model")
        self._files = html_area(uploads_html([]), elem_id="batch-files", elem_classes="files-panel")
        with gr.Accordion("Settings", open=False):
            self._settings = SettingsPanel(self.runtime)
        texts = [self._question, self._fields, self._instruction]
        return {*texts, self._mode, self._picker.dropdown, *self._settings.components}

    def _options(self, values: Values) -> BatchOptions:
        fields = (values[self._fields] or "").strip()
        return BatchOptions(
            self._picker.read(values),
            self._settings.read(values),
            values[self._mode],
            (values[self._instruction] or "").strip(),
            parse_fields(fields) if fields else (),
            self.runtime.settings.summary_model,
            self.runtime.prompts,
        )

    def _log_html(self, session: BatchSession) -> str:
        welcome = "" if session.uploads else self._welcome
        return table_html(session, session.latest) if session.latest else welcome

    def _files_html(self, session: BatchSession) -> str:
        return uploads_html(list(session.uploads.values()))

    def _draw(self, session: BatchSession) -> dict:
        run = session.latest
        return {
            self._log: self._log_html(session),
            self._scores: scores_html(run.report(session.metric)) if run else "",
            self._progress: progress_html(session),
        }

    def _mark_by(self, request: gr.Request, metric: str) -> dict:
        session = self.sessions.get(request)
        session.metric = metric
        return self._draw(session)

    def _prepare(self, session: BatchSession, values: Values, example: Example | None) -> None:
        question = (values[self._question] or "").strip()
        if example:
            session.add_example(example.file)
            question = "" if is_table(example.file.name) else example.question
        session.start(question, self._options(values))

    def _work(self, session: BatchSession, values: Values, action: Action) -> Iterator[dict]:
        if (run := session.latest) is None:
            return
        answers = run.rows_left * run.options.answers_per_row
        action.expect(answers, run.options.chat.sampling.max_tokens)
        yield self._redraw(session)
        runner = BatchRunner(self.runtime.reason, run.options, run.dataset.locate, action)
        remaining = run.remaining(self.runtime.chat)
        for arrivals in merge({0: runner.results(remaining, _ROWS_AT_ONCE)}, action):
            if action.cancelled:
                return  # Continue may already be counting from the rows that were done
            done = run.pace.done
            for _, event in arrivals:
                run.apply(event)
            is_new = run.pace.done > done
            yield self._draw(session) if is_new else {self._progress: progress_html(session)}


def _line(label: str, placeholder: str) -> gr.Textbox:
    return gr.Textbox(label=label, placeholder=placeholder, max_lines=4, min_width=200)
