"""What Transcribe and Batch share: files go in, and the page follows a run of the server's."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.stored.job import Job, explain
from vlm_demo.ui.assets import Example, load_examples
from vlm_demo.ui.saved_work import NOT_OPEN, Saving
from vlm_demo.ui.visitor import Sessions, Visitor
from vlm_demo.ui.widgets.controls import (
    EVERY_TIME,
    OPENING_FILES,
    QUIETLY,
    Click,
    Values,
    action_relay,
    html_area,
    letter,
    mailbox,
    notes_html,
    notice_html,
    read_click,
)
from vlm_demo.ui.widgets.model_picker import ModelPicker

Kind = TypeVar("Kind", bound=Job)
Write = Callable[[Path], Sequence[str] | None]  # a download; it may return notes
_REDRAW_EVERY_S = 0.4
_PREPARING = '<p class="working" role="status">Preparing the download</p>'


class JobSession(Visitor, Generic[Kind]):
    """It only shows its job, which goes on without it."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.job: Kind | None = None
        self.view: Any = None  # the tab's own, about the work on view
        self.follower: object = None  # the one event that redraws its page as the job goes on
        self.drawn = self.state
        self.changing = threading.Lock()  # or a double click would start two runs

    @property
    def entry_id(self) -> str:
        return self.job.id if self.job else ""

    @property
    def busy(self) -> bool:
        return bool(self.job and self.job.running)

    @property
    def state(self) -> tuple[bool, str, int]:
        return self.busy, self.job.id if self.job else "", self.job.changes if self.job else 0

    @property
    def is_begun(self) -> bool:
        return self.job is not None

    @property
    @abstractmethod
    def resume_label(self) -> str:
        """For the button that does what is left; empty if nothing is."""

    @abstractmethod
    def add(self, uploads: Sequence[str]) -> None:
        """Keep the files that can be used, then raise for any that cannot."""

    @abstractmethod
    def open(self, entry_id: str) -> None:
        """Saved work of this owner's, with its files."""

    @abstractmethod
    def act(self, click: Click) -> None:
        """Apply a click in the list of files."""

    def leave(self) -> None:
        super().leave()
        self.follower = None

    def clear(self) -> None:
        super().clear()
        self.job = self.view = None
        self.previews.clear()


Session = TypeVar("Session", bound=JobSession)


