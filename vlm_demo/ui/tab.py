"""What every tab does alike: take a question and its files, run, stop and clear."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.streams import Cancellation
from vlm_demo.ui.assets import load_examples
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.composer import Composer, question_in, uploads
from vlm_demo.ui.controls import QUIETLY, Action, action_relay, notice_html, read_action
from vlm_demo.ui.evidence.events import DocumentEvents
from vlm_demo.ui.files_view import files_html
from vlm_demo.ui.model_picker import ModelPicker
from vlm_demo.ui.visitor import Session, Sessions

Values = dict[Any, Any]  # by component
Work = Callable[[Cancellation], Iterable[object]]  # yields whenever there may be news to draw
_EVERY_TIME = {"trigger_mode": "multiple", **QUIETLY}


class Tab(ABC, Generic[Session]):
    """A subclass lays out `log` and `composer`, then calls `listen`."""

    log: Any
    composer: Composer

    def __init__(
        self, name: str, page: gr.Blocks, runtime: Runtime, session: type[Session]
    ) -> None:
        self.name = name
        self.page = page
        self.runtime = runtime
        self.examples = load_examples(name)
        self.sessions = Sessions(page, lambda: session(runtime))

    @abstractmethod
    def draw(self, session: Session) -> Any:
        """The value of `log`."""

    @abstractmethod
    def prepare(
        self, session: Session, values: Values, question: str
    ) -> Callable[[list[FileCard]], Work]:
        """Check a new question, changing nothing. The result records it, given its files."""

    @abstractmethod
    def act(self, session: Session, values: Values, action: Action) -> Work | None:
        """Apply a click in the log. No other run of this visitor's is under way."""

    @abstractmethod
    def upcoming(self, session: Session, values: Values) -> list[Upcoming]:
        """Who would answer the next question, and after which messages."""

    def ask_again(self, session: Session, values: Values, question: str) -> Work | None:
        """Put an earlier question once more, now that other pages are picked."""
        return self.prepare(session, values, question)([])

    def listen(self, inputs: set, pickers: Iterable[ModelPicker], clear: gr.Button) -> None:
        composer = self.composer
        outputs = [self.log, composer.box, composer.notice, composer.files]
        secret = gr.Textbox(visible=False)
        events = [
            composer.submitted().then(self._send, {composer.sent, *inputs}, outputs, **_EVERY_TIME),
            action_relay(f"{self.name}-log").click(self._click, inputs, outputs, **_EVERY_TIME),
            self.page.load(self._resume, secret, outputs, js="() => vlmDemo.secret()", **QUIETLY),
        ]
        for picker in pickers:
            for event in events:
                picker.refresh_after(event)
        for event in composer.file_events:
            event.then(self._read_ahead, inputs, **_EVERY_TIME)
        choices = [each.change for each in inputs if isinstance(each, gr.Dropdown | gr.Radio)]
        gr.on(choices, self._read_ahead, inputs, **_EVERY_TIME)  # another model, or detail
        composer.box.stop(self._stop, queue=False, **_EVERY_TIME)
        clear.click(self._clear, None, outputs, **QUIETLY)
        DocumentEvents(self.name, self.sessions.get, self.log, self.draw)

    def _resume(self, request: gr.Request, secret: str) -> dict:
        session = self.sessions.resume(request, secret or "")
        session.reloaded()
        return {self.log: self.draw(session), self.composer.files: files_html(session.tray)}

    def _read_ahead(self, values: Values, request: gr.Request) -> None:
        """Let the models look at new files while their owner types."""
        session = self.sessions.get(request)
        attachments = tuple(card.attachment for card in session.tray.waiting if card.attachment)
        session.stop_reading()
        if attachments:
            # Send will report a bad setting.
            with suppress(InputError), session.reading() as cancellation:
                upcoming = self.upcoming(session, values)
                self.runtime.read_ahead.start(
                    upcoming, attachments, session.passwords, cancellation
                ).join()

    def _send(self, values: Values, request: gr.Request) -> Iterator[dict]:
        box = values[self.composer.sent]
        yield self.composer.opening(box)
        if question_in(box):
            yield from self._ask(self.sessions.get(request), values, box, from_box=True)

    def _click(self, values: Values, request: gr.Request, event: gr.EventData) -> Iterator[dict]:
        session, action = self.sessions.get(request), read_action(event)
        yield {self.composer.notice: ""}
        if action.name == "example" and (example := action.among(self.examples)):
            box = {"text": example.question, "files": [str(example.file)]}
            yield from self._ask(session, values, box, from_box=False)
            return
        try:
            with session.run() as cancellation:
                if work := self._work_for(session, values, action):
                    yield from self._follow(session, work(cancellation))
        except InputError as error:
            yield {self.composer.notice: notice_html(str(error))}
        else:
            yield self._redraw(session)

    def _work_for(self, session: Session, values: Values, action: Action) -> Work | None:
        if action.name != "again":
            return self.act(session, values, action)
        evidence = session.evidence.get(action.id)
        return self.ask_again(session, values, evidence.question) if evidence else None

    def _ask(self, session: Session, values: Values, box: dict, from_box: bool) -> Iterator[dict]:
        try:
            with session.run() as cancellation:
                record = self.prepare(session, values, question_in(box))
                take = session.tray.take if from_box else session.tray.take_example
                work = record(take(uploads(box)))
                yield from self._follow(session, work(cancellation))
        except InputError as error:
            yield self.composer.refused(session, box if from_box else None, error)
        else:
            yield self._redraw(session)

    def _follow(self, session: Session, steps: Iterable[object]) -> Iterator[dict]:
        buttons = self.composer.buttons(busy=True)
        try:
            yield {self.log: self.draw(session), self.composer.notice: "", **buttons}
            for count, _ in enumerate(steps):
                yield {self.log: self.draw(session)}
                if not count:  # thumbnails can be slow, so the model starts first
                    yield {self.composer.files: files_html(session.tray)}
        except GeneratorExit:  # a lost connection; the visitor may yet come back
            session.settle()
            raise

    def _redraw(self, session: Session) -> dict:
        buttons = self.composer.buttons(session.busy)
        return {self.log: self.draw(session), self.composer.notice: "", **buttons}

    def _stop(self, request: gr.Request) -> None:
        self.sessions.get(request).stop()

    def _clear(self, request: gr.Request) -> dict:
        session = self.sessions.get(request)
        session.clear()
        return {**self._redraw(session), self.composer.files: files_html(session.tray)}
