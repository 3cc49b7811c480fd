"""Asking, as Chat, Reason and Compare all do it: add a turn, stream its answer, stop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.prompt.planning import Plan
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.conversation import Side, Turn, history
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.assets import load_examples
from vlm_demo.ui.marks import mark
from vlm_demo.ui.saved_work import SavedWork, Saving
from vlm_demo.ui.viewer import Viewer
from vlm_demo.ui.visitor import Sessions
from vlm_demo.ui.widgets.composer import Composer, question_in, uploads
from vlm_demo.ui.widgets.controls import (
    EVERY_TIME,
    OPENING_FILES,
    Click,
    Values,
    action_relay,
    read_click,
)
from vlm_demo.ui.widgets.model_picker import ModelPicker
from vlm_demo.ui.widgets.settings_panel import SettingsPanel
from vlm_demo.ui.widgets.tray import FileCard, sent_files


class Tab(ABC):
    """`send` and `click` are the Gradio handlers. The public methods after them are a tab's own."""

    name: str
    noun: str  # for one piece of its work
    width = 7  # of the main column, where the side column has 2
    log: Any
    composer: Composer
    sides: list[tuple[ModelPicker, SettingsPanel]]

    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        self.runtime = runtime
        self.saving = saving
        self.examples = load_examples(self.name, runtime.settings.examples)
        self.sessions = Sessions(page, lambda: SavedWork(runtime, self.name))
        with gr.Row(elem_classes="workspace"):
            with gr.Column(scale=self.width, min_width=320, elem_classes="conversation"):
                self.main_column()
                verb = "New" if saving.history else "Clear"
                self.clear = gr.Button(f"{verb} {self.noun}", size="sm", elem_classes="quiet")
            with gr.Column(scale=2, min_width=300, elem_classes="side"):
                self.inputs = self.side_column()
                self.composer.add_files_panel()
        for picker, panel in self.sides:
            self.inputs |= {picker.dropdown, *panel.components}
        # The saved conversation on view, by which a page that outlives its server finds it again.
        self.bookmark = gr.Textbox(visible="hidden")
        composer, given = self.composer, {self.bookmark, *self.inputs}
        self.outputs = [self.log, composer.box, composer.notice, composer.files, self.bookmark]

        changed = [*self.outputs, *self.used_up()]
        self.asked = [
            composer.on_send(self.send, given, changed),
            action_relay(f"{self.name}-log").click(self.click, given, changed, **EVERY_TIME),
        ]
        composer.box.stop(self.sessions.stop, queue=False, **EVERY_TIME)
        choices = [each.change for each in self.inputs if isinstance(each, gr.Dropdown | gr.Radio)]
        gr.on(choices, self._read_ahead, self.inputs, **EVERY_TIME)  # another model, or detail
        for event in (composer.uploaded, composer.picked):
            event.then(self._read_ahead, self.inputs, **EVERY_TIME)
        composer.picked.then(self._show_unlocked, None, self.log, **EVERY_TIME)
        Viewer(self.name, self.sessions.get)

    def send(self, values: Values, request: gr.Request) -> Iterator[dict]:
        box = values[self.composer.sent]
        yield {self.composer.notice: OPENING_FILES if uploads(box) else ""}
        if not (question := question_in(box)):
            return
        session = self.session(request, values[self.bookmark])
        try:
            with session.run() as action:
                turn = self.new_turn(session, values, question)
                turn = self.add(session, turn, session.tray.take(uploads(box)))
                emptied = self.composer.taken() | self.used_up()
                yield from self._stream(session, turn, values, action, emptied)
        except InputError as error:
            yield self.composer.refused(session, error) | self.composer.put_back(box, error)
        else:
            yield self.redraw(session)

    def click(self, values: Values, request: gr.Request, event: gr.EventData) -> Iterator[dict]:
        """On a button in the log."""
        session, click = self.session(request, values[self.bookmark]), read_click(event)
        yield {self.composer.notice: ""}
        try:
            if click.name == "version":
                session.step(click)
            elif click.name in ("right", "label"):
                mark(session, click)
            else:
                with session.run() as action:
                    if turn := self._turn_for(session, values, click):
                        emptied = self.used_up() if click.name in ("example", "again") else {}
                        yield from self._stream(session, turn, values, action, emptied)
        except VlmDemoError as error:
            yield self.composer.refused(session, error)
        else:  # another version may have other files
            yield self.redraw(session, files=click.name != "example")

    def _stream(
        self, session: SavedWork, turn: Turn, values: Values, action: Action, emptied: dict
    ) -> Iterator[dict]:
        """The question is saved at once, and each answer before it is shown as finished."""
        try:
            session.save()
            endings = turn.endings
            yield self.redraw(session) | emptied
            for count, plans in enumerate(self.answer(session, turn, values, action)):
                for plan in plans:
                    session.previews.keep_scaled(plan)
                if endings != (endings := turn.endings):
                    session.save()
                yield {self.log: self.draw(session)}
                if not count:  # thumbnails can be slow, so the model starts first
                    yield self.composer.showing_files(session)
        except GeneratorExit:  # a lost connection; the visitor may yet come back
            action.cancel()
            raise
        finally:
            session.settle(turn)
            session.save()

    def _turn_for(self, session: SavedWork, values: Values, click: Click) -> Turn | None:
        if click.name == "example" and (example := click.among(self.examples)):
            turn = self.new_turn(session, values, example.question)
            return self.add(session, turn, session.tray.take_example(example.file))
        if click.name == "again":
            sources = session.evidence.get(click.id)
            return self.ask_again(session, values, sources.question) if sources else None
        return self.revise(session, values, click)

    def _read_ahead(self, values: Values, request: gr.Request) -> None:
        session = self.sessions.get(request)
        with suppress(InputError):  # Send will report a bad setting
            session.read_ahead(self.upcoming(session, values))

    def _show_unlocked(self, request: gr.Request) -> Any:
        session = self.sessions.get(request)
        return (
            self.draw(session) if session.evidence.awaits_file and not session.busy else gr.skip()
        )

    def session(self, request: gr.Request, bookmark: str | None = None) -> SavedWork:
        session = self.sessions.get(request)
        session.greet(self.saving.shelf(request), bookmark)
        return session

    def redraw(self, session: SavedWork, files: bool = False) -> dict:
        return {
            self.log: self.draw(session),
            self.bookmark: session.entry_id,
            self.composer.notice: session.news_html(),
            self.composer.box: gr.update(submit_btn=not session.busy, stop_btn=session.busy),
            **(self.composer.showing_files(session) if files else {}),
        }

    @abstractmethod
    def main_column(self) -> None:
        """Lay out `log` and `composer`."""

    @abstractmethod
    def side_column(self) -> set:
        """Lay out `sides`, and return any other inputs that a question has."""

    @abstractmethod
    def draw(self, session: SavedWork) -> Any:
        """The value of `log`."""

    @abstractmethod
    def answer(
        self, session: SavedWork, turn: Turn, values: Values, action: Action
    ) -> Iterator[list[Plan]]:
        """Fill in the turn's replies, yielding a few times a second with any new plans."""

    def chosen(self, values: Values) -> tuple[Side, ...]:
        """The models and settings, each with a reply still to be written."""
        return tuple(Side(panel.read(values), Reply(p.read(values))) for p, panel in self.sides)

    def new_turn(self, session: SavedWork, values: Values, text: str) -> Turn:
        """Check a question. The conversation does not change until the turn is added."""
        sides = self.chosen(values)
        for side in sides:
            self.runtime.chat.check(text, side.options)
        return Turn(text, sides)

    def add(self, session: SavedWork, turn: Turn, cards: list[FileCard]) -> Turn:
        """Follow the turns on view. `cards` are the files that came with it."""
        for card in cards:
            card.depth = len(session.conversation.path)
        turn = replace(turn, files=sent_files(session.tray.sent))
        return session.add(turn, session.conversation.leaf)

    def revise(self, session: SavedWork, values: Values, click: Click) -> Turn | None:
        """Add a version of a turn on view. The newest takes the files as the panel has them now,
        and an earlier one those that it was asked with."""
        if (old := click.among(session.conversation.path)) is None:
            return None
        text = click.value.strip() if click.name == "edit" else old.text
        files = sent_files(session.tray.sent) if old is session.conversation.leaf else old.files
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
            for index, (options, reply) in enumerate(self.chosen(values))
        ]

    def used_up(self) -> dict:
        """Empty values for the inputs that belong to one question, once it has been asked."""
        return {}
