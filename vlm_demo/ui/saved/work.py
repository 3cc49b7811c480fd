"""A visitor whose work is saved as it goes, and can be put back on the page."""

import threading
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.history.record import Record
from vlm_demo.history.store import Entry, GoneError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.reply import Annotations, Reply
from vlm_demo.tasks.saving.forms import Json, read_files, write_files
from vlm_demo.tasks.saving.keeper import Keeper
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.evidence.view import NOT_FOUND
from vlm_demo.ui.visitor import Visitor

Contestant = tuple[str, ChatOptions]  # a model and its settings

# For a page that has outlived its session, as after a restart or a night's sleep.
NOT_OPEN = "The server no longer has this work open: reload the page."
_COPIED = (
    "This conversation has also changed in another tab, so it goes on here as a copy."
    " Both are under Saved work."
)


class SavedWork(Visitor):
    kind: str

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.keeper: Keeper | None = None  # None while nothing may be saved
        self.greeted = False  # whether it has been told what its page last showed
        self.entry: Entry | None = None
        self.problem = ""  # why the last save failed
        self.remark = ""  # for the next redraw only
        self._saved: Json | None = None
        self._warned = False
        self._saving = threading.RLock()

    @abstractmethod
    def questions(self) -> list[Message]: ...

    @abstractmethod
    def replies(self) -> list[Reply]: ...

    @abstractmethod
    def last_used(self) -> Sequence[Contestant]:
        """One for each model picker, or none before the first question."""

    @abstractmethod
    def write(self) -> Json:
        """The stored form; see docs/saved.md."""

    @abstractmethod
    def read(self, body: Json) -> None:
        """Take up a stored form, while empty."""

    @abstractmethod
    def record(self) -> Record:
        """For export, while no run is under way."""

    def findings(self, reply: Reply, seen: str, question: Message) -> Annotations:
        """The evidence that the page shows under an answer, for `record`."""
        if (evidence := self.evidence.of(reply, seen, question.text)) is None:
            return Annotations()
        remarks = []
        for document in evidence.documents:
            pages = [evidence.label(document, page) for page in evidence.pages_of(document)]
            heading = f"Page{'s' * (len(pages) > 1)} used from {document.name}"
            remarks.append(f"{heading}: {', '.join(pages)}")
        if not (numbers := evidence.not_found):
            return Annotations(tuple(remarks))
        verdict = f"{', '.join(numbers)}: {NOT_FOUND} of the pages used."
        return Annotations((verdict, *remarks), {"not_found": numbers})

    def files(self) -> set[Attachment]:
        asked = {file for question in self.questions() for file in question.attachments}
        return asked.union(self.tray.attachments(self.tray.sent))

    def digests(self) -> set[str]:
        return super().digests() | {file.digest for file in self.files()}

    def write_cards(self, cards: Sequence[FileCard]) -> list[Json]:
        return [
            form | ({"example": True} if card.example else {})
            for card in cards
            for form in write_files(self.tray.attachments([card]))
        ]

    def read_cards(self, forms: list[Json]) -> list[FileCard]:
        cards = [
            FileCard.of(attachment, form.get("example", False))
            for attachment, form in zip(read_files(forms), forms, strict=True)
        ]
        self.tray.sent += cards
        return cards

    def save(self) -> None:
        """Never raises: a failure is kept in `problem`, and the next call tries again."""
        with self._saving:
            questions = self.questions()
            if not (self.keeper and questions):
                return
            body, over = self.write(), self.entry
            if body == self._saved:
                self.problem = ""
                return
            files = self.keeper.locate(self.files())
            try:
                self.entry = self.keeper.history.save(
                    self.owner, self.kind, questions[0].text, body, files, over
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
        if self.keeper is None:
            raise GoneError
        entry, body = self.keeper.history.load(self.owner, entry_id)
        if entry.kind != self.kind:
            raise GoneError
        with self._saving:
            self.clear()
            try:
                self.read(body)
                self.entry, self._saved = entry, self.write()
            except (LookupError, TypeError, ValueError) as error:
                self.clear()
                raise InputError(f"“{entry.title}” is damaged and cannot be opened.") from error
            self.fetch_files()
            self.tray.check_sent()

    def catch_up(self) -> None:
        """Take over what another tab has added, unless something here is still unsaved."""
        self._try_again()
        if self.keeper and self.entry and self.write() == self._saved:
            with suppress(VlmDemoError):
                stored, _ = self.keeper.history.load(self.owner, self.entry.id)
                if stored.revision != self.entry.revision:
                    self.open(stored.id)

    def leave(self) -> None:
        self._try_again()
        super().leave()

    def _try_again(self) -> None:
        """The disk may have room by now, and no further change may ever come."""
        if self.problem and not self.busy:
            self.save()

    def fetch_files(self) -> None:
        """The working copies expire, even while a page stays open."""
        if self.keeper and self.entry:
            self.keeper.bring_back(self.owner, self.entry.id, self.files())

    def forget_entry(self) -> None:
        """Whatever is saved next is a conversation of its own."""
        self.entry, self._saved, self.problem, self._warned = None, None, "", False

    @abstractmethod
    def empty(self) -> None: ...

    def clear(self) -> None:
        with self._saving:
            super().clear()
            self.empty()
            self.forget_entry()
            self.previews.clear()
