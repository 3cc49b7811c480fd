"""What Chat, Reason and Compare do alike: ask, answer, stop, revise, save and clear."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.history.record import Record
from vlm_demo.history.store import GoneError, title_from
from vlm_demo.prompt.planning import Plan
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.conversation import Side, Turn, history
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.assets import load_examples
from vlm_demo.ui.export import export
from vlm_demo.ui.saved_work import NOT_OPEN, SavedWork, Saving
from vlm_demo.ui.viewer import DocumentEvents
from vlm_demo.ui.visitor import Sessions
from vlm_demo.ui.widgets.cards import FileCard, sent_files
from vlm_demo.ui.widgets.composer import Composer, question_in, uploads
from vlm_demo.ui.widgets.controls import (
    QUIETLY,
    Click,
    action_relay,
    notice_html,
    read_click,
    remark_html,
)
from vlm_demo.ui.widgets.files_view import files_html
from vlm_demo.ui.widgets.model_picker import ModelPicker
from vlm_demo.ui.widgets.settings_panel import SettingsPanel

Values = dict[Any, Any]  # by component
Controls = tuple[ModelPicker, SettingsPanel]
_EVERY_TIME = {"trigger_mode": "multiple", **QUIETLY}


class Tab(ABC):
    """A subclass lays out `log` and `composer`, then calls `listen`.

    `send` and `click` are the two Gradio handlers. Each adds a turn and streams its answer.
    """

    name: str
    log: Any
    composer: Composer

    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        self.page = page
        self.runtime = runtime
        self.saving = saving
        self.examples = load_examples(self.name, runtime.settings.examples)
        self.sessions = Sessions(page, lambda: SavedWork(runtime, self.name))

    @abstractmethod
    def draw(self, session: SavedWork) -> Any:
        """The value of `log`."""

    @abstractmethod
    def record(self, session: SavedWork) -> Record:
        """What `draw` shows, for a download."""

    @abstractmethod
    def answer(
        self, session: SavedWork, turn: Turn, values: Values, action: Action
    ) -> Iterator[list[Plan]]:
        """Fill in the turn's replies, yielding a few times a second with any new plans."""

    def sides(self, values: Values) -> tuple[Side, ...]:
        """The models and settings now chosen, each with a reply still to be written."""
        return tuple(
            Side(panel.read(values), Reply(values[picker.dropdown]))
            for picker, panel in self._controls
        )

    def new_turn(self, session: SavedWork, values: Values, text: str) -> Turn:
        """Check a question. The conversation does not change until the turn is added."""
        sides = self.sides(values)
        for side in sides:
            self.runtime.chat.check(text, side.options)
        return Turn(text, sides)

    def add(self, session: SavedWork, turn: Turn, cards: list[FileCard]) -> Turn:
        return session.follow_up(turn, cards)

    def revise(self, session: SavedWork, values: Values, click: Click) -> Turn | None:
        """Add a version of a turn on view. The newest takes the files as the panel has them now,
        and an earlier one those that it was asked with."""
        if (old := click.among(session.conversation.path)) is None:
            return None
        text = click.value.strip() if click.name == "edit" else old.text
        newest = old is session.conversation.leaf
        files = sent_files(session.tray.sent) if newest else old.files
        turn = replace(self.new_turn(session, values, text), files=files)
        if click.name == "detail" and (seen := old.replies[0].seen) and seen.higher_detail:
            sides = (Side(replace(o, detail=seen.higher_detail), reply) for o, reply in turn.sides)
            turn = replace(turn, sides=tuple(sides))
        return session.add(turn, old.parent)

    def ask_again(self, session: SavedWork, values: Values, text: str) -> Turn | None:
        """Now that other pages are picked. After its own answer, the model would repeat that."""
        if (last := session.conversation.leaf) and last.text == text:
            return self.revise(session, values, Click("retry", str(last.depth), ""))
        return self.add(session, self.new_turn(session, values, text), [])

    def upcoming(self, session: SavedWork, values: Values) -> list[Upcoming]:
        """Who would answer the next question, and after which messages."""
        path = session.conversation.path
        coming = [replace(card, depth=len(path)) for card in session.tray.waiting]
        files = sent_files([*session.tray.sent, *coming])
        return [
            Upcoming(reply.model, options, history(path, files, index))
            for index, (options, reply) in enumerate(self.sides(values))
        ]

    def own_controls(self, session: SavedWork) -> dict:
        """Values for the tab's other inputs, as they were for this work."""
        return {}

    def used_up(self) -> dict:
        """Empty values for the inputs that belong to one question, once it has been asked."""
        return {}

    def clear_button(self, noun: str) -> gr.Button:
        verb = "New" if self.saving.saved_files else "Clear"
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
        self.opened = self.page.load(self.resume, remembered, self.everything, js=recall, **QUIETLY)
        asking = [*outputs, *self.used_up()]
        events = [
            composer.on_send(self.send, given, asking),
            action_relay(f"{self.name}-log").click(self.click, given, asking, **_EVERY_TIME),
            self.opened,
        ]
        for picker, _ in controls:
            for event in events:
                picker.refresh_after(event)
        for event in composer.file_events:
            event.then(self._read_ahead, inputs, **_EVERY_TIME)
        choices = [each.change for each in inputs if isinstance(each, gr.Dropdown | gr.Radio)]
        gr.on(choices, self._read_ahead, inputs, **_EVERY_TIME)  # another model, or detail
        composer.box.stop(self.stop, queue=False, **_EVERY_TIME)
        self.changes = [
            *events,
            composer.picked.then(self._save_picks, None, composer.notice, **_EVERY_TIME),
            clear.click(self._clear, None, outputs, **QUIETLY),
        ]
        DocumentEvents(self.name, self.sessions.get, self.log, self.draw)

    def _greet(self, request: gr.Request, bookmark: str | None = None) -> SavedWork:
        session = self.sessions.get(request)
        if not session.greeted:
            session.saved_files, _ = self.saving.for_visitor(request)
            try:
                with suppress(GoneError):
                    if bookmark:
                        session.open(bookmark)
            except VlmDemoError as error:
                session.remark = str(error)
            session.greeted = True
        return session

    def resume(self, request: gr.Request, secret: str, bookmark: str) -> dict:
        self.sessions.resume(request, secret or "").reloaded()
        session = self._greet(request, bookmark)
        session.catch_up()
        if not session.conversation.leaf:  # a question may have been sent while this was on its way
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

    def download(self, request: gr.Request, suffix: str) -> tuple[str, str]:
        """The file's name and its text."""
        session = self.sessions.get(request)
        if not (path := session.conversation.path):
            raise VlmDemoError(NOT_OPEN)
        if session.busy:
            raise InputError("Wait for the answer, or press Stop, and then download.")
        title = title_from(path[0].text)
        if session.saved_files and session.entry:
            with suppress(VlmDemoError):  # a download is the way out when the history fails
                title = session.saved_files.history.load(session.owner, session.entry.id)[0].title
        return export(session, self.record(session), title, suffix)

    def _restored(self, session: SavedWork) -> dict:
        """With the models and settings of the last answer, so that a follow-up is like it."""
        updates, withdrawn = self.own_controls(session), []
        sides = session.conversation.path[-1].sides
        for (picker, panel), (options, reply) in zip(self._controls, sides, strict=True):
            updates |= panel.showing(options)
            if reply.model in self.runtime.offered_models:
                updates[picker.dropdown] = reply.model
            else:
                withdrawn.append(reply.model)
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
            with suppress(InputError), session.reading() as action:
                upcoming = self.upcoming(session, values)
                self.runtime.read_ahead.start(
                    upcoming, attachments, session.passwords, action
                ).join()

    def send(self, values: Values, request: gr.Request) -> Iterator[dict]:
        box = values[self.composer.sent]
        yield self.composer.opening(box)
        if question_in(box):
            session = self._greet(request, values[self.bookmark])
            yield from self._ask(session, values, box, from_box=True)

    def click(self, values: Values, request: gr.Request, event: gr.EventData) -> Iterator[dict]:
        """On a button in the log."""
        session, click = self._greet(request, values[self.bookmark]), read_click(event)
        yield {self.composer.notice: ""}
        if click.name == "example" and (example := click.among(self.examples)):
            box = {"text": example.question, "files": [str(example.file)]}
            yield from self._ask(session, values, box, from_box=False)
        elif click.name == "version":
            self._step(session, click)
            yield self._redraw(session) | self._files(session)
        else:
            yield from self._revise(session, values, click)

    def _step(self, session: SavedWork, click: Click) -> None:
        conversation = session.conversation
        if not session.busy and (turn := click.among(conversation.path)):
            for number, version in enumerate(conversation.children(turn.parent), 1):
                if str(number) == click.value:
                    session.show(version)
                    session.save()

    def _ask(self, session: SavedWork, values: Values, box: dict, from_box: bool) -> Iterator[dict]:
        try:
            with session.run() as action:
                session.make_ready()
                turn = self.new_turn(session, values, question_in(box))
                take = session.tray.take if from_box else session.tray.take_example
                turn = self.add(session, turn, take(uploads(box)))
                asked = self.used_up() | (self.composer.taken() if from_box else {})
                yield from self._stream(session, turn, values, action, asked)
        except InputError as error:
            yield self.composer.refused(session, box if from_box else None, error)
        else:
            yield self._redraw(session)

    def _revise(self, session: SavedWork, values: Values, click: Click) -> Iterator[dict]:
        try:
            with session.run() as action:
                session.make_ready()
                if click.name != "again":
                    turn = self.revise(session, values, click)
                else:
                    evidence = session.evidence.get(click.id)
                    turn = self.ask_again(session, values, evidence.question) if evidence else None
                if turn:
                    asked = self.used_up() if click.name == "again" else {}
                    yield from self._stream(session, turn, values, action, asked)
        except InputError as error:
            yield {self.composer.notice: notice_html(str(error)), **self._files(session)}
        else:
            yield self._redraw(session) | self._files(session)

    def _stream(
        self,
        session: SavedWork,
        turn: Turn,
        values: Values,
        action: Action,
        first: dict,
    ) -> Iterator[dict]:
        """The question is saved at once, and each answer before it is shown as finished."""
        try:
            session.save()
            finished = _finished(turn)
            yield self._redraw(session) | first
            for count, plans in enumerate(self.answer(session, turn, values, action)):
                for plan in plans:
                    session.previews.keep_scaled(plan)
                if finished != (finished := _finished(turn)):
                    session.save()
                yield {self.log: self.draw(session)}
                if not count:  # thumbnails can be slow, so the model starts first
                    yield self._files(session)
        except GeneratorExit:  # a lost connection; the visitor may yet come back
            action.cancel()
            raise
        finally:
            session.settle(turn)
            session.save()

    def _redraw(self, session: SavedWork) -> dict:
        buttons = self.composer.buttons(session.busy)
        return {self.log: self.draw(session), **self._news(session), **buttons}

    def _news(self, session: SavedWork) -> dict:
        notice = notice_html(session.problem) + notice_html(session.failure)
        notice += remark_html(session.remark.strip())
        if not session.busy:
            session.remark = session.failure = ""
        bookmark = session.entry.id if session.entry else ""
        return {self.composer.notice: notice, self.bookmark: bookmark}

    def _files(self, session: SavedWork) -> dict:
        return {self.composer.files: files_html(session.tray)}

    def stop(self, request: gr.Request) -> None:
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


def _finished(turn: Turn) -> int:
    return sum(reply.finished for reply in turn.replies)
