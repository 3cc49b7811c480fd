"""What every tab does alike: take a question and its files, run, stop, save and clear."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.history.store import GoneError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.streams import Cancellation
from vlm_demo.ui.advice import reword
from vlm_demo.ui.assets import load_examples
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.composer import Composer, question_in, uploads
from vlm_demo.ui.controls import (
    QUIETLY,
    Action,
    action_relay,
    notice_html,
    read_action,
    remark_html,
)
from vlm_demo.ui.evidence.events import DocumentEvents
from vlm_demo.ui.files_view import files_html
from vlm_demo.ui.model_picker import ModelPicker
from vlm_demo.ui.saved.saving import Saving
from vlm_demo.ui.saved.work import SavedWork
from vlm_demo.ui.settings_panel import SettingsPanel
from vlm_demo.ui.visitor import Sessions

Values = dict[Any, Any]  # by component
Work = Callable[[Cancellation], Iterable[object]]  # yields whenever there may be news to draw
Controls = tuple[ModelPicker, SettingsPanel]
Session = TypeVar("Session", bound=SavedWork)
_EVERY_TIME = {"trigger_mode": "multiple", **QUIETLY}


class Tab(ABC, Generic[Session]):
    """A subclass lays out `log` and `composer`, then calls `listen`."""

    log: Any
    composer: Composer

    def __init__(
        self, page: gr.Blocks, runtime: Runtime, saving: Saving, session: type[Session]
    ) -> None:
        self.name = session.kind
        self.page = page
        self.runtime = runtime
        self.saving = saving
        self.examples = load_examples(self.name, runtime.settings.examples)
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

    def own_controls(self, session: Session) -> dict:
        """Values for the tab's other inputs, as they were for this work."""
        return {}

    def used_up(self) -> dict:
        """Empty values for the inputs that belong to one question, once it has been asked."""
        return {}

    def clear_button(self, noun: str) -> gr.Button:
        verb = "New" if self.saving.keeper else "Clear"
        return gr.Button(f"{verb} {noun}", size="sm", elem_classes="quiet")

    def listen(self, own_inputs: set, controls: Sequence[Controls], clear: gr.Button) -> None:
        composer, self._controls = self.composer, controls
        inputs = own_inputs.union(*({p.dropdown, *panel.components} for p, panel in controls))
        # The saved conversation on view, by which a page that outlives its server finds it again.
        self.bookmark = gr.Textbox(visible="hidden")
        outputs = [self.log, composer.box, composer.notice, composer.files, self.bookmark]
        self.everything = [*outputs, *inputs]
        given = {self.bookmark, *inputs}
        remembered = [gr.Textbox(visible=False), gr.Textbox(visible=False)]
        recall = f"() => [vlmDemo.secret(), vlmDemo.bookmark('{self.name}')]"
        self.opened = self.page.load(
            self._resume, remembered, self.everything, js=recall, **QUIETLY
        )
        asking = [*outputs, *self.used_up()]
        events = [
            composer.on_send(self._send, given, asking),
            action_relay(f"{self.name}-log").click(self._click, given, asking, **_EVERY_TIME),
            self.opened,
        ]
        for picker, _ in controls:
            for event in events:
                picker.refresh_after(event)
        for event in composer.file_events:
            event.then(self._read_ahead, inputs, **_EVERY_TIME)
        choices = [each.change for each in inputs if isinstance(each, gr.Dropdown | gr.Radio)]
        gr.on(choices, self._read_ahead, inputs, **_EVERY_TIME)  # another model, or detail
        composer.box.stop(self._stop, queue=False, **_EVERY_TIME)
        self.changes = [
            *events,
            composer.picked.then(self._save_picks, None, composer.notice, **_EVERY_TIME),
            clear.click(self._clear, None, outputs, **QUIETLY),
        ]
        DocumentEvents(self.name, self.sessions.get, self.log, self.draw)

    def _greet(self, request: gr.Request, bookmark: str | None = None) -> Session:
        session = self.sessions.get(request)
        if not session.greeted:
            session.keeper, _ = self.saving.for_visitor(request)
            try:
                with suppress(GoneError):
                    if bookmark:
                        session.open(bookmark)
            except VlmDemoError as error:
                session.remark = str(error)
            session.greeted = True
        return session

    def _resume(self, request: gr.Request, secret: str, bookmark: str) -> dict:
        self.sessions.resume(request, secret or "").reloaded()
        session = self._greet(request, bookmark)
        session.catch_up()
        if not session.questions():  # a question may have been sent while this was on its way
            return {self.log: self.draw(session), **self._files(session), **self._news(session)}
        updates = self._restored(session)
        del updates[self.composer.box]  # someone may be typing already
        return updates

    def shows(self, request: gr.Request, entry_id: str) -> bool:
        session = self.sessions.find(request)
        return bool(session and session.entry and session.entry.id == entry_id)

    def open(self, request: gr.Request, entry_id: str) -> dict:
        session = self._greet(request)
        if not self.shows(request, entry_id):
            session.put_away()
            session.open(entry_id)
        elif not session.busy:
            session.catch_up()
        return self._restored(session)

    def start_new(self, request: gr.Request) -> dict:
        session = self._greet(request)
        session.put_away()
        session.clear()
        return self._redraw(session) | self._files(session)

    def _restored(self, session: Session) -> dict:
        """With the models and settings of the last answer, so that a follow-up is like it."""
        updates, withdrawn = self.own_controls(session), []
        for (picker, panel), (model, options) in zip(
            self._controls, session.last_used(), strict=False
        ):
            updates |= panel.showing(options)
            if model in self.runtime.offered_models:
                updates[picker.dropdown] = model
            else:
                withdrawn.append(model)
        for model in dict.fromkeys(withdrawn):
            session.remark += f" {model} is no longer offered: the model now chosen will go on."
        return updates | self._redraw(session) | self._files(session)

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
            session = self._greet(request, values[self.bookmark])
            yield from self._ask(session, values, box, from_box=True)

    def _click(self, values: Values, request: gr.Request, event: gr.EventData) -> Iterator[dict]:
        session, action = self._greet(request, values[self.bookmark]), read_action(event)
        yield {self.composer.notice: ""}
        if action.name == "example" and (example := action.among(self.examples)):
            box = {"text": example.question, "files": [str(example.file)]}
            yield from self._ask(session, values, box, from_box=False)
            return
        try:
            with session.run() as cancellation:
                session.tray.check_unlocked()
                if work := self._work_for(session, values, action):
                    yield from self._follow(session, work, cancellation, {}, replaces=True)
                else:
                    session.save()
        except InputError as error:
            yield {self.composer.notice: notice_html(str(error)), **self._files(session)}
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
                session.tray.check_unlocked()
                record = self.prepare(session, values, question_in(box))
                take = session.tray.take if from_box else session.tray.take_example
                work = record(take(uploads(box)))
                session.save()
                asked = self.used_up() | (self.composer.taken() if from_box else {})
                yield from self._follow(session, work, cancellation, asked, replaces=False)
        except InputError as error:
            yield self.composer.refused(session, box if from_box else None, error)
        else:
            yield self._redraw(session)

    def _follow(
        self, session: Session, work: Work, cancellation: Cancellation, first: dict, replaces: bool
    ) -> Iterator[dict]:
        """Each answer is saved before it is shown as finished. One that `replaces` another is
        not saved if it is cut off, as by a shutdown, or that would lose the finished one."""
        session.fetch_files()
        steps, finished = work(cancellation), _finished(session)
        try:
            yield self._redraw(session) | first
            for count, _ in enumerate(steps):
                if finished != (finished := _finished(session)) and not cancellation.cancelled:
                    session.save()
                yield {self.log: self.draw(session)}
                if not count:  # thumbnails can be slow, so the model starts first
                    yield self._files(session)
        except GeneratorExit:  # a lost connection; the visitor may yet come back
            cancellation.cancel()
            session.settle()
            raise
        finally:
            for reply in session.replies():
                reword(reply)
            if not (replaces and cancellation.cancelled):
                session.save()

    def _redraw(self, session: Session) -> dict:
        buttons = self.composer.buttons(session.busy)
        return {self.log: self.draw(session), **self._news(session), **buttons}

    def _news(self, session: Session) -> dict:
        notice = notice_html(session.problem) + remark_html(session.remark.strip())
        if not session.busy:
            session.remark = ""
        bookmark = session.entry.id if session.entry else ""
        return {self.composer.notice: notice, self.bookmark: bookmark}

    def _files(self, session: Session) -> dict:
        return {self.composer.files: files_html(session.tray)}

    def _stop(self, request: gr.Request) -> None:
        self.sessions.get(request).stop()

    def _save_picks(self, request: gr.Request) -> str | dict:
        session = self.sessions.get(request)
        if not session.busy:
            session.save()
        return notice_html(session.problem) or gr.skip()

    def _clear(self, request: gr.Request) -> dict:
        try:
            return self.start_new(request)
        except InputError as error:
            return {self.composer.notice: notice_html(str(error))}


def _finished(session: SavedWork) -> int:
    return sum(reply.finished for reply in session.replies())
