"""The Batch tab: its layout, and what each action does."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.batch.fields import parse_fields
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.runner import Runner
from vlm_demo.tasks.batch.scores import DEFAULT_METRIC, TITLES
from vlm_demo.tasks.batch.uploaded import is_table
from vlm_demo.tasks.streams import Cancellation, merge
from vlm_demo.ui.assets import load_examples
from vlm_demo.ui.batch.scores_view import scores_html
from vlm_demo.ui.batch.session import BatchSession, Run
from vlm_demo.ui.batch.view import progress_html, table_html, uploads_html
from vlm_demo.ui.controls import QUIETLY, action_relay, html_area, notice_html, read_action
from vlm_demo.ui.examples_view import welcome_html
from vlm_demo.ui.model_picker import ModelPicker
from vlm_demo.ui.settings_panel import SettingsPanel
from vlm_demo.ui.visitor import Sessions

_EVERY_TIME = {"trigger_mode": "multiple", **QUIETLY}
_ROWS_AT_ONCE = 4  # other visitors share the model


class BatchTab:
    def __init__(self, page: gr.Blocks, runtime: Runtime) -> None:
        self.runtime = runtime
        self.sessions = Sessions(page, lambda: BatchSession(runtime))
        self.examples = load_examples("batch", runtime.settings.examples)
        self._welcome = welcome_html(
            "Ask many questions at once",
            "Add a table of questions with its pictures, and get scores. Or add files alone, and"
            " ask each the same question or read the same fields from each.",
            self.examples,
        )
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=7, min_width=320, elem_classes="conversation"):
                self._main_column()
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                self._side_column()
        self._listen(page)

    def _main_column(self) -> None:
        self._notice = html_area(elem_id="batch-notice", elem_classes="notice")
        with gr.Row(elem_id="batch-input", elem_classes=["composer", "dropzone"]):
            self._upload = gr.UploadButton(
                "Choose or drop a table, pictures and PDFs",
                file_count="multiple",
                elem_classes="pick-files",
            )
            self._resume = gr.Button("Continue", variant="primary", visible=False)
            self._start = gr.Button("Run", variant="primary")
            self._stop = gr.Button("Stop", variant="stop", visible=False)
        with gr.Row(elem_id="batch-asking"):
            self._question = _line("Question", "For files without a table")
            self._fields = _line("Fields", "vendor, date, total")
            self._instruction = _line("Instruction", "Added after each question")
        self._progress = html_area(elem_id="batch-progress")
        self._scores = html_area(elem_id="batch-scores")
        self._log = html_area(self._welcome, elem_id="batch-log")
        self._clear = gr.Button("Clear", size="sm", elem_classes="quiet")

    def _side_column(self) -> None:
        with gr.Column(elem_classes="panel-card"):
            self._mode = gr.Radio(
                ["direct", "reason"],
                value="direct",
                label="Mode",
                info="Reason scores the direct answer beside a summary of the model's steps.",
                elem_id="batch-mode",
            )
            self._metric = gr.Dropdown(
                [(title, name) for name, title in TITLES.items()],
                value=DEFAULT_METRIC,
                label="Mark rows by",
                filterable=False,
                elem_id="batch-metric",
            )
        with gr.Column(elem_classes="panel-card"):
            self._picker = ModelPicker(self.runtime, "batch-model")
        self._files = html_area(uploads_html([]), elem_id="batch-files", elem_classes="files-panel")
        with gr.Accordion("Settings", open=False):
            self._settings = SettingsPanel(self.runtime)

    def _listen(self, page: gr.Blocks) -> None:
        texts = [self._question, self._fields, self._instruction]
        choices = {*texts, self._mode, self._picker.dropdown, *self._settings.components}
        areas = [self._log, self._scores, self._progress, self._notice, self._files]
        everything = [*areas, self._resume, self._start, self._stop]
        runs = [
            self._start.click(self._begin, choices, everything, **_EVERY_TIME),
            self._resume.click(self._continue, None, everything, **_EVERY_TIME),
            action_relay("batch-log").click(self._click, choices, everything, **_EVERY_TIME),
        ]
        for event in runs:
            self._picker.refresh_after(event)
        self._stop.click(self._halt, queue=False, **_EVERY_TIME)
        self._upload.upload(self._add, self._upload, everything, **_EVERY_TIME)
        action_relay("batch-files").click(self._remove, None, everything, **_EVERY_TIME)
        self._metric.change(self._mark_by, self._metric, everything, **_EVERY_TIME)
        self._clear.click(self._forget, None, everything, **QUIETLY)
        secret = gr.Textbox(visible=False)
        page.load(self._reload, secret, everything, js="() => vlmDemo.secret()", **QUIETLY)

    def _options(self, values: Mapping[Any, Any]) -> BatchOptions:
        fields = (values[self._fields] or "").strip()
        return BatchOptions(
            values[self._picker.dropdown],
            self._settings.read(values),
            values[self._mode],
            (values[self._instruction] or "").strip(),
            parse_fields(fields) if fields else (),
            self.runtime.settings.summary_model,
            self.runtime.prompts,
        )

    def _draw(self, session: BatchSession) -> dict:
        run, metric = session.latest, session.metric
        welcome = "" if session.uploads else self._welcome
        return {
            self._log: table_html(session, run) if run else welcome,
            self._scores: scores_html(run.report(metric), metric) if run else "",
            self._progress: progress_html(session),
        }

    def _redraw(self, session: BatchSession, problem: object = "") -> dict:
        run, busy = session.latest, session.busy
        begun = bool(run and run.results)
        label, variant = ("Run again", "secondary") if begun else ("Run", "primary")
        return {
            **self._draw(session),
            self._files: uploads_html(list(session.uploads.values())),
            self._notice: notice_html(str(problem)),
            self._start: gr.update(value=label, variant=variant, visible=not busy),
            self._resume: gr.update(visible=bool(run and begun and not (run.is_finished or busy))),
            self._stop: gr.update(visible=busy),
        }

    def _reload(self, request: gr.Request, secret: str) -> dict:
        session = self.sessions.resume(request, secret or "")
        session.reloaded()
        return self._redraw(session)

    def _add(self, request: gr.Request, uploads: list[str] | None) -> dict:
        session = self.sessions.get(request)
        try:
            session.add(uploads or [])
        except InputError as error:
            return self._redraw(session, error)
        return self._redraw(session)

    def _remove(self, request: gr.Request, event: gr.EventData) -> dict:
        session = self.sessions.get(request)
        session.remove(read_action(event).id)
        return self._redraw(session)

    def _mark_by(self, request: gr.Request, metric: str) -> dict:
        session = self.sessions.get(request)
        session.metric = metric
        return self._draw(session)

    def _forget(self, request: gr.Request) -> dict:
        session = self.sessions.get(request)
        session.clear()
        return self._redraw(session)

    def _halt(self, request: gr.Request) -> None:
        self.sessions.get(request).stop()

    def _begin(self, values: dict, request: gr.Request) -> Iterator[dict]:
        session, question = self.sessions.get(request), (values[self._question] or "").strip()
        yield from self._run(session, lambda: session.start(question, self._options(values)))

    def _continue(self, request: gr.Request) -> Iterator[dict]:
        yield from self._run(self.sessions.get(request), lambda: None)

    def _click(self, values: dict, request: gr.Request, event: gr.EventData) -> Iterator[dict]:
        session, action = self.sessions.get(request), read_action(event)
        if action.name == "example" and (example := action.among(self.examples)):

            def ready() -> None:
                session.add_example(example.file)
                question = "" if is_table(example.file.name) else example.question
                session.start(question, self._options(values))

            yield from self._run(session, ready)
        elif run := session.latest:
            run.act(action)
            yield {self._log: table_html(session, run)}

    def _run(self, session: BatchSession, ready: Callable[[], None]) -> Iterator[dict]:
        yield {self._notice: ""}
        try:
            with session.run() as cancellation:
                ready()
                if run := session.latest:
                    run.take_up()
                    yield self._redraw(session)
                    yield from self._follow(session, run, cancellation)
        except InputError as error:
            yield self._redraw(session, error)
        else:
            yield self._redraw(session)

    def _follow(
        self, session: BatchSession, run: Run, cancellation: Cancellation
    ) -> Iterator[dict]:
        runner = Runner(self.runtime.reason, run.options, run.dataset.locate, cancellation)
        remaining = islice(run.dataset.rows(), len(run.results), None)
        for arrivals in merge({0: runner.results(remaining, _ROWS_AT_ONCE)}, cancellation):
            if cancellation.cancelled:
                return  # Continue may already be counting from the rows that were done
            done = len(run.results)
            for _, event in arrivals:
                run.apply(event)
            is_new = len(run.results) > done
            yield self._draw(session) if is_new else {self._progress: progress_html(session)}


def _line(label: str, placeholder: str) -> gr.Textbox:
    return gr.Textbox(label=label, placeholder=placeholder, max_lines=4, min_width=200)
