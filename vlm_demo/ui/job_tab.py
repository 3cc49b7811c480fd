"""What Transcribe and Batch share: files go in, and one long run can stop and continue."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.assets import load_examples
from vlm_demo.ui.visitor import Sessions, Visitor
from vlm_demo.ui.widgets.controls import (
    EVERY_TIME,
    OPENING_FILES,
    QUIETLY,
    Values,
    action_relay,
    html_area,
    notice_html,
)
from vlm_demo.ui.widgets.model_picker import ModelPicker


class Job(Visitor):
    @abstractmethod
    def add(self, uploads: Sequence[str]) -> None:
        """Keep the files that can be used, then raise for any that cannot."""

    @property
    @abstractmethod
    def is_begun(self) -> bool:
        """Whether there are results, which starting again would replace."""

    @property
    @abstractmethod
    def has_more(self) -> bool:
        """Whether anything is left to do."""

    @property
    def resume_label(self) -> str:
        return "Continue"


Session = TypeVar("Session", bound=Job)


class JobTab(ABC, Generic[Session]):
    name: str
    upload_label: str
    start_labels: tuple[str, str]  # before there are results, and after
    _picker: ModelPicker
    _files: gr.HTML

    def __init__(self, page: gr.Blocks, runtime: Runtime, session: Callable[[], Session]) -> None:
        self.runtime = runtime
        self.sessions = Sessions(page, session)
        self.examples = load_examples(self.name, runtime.settings.examples)
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=7, min_width=320, elem_classes="conversation"):
                self._buttons()
                areas = self._main_column()
                self._clear = gr.Button("Clear", size="sm", elem_classes="quiet")
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                choices = self._side_column()
        buttons = [self._resume, self._start, self._stop]
        self._everything = [*areas, self._notice, self._files, *buttons]
        self._listen(page, choices)

    @abstractmethod
    def _main_column(self) -> list:
        """Lay out what is below the buttons, and return the areas that `_draw` fills."""

    @abstractmethod
    def _side_column(self) -> set:
        """Lay out `_picker`, `_files` and the rest, and return all the inputs of a run."""

    @abstractmethod
    def _draw(self, session: Session) -> dict: ...

    @abstractmethod
    def _files_html(self, session: Session) -> str: ...

    @abstractmethod
    def _begin(self, values: Values, request: gr.Request) -> Iterator[dict]: ...

    @abstractmethod
    def _continue(self, values: Values, request: gr.Request) -> Iterator[dict]: ...

    @abstractmethod
    def _click(self, values: Values, request: gr.Request, event: gr.EventData) -> Iterator[dict]:
        """In the results."""

    @abstractmethod
    def _click_file(self, request: gr.Request, event: gr.EventData) -> dict: ...

    @abstractmethod
    def _work(self, session: Session, values: Values, action: Action) -> Iterator[dict]:
        """Do what remains, and yield what there is to draw."""

    def _buttons(self) -> None:
        self._notice = html_area(elem_id=f"{self.name}-notice", elem_classes="notice")
        # As a "composer" it takes drops and pastes from page.js, and its stand-ins for big files.
        with gr.Row(elem_id=f"{self.name}-input", elem_classes=["composer", "dropzone"]):
            self._upload = gr.UploadButton(
                self.upload_label, file_count="multiple", elem_classes="pick-files"
            )
            self._resume = gr.Button("Continue", variant="primary", visible=False)
            self._start = gr.Button(self.start_labels[0], variant="primary")
            self._stop = gr.Button("Stop", variant="stop", visible=False)

    def _listen(self, page: gr.Blocks, choices: set) -> None:
        everything = self._everything
        runs = [
            self._start.click(self._begin, choices, everything, **EVERY_TIME),
            self._resume.click(self._continue, choices, everything, **EVERY_TIME),
            action_relay(f"{self.name}-log").click(self._click, choices, everything, **EVERY_TIME),
        ]
        for event in runs:
            self._picker.refresh_after(event)
        self._stop.click(self.sessions.stop, queue=False, **EVERY_TIME)
        self._upload.upload(self._add, self._upload, everything, **EVERY_TIME)
        action_relay(f"{self.name}-files").click(self._click_file, None, everything, **EVERY_TIME)
        self._clear.click(self._forget, None, everything, **QUIETLY)
        secret = gr.Textbox(visible=False)
        self.opened = page.load(
            self._reload, secret, everything, js="() => vlmDemo.secret()", **QUIETLY
        )
        self._picker.refresh_after(self.opened)

    def _redraw(self, session: Session, problem: object = "") -> dict:
        begun, busy = session.is_begun, session.busy
        label, variant = self.start_labels[begun], "secondary" if begun else "primary"
        return {
            **self._draw(session),
            self._files: self._files_html(session),
            self._notice: notice_html(problem),
            self._start: gr.update(value=label, variant=variant, visible=not busy),
            self._resume: gr.update(
                value=session.resume_label, visible=begun and session.has_more and not busy
            ),
            self._stop: gr.update(visible=busy),
        }

    def _reload(self, request: gr.Request, secret: str) -> dict:
        session = self.sessions.resume(request, secret)
        session.reloaded()
        return self._redraw(session)

    def _add(self, request: gr.Request, uploads: list[str] | None) -> Iterator[dict]:
        session = self.sessions.get(request)
        yield {self._notice: OPENING_FILES}
        try:
            session.add(uploads or [])
        except InputError as error:
            yield self._redraw(session, error)
        else:
            yield self._redraw(session)

    def _forget(self, request: gr.Request) -> dict:
        session = self.sessions.get(request)
        session.clear()
        return self._redraw(session)

    def _run(self, session: Session, values: Values, ready: Callable[[], None]) -> Iterator[dict]:
        """`ready` prepares the session, or says why it cannot run."""
        yield {self._notice: ""}
        try:
            with session.run() as action:
                ready()
                yield from self._work(session, values, action)
        except InputError as error:
            yield self._redraw(session, error)
        else:
            yield self._redraw(session)
