"""A visitor's conversation on one tab: it is saved as it goes, and can be put back on the page."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.history.store import DamagedError, Entry, GoneError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.conversation import Conversation, Turn, path_to
from vlm_demo.tasks.evidence import EvidenceTask
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.saved_files import SavedFiles, open_saved_files
from vlm_demo.tasks.saving import Json, read_conversation, write_conversation
from vlm_demo.ui.advice import reword
from vlm_demo.ui.evidence import EvidenceBook
from vlm_demo.ui.identity import BROWSER_COOKIE
from vlm_demo.ui.visitor import Visitor
from vlm_demo.ui.widgets.cards import FileCard, sent_files

_NO_COOKIE = "This browser refuses the cookie by which your work would be found again."
# For a page that has outlived its session, as after a restart or a night's sleep.
NOT_OPEN = "The server no longer has this work open: reload the page."
_COPIED = (
    "This conversation has also changed in another tab, so it goes on here as a copy."
    " Both are under Saved work."
)


class Saving:
    def __init__(self, runtime: Runtime) -> None:
        self.saved_files, self._reason = open_saved_files(runtime.settings, runtime.files.store)

    def for_visitor(self, request: gr.Request) -> tuple[SavedFiles | None, str]:
        """The saved files, or else the reason why nothing is saved."""
        if self.saved_files and not (request.username or request.cookies.get(BROWSER_COOKIE)):
            return None, _NO_COOKIE
        return self.saved_files, self._reason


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
        self.kind = kind  # its tab
        self.conversation = Conversation()
        task = EvidenceTask(runtime.files, runtime.documents, self.passwords)
        self.evidence = EvidenceBook(task, self.tray, self.previews)
        self.mark_words = self.shade_tokens = False  # Compare's switches
        self.saved_files: SavedFiles | None = None  # None while nothing may be saved
        self.greeted = False  # whether it has been told what its page last showed
        self.entry: Entry | None = None
        self.problem = ""  # why the last save failed
        self.remark = self.failure = ""  # for the next redraw only
        self._attempt: _Attempt | None = None
        self._saved: Json | None = None
        self._warned = False
        self._saving = threading.RLock()

    def make_ready(self) -> None:
        """For another turn. One that was just stopped may not have been settled yet."""
        self.settle()
        self.fetch_files()
        self.tray.check_unlocked()

    def follow_up(self, turn: Turn, cards: Sequence[FileCard]) -> Turn:
        """Add a question to those on view. `cards` are the files that came with it."""
        conversation = self.conversation
        for card in cards:
            card.depth = len(conversation.path)
        return self.add(replace(turn, files=sent_files(self.tray.sent)), conversation.leaf)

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
            self._attempt = None
            for reply in attempt.replies:
                reply.stop()
                reword(reply)
            if attempt.in_vain:
                self.conversation.leaf = attempt.leaf
                self.tray.sent = self.tray.sent if attempt.cards is None else attempt.cards
                number, _ = self.conversation.version(attempt.turn)
                self.remark += f" Version {number} got no answer, so the earlier one stays on view."
                self.failure = next((str(r.error) for r in attempt.replies if r.error), "")

    def show(self, turn: Turn) -> None:
        """Step to another version. A pick that is not yet used stays, if the files are the same."""
        with self._saving:
            self.settle()
            conversation = self.conversation
            before = conversation.path[-1].files
            conversation.show(turn)
            if (files := conversation.path[-1].files) != before:
                self.fetch_files()
                self.tray.restore(files)

    def files(self) -> set[Attachment]:
        asked = [file for turn in self.conversation.turns for file in turn.files]
        return {file.attachment for file in [*asked, *sent_files(self.tray.sent)]}

    def digests(self) -> set[str]:
        return super().digests() | {file.digest for file in self.files()}

    def _body(self) -> Json:
        """As it would be if it were settled now, which is how it comes back after a crash."""
        conversation, cards, attempt = self.conversation, self.tray.sent, self._attempt
        if attempt and attempt.in_vain:
            conversation = replace(conversation, leaf=attempt.leaf)
            cards = cards if attempt.cards is None else attempt.cards
        return write_conversation(conversation, sent_files(cards))

    def save(self) -> None:
        """Never raises: a failure is kept in `problem`, and the next call tries again."""
        with self._saving:
            turns = self.conversation.turns
            if not (self.saved_files and turns):
                return
            body, over = self._body(), self.entry
            if body == self._saved:
                self.problem = ""
                return
            files = self.saved_files.locate(self.files())
            try:
                self.entry = self.saved_files.history.save(
                    self.owner, self.kind, turns[0].text, body, files, over
                )
            except VlmDemoError as error:
                self.problem = f"Not saved. {error} You can go on, and download your work."
                return
            self._saved, self.problem, self._warned = body, "", False
            if over and over.id != self.entry.id:
                self.remark = _COPIED

    def put_away(self) -> None:
        """Before other work takes this work's place. If it cannot be saved, refuse once."""
        self.save()
        if self.problem and not self._warned:
            self._warned = True
            raise InputError(f"{self.problem} Do that again to leave it unsaved.")

    def open(self, entry_id: str) -> None:
        if self.saved_files is None:
            raise GoneError
        entry, body = self.saved_files.history.load(self.owner, entry_id)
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
        if self.saved_files and self.entry and self._body() == self._saved:
            with suppress(VlmDemoError):
                stored, _ = self.saved_files.history.load(self.owner, self.entry.id)
                if stored.revision != self.entry.revision:
                    self.open(stored.id)

    def fetch_files(self) -> None:
        """The working copies expire, even while a page stays open."""
        if self.saved_files and self.entry:
            self.saved_files.bring_back(self.owner, self.entry.id, self.files())

    def reloaded(self) -> None:
        super().reloaded()
        self.mark_words = self.shade_tokens = False

    def leave(self) -> None:
        super().leave()
        self.evidence.pause()
        self.settle()
        self.save()

    def begin_anew(self) -> None:
        """Whatever is asked next is a conversation of its own. The files stay."""
        with self._saving:
            self.conversation, self._attempt = Conversation(), None
            self.entry, self._saved, self.problem, self._warned = None, None, "", False
            self.evidence.clear()

    def clear(self) -> None:
        with self._saving:
            super().clear()
            self.begin_anew()
            self.previews.clear()
