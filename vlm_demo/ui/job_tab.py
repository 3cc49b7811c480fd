"""What Transcribe and Batch share: files go in, and one long run can stop and continue."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.assets import Example, load_examples
from vlm_demo.ui.visitor import Sessions, Visitor
from vlm_demo.ui.widgets.controls import (
    EVERY_TIME,
    OPENING_FILES,
    QUIETLY,
    Click,
    Values,
    action_relay,
    html_area,
    notice_html,
    read_click,
)
from vlm_demo.ui.widgets.model_picker import ModelPicker


class JobSession(Visitor):
    @property
    @abstractmethod
    def is_begun(self) -> bool:
        """Whether there are results, which starting again would replace."""

    @property
    @abstractmethod
    def resume_label(self) -> str:
        """For the button that does what is left; empty if nothing is."""

    @abstractmethod
    def add(self, uploads: Sequence[str]) -> None:
        """Keep the files that can be used, then raise for any that cannot."""

    @abstractmethod
    def take_up(self) -> None:
        """Get ready to continue, or raise."""

    @abstractmethod
    def turn_to(self, click: Click) -> None:
        """Apply a click in the results."""

    def act(self, click: Click) -> None:
        """Apply a click in the list of files."""
        self.tray.act(click)


Session = TypeVar("Session", bound=JobSession)


class JobTab(ABC, Generic[Session]):
    name: str
    upload_label: str
    start_labels: tuple[str, str]  # before there are results, and after
    _log: Any
    _picker: ModelPicker
    _files: gr.HTML

    def __init__(self, page: gr.Blocks, runtime: Runtime, session: Callable[[], Session]) -> None:
        self.runtime = runtime
        self.sessions = Sessions(page, session)
        self.examples = load_examples(self.name, runtime.settings.examples)
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=7, min_width=320, elem_classes="conversation"):
                self._notice = html_area(elem_id=f"{self.name}-notice", elem_classes="notice")
                # As a "composer", it takes drops, pastes and stand-ins for big files from page.js.
                with gr.Row(elem_id=f"{self.name}-input", elem_classes=["composer", "dropzone"]):
                    upload = gr.UploadButton(
                        self.upload_label, file_count="multiple", elem_classes="pick-files"
                    )
                    self._resume = gr.Button("Continue", variant="primary", visible=False)
                    self._start = gr.Button(self.start_labels[0], variant="primary")
                    self._stop = gr.Button("Stop", variant="stop", visible=False)
                areas = self._main_column()
                clear = gr.Button("Clear", size="sm", elem_classes="quiet")
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                choices = self._side_column()
        outputs = [*areas, self._notice, self._files, self._resume, self._start, self._stop]
        self._everything, secret = outputs, gr.Textbox(visible=False)
        recall = "() => vlmDemo.secret()"
        self.opened = page.load(self._reload, secret, outputs, js=recall, **QUIETLY)
        for event in (
            self._start.click(self._begin, choices, outputs, **EVERY_TIME),
            self._resume.click(self._continue, choices, outputs, **EVERY_TIME),
            action_relay(f"{self.name}-log").click(self._click, choices, outputs, **EVERY_TIME),
            self.opened,
        ):
            self._picker.refresh_after(event)
        self._stop.click(self.sessions.stop, queue=False, **EVERY_TIME)
        upload.upload(self._add, upload, outputs, **EVERY_TIME)
        action_relay(f"{self.name}-files").click(self._click_file, None, outputs, **EVERY_TIME)
        clear.click(self._forget, None, outputs, **QUIETLY)

    @abstractmethod
    def _main_column(self) -> list:
        """Lay out `_log` and the rest below the buttons, and return the areas that change."""

    @abstractmethod
    def _side_column(self) -> set:
        """Lay out `_picker`, `_files` and the rest, and return all the inputs of a run."""

    @abstractmethod
    def _log_html(self, session: Session) -> str: ...

    @abstractmethod
    def _files_html(self, session: Session) -> str: ...

    @abstractmethod
    def _draw(self, session: Session) -> dict: ...

    @abstractmethod
    def _prepare(self, session: Session, values: Values, example: Example | None) -> None:
        """Get ready to start afresh, or raise."""

    @abstractmethod
    def _work(self, session: Session, values: Values, action: Action) -> Iterator[dict]:
        """Do what remains, and yield what there is to draw."""

    def _begin(self, values: Values, request: gr.Request) -> Iterator[dict]:
        yield from self._run(self.sessions.get(request), values)

    def _continue(self, values: Values, request: gr.Request) -> Iterator[dict]:
        yield from self._run(self.sessions.get(request), values, afresh=False)

    def _click(self, values: Values, request: gr.Request, event: gr.EventData) -> Iterator[dict]:
        session, click = self.sessions.get(request), read_click(event)
        if click.name == "example" and (example := click.among(self.examples)):
            yield from self._run(session, values, example)
            return
        try:
            session.turn_to(click)
            yield {self._log: self._log_html(session), self._notice: ""}
        except InputError as error:
            yield {self._notice: notice_html(error)}

    def _run(
        self, session: Session, values: Values, example: Example | None = None, afresh: bool = True
    ) -> Iterator[dict]:
        yield {self._notice: ""}
        try:
            with session.run() as action:
                if afresh:
                    self._prepare(session, values, example)
                else:
                    session.take_up()
                yield from self._work(session, values, action)
            yield self._redraw(session)
        except InputError as error:
            yield self._redraw(session, error)

    def _add(self, request: gr.Request, uploads: list[str] | None) -> Iterator[dict]:
        session = self.sessions.get(request)
        yield {self._notice: OPENING_FILES}
        try:
            session.add(uploads or [])
            yield self._redraw(session)
        except InputError as error:
            yield self._redraw(session, error)

    def _click_file(self, request: gr.Request, event: gr.EventData) -> dict:
        session = self.sessions.get(request)
        session.act(read_click(event))
        return self._redraw(session)

    def _reload(self, request: gr.Request, secret: str) -> dict:
        session = self.sessions.resume(request, secret)
        session.reloaded()
        return self._redraw(session)

    def _forget(self, request: gr.Request) -> dict:
        session = self.sessions.get(request)
        session.clear()
        return self._redraw(session)

    def _redraw(self, session: Session, problem: object = "") -> dict:
        begun, busy, resume = session.is_begun, session.busy, session.resume_label
        label, variant = self.start_labels[begun], "secondary" if begun else "primary"
        return {
            **self._draw(session),
            self._files: self._files_html(session),
            self._notice: notice_html(problem),
            self._start: gr.update(value=label, variant=variant, visible=not busy),
            self._resume: gr.update(value=resume, visible=begun and bool(resume) and not busy),
            self._stop: gr.update(visible=busy),
        }