class JobTab(ABC, Generic[Session]):
    name: str
    job_type: type[Job]
    upload_label: str
    start_labels: tuple[str, str]  # before there are results, and after
    _log: Any
    _picker: ModelPicker
    _files: gr.HTML

    def __init__(
        self, page: gr.Blocks, runtime: Runtime, saving: Saving, session: Callable[[], Session]
    ) -> None:
        self.runtime, self._saving = runtime, saving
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
        self._file = mailbox("vlmDemo.download(letter)")
        outputs = [*areas, self._notice, self._files, self._resume, self._start, self._stop]
        self._everything, self.everything = outputs, list({*outputs, *choices})
        remembered = [gr.Textbox(visible=False), gr.Textbox(visible=False)]
        recall = f"() => [vlmDemo.secret(), vlmDemo.bookmark('{self.name}')]"
        self.opened = page.load(self._reload, remembered, self.everything, js=recall, **QUIETLY)
        places = "log", "progress", "downloads"
        clicks = [action_relay(f"{self.name}-{place}").click for place in places]
        self.changes = [clear.click(self._forget, None, outputs, **QUIETLY)]
        for event in (
            self._start.click(self._begin, choices, outputs, **EVERY_TIME),
            self._resume.click(self._continue, choices, outputs, **EVERY_TIME),
            gr.on(clicks, self._click, choices, [*outputs, self._file], **EVERY_TIME),
            self.opened,
        ):
            self.changes += [event, self.follow_after(event)]
        self._stop.click(self._halt, queue=False, **EVERY_TIME)
        upload.upload(self._add, upload, outputs, **EVERY_TIME)
        action_relay(f"{self.name}-files").click(self._click_file, None, outputs, **EVERY_TIME)
        saving.resume(self.job_type)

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
    def _controls(self, session: Session) -> dict:
        """Values for the inputs, as they were for the work that has been opened."""

    @abstractmethod
    def _prepare(self, session: Session, values: Values, example: Example | None) -> None:
        """Start afresh, or raise."""

    @abstractmethod
    def _take_up(self, session: Session, values: Values) -> None:
        """Start on what is left, or raise."""

    @abstractmethod
    def _turn(self, session: Session, click: Click) -> None:
        """Apply a click in the results."""

    @abstractmethod
    def _download(self, session: Session, what: str, values: Values) -> tuple[str, str | Write]:
        """A file's name, and its text or what writes it."""

    def session(self, request: gr.Request) -> Session:
        session = self.sessions.get(request)
        session.shelf = self._saving.shelf(request)
        return session

    def shows(self, request: gr.Request, entry_id: str) -> bool:
        return bool((session := self.sessions.find(request)) and session.uses(entry_id))

    def open(self, request: gr.Request, entry_id: str) -> dict:
        session = self.session(request)
        session.open(entry_id)
        return self._controls(session) | self._redraw(session)

    def start_new(self, request: gr.Request) -> dict:
        session = self.session(request)
        session.clear()
        return self._redraw(session)

    def follow_after(self, event: gr.events.Dependency) -> gr.events.Dependency:
        """For an event that may start or open a run. What it returns ends with that run."""
        followed = event.then(self._follow, None, self._everything, **EVERY_TIME)
        self._picker.refresh_after(followed)
        return followed

    def _follow(self, request: gr.Request) -> Iterator[dict]:
        session = self.session(request)
        session.follower = follower = object()
        is_over, patience_s = False, 0.0
        while not is_over and session.follower is follower:
            is_over, patience_s = not session.job or session.job.wait(patience_s), _REDRAW_EVERY_S
            before, session.drawn = session.drawn, session.state
            if before == session.drawn:
                yield gr.skip()
            elif session.drawn[0] and before[:2] == session.drawn[:2]:
                yield self._draw(session)
            else:
                yield {k: v for k, v in self._redraw(session).items() if k is not self._notice}

    def _begin(self, values: Values, request: gr.Request, example: Example | None = None) -> dict:
        def begin(session: Session) -> None:
            if session.busy:
                raise InputError("This is still running: wait for it, or press Stop.")
            self._prepare(session, values, example)

        return self._attempt(request, begin)

    def _continue(self, values: Values, request: gr.Request) -> dict:
        if (session := self.session(request)).job is None:
            return self._redraw(session, NOT_OPEN)
        return self._attempt(request, lambda session: self._take_up(session, values))

    def _halt(self, request: gr.Request) -> None:
        if job := self.session(request).job:
            job.stop()

    def _click(self, values: Values, request: gr.Request, event: gr.EventData) -> Iterator[dict]:
        session, click = self.session(request), read_click(event)
        try:
            if click.name == "example" and (example := click.among(self.examples)):
                yield self._begin(values, request, example)
            elif click.name == "download":
                yield {self._notice: _PREPARING}
                yield self._send(session, *self._download(session, click.id, values))
            else:
                self._turn(session, click)
                yield {self._log: self._log_html(session), self._notice: ""}
        except (VlmDemoError, OSError) as error:
            yield {self._notice: notice_html(explain(error))}

    def _send(self, session: Session, name: str, content: str | Write) -> dict:
        if isinstance(content, str):  # straight to the browser, and never to the disk
            return {self._file: letter(name=name, text=content), self._notice: ""}
        path, url = session.previews.download(session.entry_id, name)
        notes = notes_html(content(path) or ())
        return {self._file: letter(name=name, url=url), self._notice: notes}

    def _add(self, request: gr.Request, uploads: list[str] | None) -> Iterator[dict]:
        yield {self._notice: OPENING_FILES}
        yield self._attempt(request, lambda session: session.add(uploads or []))

    def _click_file(self, request: gr.Request, event: gr.EventData) -> dict:
        return self._attempt(request, lambda session: session.act(read_click(event)))

    def _attempt(self, request: gr.Request, change: Callable[[Session], None]) -> dict:
        session = self.session(request)
        try:
            with session.changing:
                change(session)
        except VlmDemoError as error:
            return self._redraw(session, explain(error))
        return self._redraw(session)

    def _reload(self, request: gr.Request, secret: str, bookmark: str) -> dict:
        """A new page shows what this browser tab showed last, or else a run under way."""
        self.sessions.resume(request, secret).reloaded()
        session = self.session(request)
        if not session.greeted:
            session.greeted = True
            running = (job.id for job in session.shelf.running(session.owner)[::-1])
            for entry_id in filter(None, (bookmark, *running)):
                with suppress(VlmDemoError):  # deleted since, or another tab's
                    return self.open(request, entry_id)
        return self._controls(session) | self._redraw(session)

    def _forget(self, request: gr.Request) -> dict:
        self._halt(request)
        return self.start_new(request)

    def _redraw(self, session: Session, problem: object = "") -> dict:
        session.drawn = session.state
        begun, busy = session.is_begun, session.drawn[0]
        resume = session.resume_label if begun and not busy else ""
        label, variant = self.start_labels[begun], "secondary" if begun else "primary"
        return {
            **self._draw(session),
            self._files: self._files_html(session),
            self._notice: notice_html(problem),
            self._start: gr.update(value=label, variant=variant, visible=not busy),
            self._resume: gr.update(value=resume, visible=bool(resume)),
            self._stop: gr.update(visible=busy),
        }
