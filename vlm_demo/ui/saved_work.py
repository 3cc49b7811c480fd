"""A visitor's conversation on one tab: it is saved as it goes, and can be put back on the page."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.history.database import HistoryError
from vlm_demo.history.store import DamagedError, Entry, GoneError, History
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.conversation import Conversation, Turn, path_to
from vlm_demo.tasks.evidence import EvidenceTask
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.saving import Json, read_conversation, write_conversation
from vlm_demo.tasks.stored.job import Job
from vlm_demo.tasks.stored.marks import Marks
from vlm_demo.tasks.stored.shelf import Shelf
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.advice import reword
from vlm_demo.ui.evidence import EvidenceBook
from vlm_demo.ui.identity import BROWSER_COOKIE
from vlm_demo.ui.visitor import Visitor
from vlm_demo.ui.widgets.controls import Click, notice_html
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.tray import FileCard, sent_files

# For a page that has outlived its session, as after a restart or a night's sleep.
NOT_OPEN = "The server no longer has this work open: reload the page."
_COPIED = (
    "This conversation has also changed in another tab, so it goes on here as a copy."
    " Both are under Saved work."
)
_log = logging.getLogger(__name__)


class Saving:
    """The server's history, or else the reason why nothing is saved. The rest works either way."""

    def __init__(self, runtime: Runtime) -> None:
        settings, folder = runtime.settings, runtime.settings.data_dir / "history"
        self.history: History | None = None
        self._reason = "Saving is turned off on this server."
        self._lasting = Shelf(runtime, folder, lasting=True)
        self._passing = Shelf(runtime, settings.data_dir / "visits", lasting=False)
        runtime.shelves += [self._lasting, self._passing]
        try:
            if settings.save:
                self.history, self._reason = self._lasting.history, ""
        except HistoryError as error:
            _log.warning("Nothing will be saved. %s To start afresh, move %s away.", error, folder)
            self._reason = str(error)

    def for_visitor(self, request: gr.Request) -> tuple[History | None, str]:
        if self.history and not (request.username or request.cookies.get(BROWSER_COOKIE)):
            return None, "This browser refuses the cookie by which your work would be found again."
        return self.history, self._reason

    def shelf(self, request: gr.Request) -> Shelf:
        """Runs need a disk even where nothing is saved, but then last only for the visit."""
        return self._lasting if self.for_visitor(request)[0] else self._passing

    def resume(self, kind: type[Job]) -> None:
        if self.history:
            self._lasting.resume(kind)


@dataclass(frozen=True)
class _Attempt:
    """The turn that is being answered, and what was on view before it."""

    turn: Turn
    replies: list[Reply]  # those that it has to write
    leaf: Turn | None
    cards: list[FileCard] | None  # those in use, if the turn has put its own in their place

    @property
    def in_vain(self) -> bool:
        """Whether it has taken the place of answers, with nothing to show for it so far."""
        hidden = path_to(self.leaf)[self.turn.depth :]
        unanswered = self.replies and not any(reply.text for reply in self.replies)
        return bool(unanswered) and any(turn.has_text for turn in hidden)


class SavedWork(Visitor):
    def __init__(self, runtime: Runtime, kind: str) -> None:
        super().__init__(runtime)
        self.tray.indexes = True
        self.kind = kind  # its tab
        task = EvidenceTask(runtime.files, runtime.documents, self.passwords)
        self.evidence = EvidenceBook(task, self.tray)
        self.mark_words = self.shade_tokens = False  # Compare's switches
        self.history: History | None = None  # None while nothing may be saved
        self.remark = self._failure = ""  # for the next redraw only
        self._reading = Action()
        self._saving = threading.RLock()
        self.begin_anew()

    def begin_anew(self) -> None:
        """Whatever is asked next is a conversation of its own. The files stay."""
        with self._saving:
            self.conversation = Conversation()
            self.entry: Entry | None = None
            self.problem = ""  # why the last save failed
            self._attempt: _Attempt | None = None
            self._saved: Json | None = None
            self._warned = False
            self.evidence.clear()

    @property
    def entry_id(self) -> str:
        return self.entry.id if self.entry else ""

    @property
    def marks(self) -> Marks:
        return Marks(self.shelf, self.passwords)

    def greet(self, shelf: Shelf, bookmark: str | None) -> None:
        if self.greeted:
            return
        self.shelf, self.history = shelf, shelf.history if shelf.lasting else None
        try:
            with suppress(GoneError):
                if bookmark:
                    self.open(bookmark)
        except VlmDemoError as error:
            self.remark = str(error)
        self.greeted = True

    def news_html(self) -> str:
        """A remark or a failure is shown until the answer has ended, and then once more."""
        remark = plain(self.remark.strip())
        html = notice_html(self.problem) + notice_html(self._failure)
        if not self.busy:
            self.remark = self._failure = ""
        return html + (remark and f'<p class="remark" role="status">{remark}</p>')

    def read_ahead(self, upcoming: Sequence[Upcoming]) -> None:
        """Let the models look at the files now in the box while their owner types."""
        files = tuple(card.attachment for card in self.tray.waiting if card.attachment)
        with self._lock:
            self._reading.cancel()
            if not files:
                return
            self._reading = action = self.runtime.begin(self.owner)
        try:
            self.runtime.read_ahead.start(upcoming, files, self.passwords, action).join()
        finally:
            action.cancel()

    @contextmanager
    def run(self) -> Iterator[Action]:
        with super().run() as action:
            self.settle()  # a turn that was just stopped may not have been yet
            self.fetch_files()
            if locked := next((card for card in self.tray.sent if card.locked), None):
                raise InputError(f"{locked.name} is locked: enter its password under Files.")
            yield action

    def add(self, turn: Turn, parent: Turn | None) -> Turn:
        """Put a turn on view, to be answered and then settled."""
        with self._saving:
            leaf, cards = self.conversation.leaf, None
            turn = self.conversation.add(turn, parent)
            if leaf and turn.depth < leaf.depth:
                cards = self.tray.sent
                self.tray.restore(turn.files)
            self._attempt = _Attempt(turn, [r for r in turn.replies if not r.finished], leaf, cards)
            return turn

    def settle(self, turn: Turn | None = None) -> None:
        """End `turn`, or whichever is being answered. A version that came to nothing is kept,
        but does not stay on view."""
        with self._saving:
            attempt = self._attempt
            if attempt is None or turn not in (None, attempt.turn):
                return
            for reply in attempt.replies:
                reply.stop()
                reword(reply)
            self.conversation.leaf, self.tray.sent = self._lasting_view()
            self._attempt = None
            if attempt.in_vain:
                number, _ = self.conversation.version(attempt.turn)
                self.remark += f" Version {number} got no answer, so the earlier one stays on view."
                self._failure = next((str(r.error) for r in attempt.replies if r.error), "")

    def _lasting_view(self) -> tuple[Turn | None, list[FileCard]]:
        """The last turn on view and the files in use, were the turn under way to end now."""
        if (attempt := self._attempt) and attempt.in_vain:
            return attempt.leaf, self.tray.sent if attempt.cards is None else attempt.cards
        return self.conversation.leaf, self.tray.sent

    def step(self, click: Click) -> None:
        """To another version. A pick that is not yet used stays, if the files are the same."""
        with self._saving:
            conversation = self.conversation
            turn = None if self.busy else click.among(conversation.path)
            versions = dict(enumerate(conversation.children(turn.parent), 1)) if turn else {}
            if version := versions.get(click.number or 0):
                self.settle()
                before = conversation.path[-1].files
                conversation.show(version)
                if (files := conversation.path[-1].files) != before:
                    self.fetch_files()
                    self.tray.restore(files)
                self.save()

    def _body(self) -> Json:
        leaf, cards = self._lasting_view()  # which is how it comes back after a crash
        return write_conversation(replace(self.conversation, leaf=leaf), sent_files(cards))

    def save(self) -> None:
        """Never raises: a failure is kept in `problem`, and the next call tries again."""
        with self._saving:
            if not (self.history and (turns := self.conversation.turns)):
                return
            body, over, self.problem = self._body(), self.entry, ""
            if body == self._saved:
                return
            files = {file.digest: self._working_copy(file) for file in self._files()}
            try:
                entry = self.history.save(self.owner, self.kind, turns[0].text, body, files, over)
            except VlmDemoError as error:
                self.problem = f"Not saved. {error} You can go on, and download your work."
                return
            self.entry, self._saved, self._warned = entry, body, False
            if over and over.id != entry.id:
                self.remark = _COPIED

    def put_away(self) -> None:
        """Before other work takes this work's place. If it cannot be saved, refuse once."""
        self.save()
        if self.problem and not self._warned:
            self._warned = True
            raise InputError(f"{self.problem} Do that again to leave it unsaved.")

    def open(self, entry_id: str) -> None:
        if self.history is None:
            raise GoneError
        entry, body = self.history.load(self.owner, entry_id)
        if entry.kind != self.kind:
            raise GoneError
        try:
            conversation, files = read_conversation(body)
        except (LookupError, TypeError, ValueError) as error:
            raise DamagedError(entry) from error
        with self._saving:
            self.clear()
            self.conversation, self.entry = conversation, entry
            self.fetch_files()
            self.tray.restore(files)
            self._saved = self._body()

    def catch_up(self) -> None:
        """Take over what another tab has added, unless something here is still unsaved."""
        if not self.busy:
            self.save()
        if self.history and self.entry and self._body() == self._saved:
            with suppress(VlmDemoError):
                stored, _ = self.history.load(self.owner, self.entry.id)
                if stored.revision != self.entry.revision:
                    self.open(stored.id)

    def fetch_files(self) -> None:
        """The working copies expire, even while a page stays open."""
        for file in self._files():
            if self.history and self.entry and self._working_copy(file) is None:
                with suppress(VlmDemoError):  # whoever opens the file will report it
                    if kept := self.history.file(self.owner, self.entry.id, file.digest):
                        self.runtime.files.store.add(kept, file.name)

    def _files(self) -> set[Attachment]:
        asked = [file for turn in self.conversation.turns for file in turn.files]
        return {file.attachment for file in [*asked, *sent_files(self.tray.sent)]}

    def _working_copy(self, file: Attachment) -> Path | None:
        with suppress(InputError):
            return self.runtime.files.store.path(file.digest, file.name)
        return None

    def digests(self) -> set[str]:
        return super().digests() | {file.digest for file in self._files()}

    def stop(self) -> None:
        self._reading.cancel()
        super().stop()

    def reloaded(self) -> None:
        super().reloaded()
        self.mark_words = self.shade_tokens = False

    def leave(self) -> None:
        super().leave()
        self.settle()
        self.save()

    def clear(self) -> None:
        with self._saving:
            super().clear()
            self.begin_anew()
            self.previews.clear()
