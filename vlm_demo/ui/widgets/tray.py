"""One visitor's files on one tab: those waiting in the message box, and those already sent."""

import re
import secrets
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from cachetools import LRUCache
from PIL import Image

from vlm_demo.core.errors import InputError, PasswordError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.contents import Indexing
from vlm_demo.media.crops import cut
from vlm_demo.media.file import MediaFile, check_file_size
from vlm_demo.media.geometry import Box
from vlm_demo.prompt.files import pick_pages
from vlm_demo.prompt.planning import page_shares
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.conversation import SentFile
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.widgets.controls import Click

WINDOW = 12  # thumbnails shown at a time, so that a long PDF costs no more than a short one
_THUMBNAIL_PIXELS = 90_000
_THUMBNAIL_SIDE = 640
_LARGE_PIXELS = 2_500_000
# What page.js uploads in place of a file that is over the limit.
_STAND_IN = re.compile(rb"vlm-demo: not uploaded, (\d+) bytes")


@dataclass
class FileCard:
    """Holds an attachment, or is locked, or is broken; `problem` is the sentence to show.

    A saved file has its attachment even while it is locked.
    """

    upload: Path
    attachment: Attachment | None = None
    depth: int = 0  # of the turn that brought it
    example: bool = False  # it gives way to the visitor's own files
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    locked: bool = False
    problem: str = ""
    refused_pages: str = ""  # stays in the field, to be corrected
    first_shown: int = 1
    indexing: Indexing | None = None
    index_cancelled: bool = False

    @property
    def name(self) -> str:
        return self.upload.name

    @property
    def broken(self) -> bool:
        return self.attachment is None and not self.locked

    def size_in_browser(self) -> int:
        """Of a file that was too large to upload; otherwise 0."""
        with suppress(OSError), self.upload.open("rb") as file:
            if stand_in := _STAND_IN.fullmatch(file.read(64)):
                return int(stand_in[1])
        return 0

    def pick(self, pages: str) -> None:
        if (file := self.attachment) is None:
            return
        try:
            file = pick_pages(file, pages) if pages.strip() else replace(file, pages=None)
        except InputError as error:
            self.problem, self.refused_pages = str(error), pages
            return
        self.attachment, self.problem, self.refused_pages = file, "", ""
        if file.pages:
            self.show_page(file.pages[0])

    def toggle(self, page: int) -> None:
        if self.attachment and 1 <= page <= self.attachment.page_count:
            pages = tuple(sorted(set(self.attachment.pages or ()) ^ {page}))
            self.attachment = replace(self.attachment, pages=pages or None)
            self.problem = self.refused_pages = ""

    def show_page(self, page: int) -> None:
        if self.attachment and 1 <= page <= self.attachment.page_count:
            self.first_shown = page - (page - 1) % WINDOW


def sent_files(cards: Iterable[FileCard]) -> tuple[SentFile, ...]:
    """The files as they are now, for a turn to keep."""
    return tuple(SentFile(c.attachment, c.depth, c.example) for c in cards if c.attachment)


class BrokenFilesError(InputError):
    def __init__(self, message: str, uploads: Sequence[str]) -> None:
        super().__init__(message)
        self.uploads = uploads  # those beyond help; a locked file waits for its password


class Tray:
    def __init__(self, runtime: Runtime, previews: Previews, passwords: dict[str, str]) -> None:
        self.sent: list[FileCard] = []
        self.indexes = False  # whether its tab searches long files, or reads every page
        self._runtime = runtime
        self._files = runtime.files
        self.previews = previews
        self._passwords = passwords
        self._lock = threading.RLock()  # Send can overtake the event that an upload fires
        self._in_box: list[str] = []
        # Outlives its place in the box, which Send empties before the server has the message.
        self._unsent: LRUCache[str, FileCard] = LRUCache(2 * self._files.limits.files)
        self._indexed: list[FileCard] = []

    @property
    def waiting(self) -> list[FileCard]:
        with self._lock:
            return [self._unsent[upload] for upload in self._in_box if upload in self._unsent]

    @property
    def cards(self) -> list[FileCard]:
        return self.waiting + self.sent

    @property
    def in_use(self) -> list[FileCard]:
        """An example that has given way stays in `sent`, for the turns that were about it."""
        return [card for card in self.sent if not card.example] or list(self.sent)

    def cards_of(self, digest: str) -> list[FileCard]:
        return [card for card in self.sent if card.attachment and card.attachment.digest == digest]

    def open(self, card: FileCard, password: str | None = None) -> FileCard:
        """What goes wrong is noted on the card."""
        card.locked, card.problem = False, ""
        try:
            if file := card.attachment:
                self._files.open(file, {file.digest: password} if password else self._passwords)
            else:
                if size := card.size_in_browser():
                    check_file_size(card.name, size, self._files.limits)
                card.attachment = file = self._files.attach(card.upload, card.name, password)
            if password:
                self._passwords[file.digest] = password
        except VlmDemoError as error:
            card.locked, card.problem = isinstance(error, PasswordError), str(error)
        return card

    def sync(self, uploads: Sequence[str]) -> None:
        """Follow the message box, opening only what is new in it."""
        with self._lock:
            self._files.check_count(len(set(uploads)))
            before, self._in_box = self._in_box, list(dict.fromkeys(uploads))
            for upload in self._in_box:
                card = self._unsent.get(upload)
                if card is None or (card.broken and upload not in before):  # it may have expired
                    self._unsent[upload] = self.open(FileCard(Path(upload)))

    def take(self, uploads: Sequence[str]) -> list[FileCard]:
        """Hand over the box's files, or raise with the problems and drop the broken ones."""
        with self._lock:
            self.sync(uploads)
            if problems := [card.problem for card in self.waiting if card.problem]:
                broken = [upload for upload in self._in_box if self._unsent[upload].broken]
                for upload in broken:
                    del self._unsent[upload]
                hint = [] if broken else ["See the Files panel."]
                raise BrokenFilesError(" ".join(problems + hint), broken)
            cards = [self._unsent.pop(upload) for upload in self._in_box]
            self.sent += cards
            self.follow_indexes()  # emptying the box cancelled them, and a search would heed that
            return cards

    def take_example(self, path: Path) -> list[FileCard]:
        """Like `take`, but leaves alone whatever is waiting in the box."""
        card = self.open(FileCard(path, example=True))
        if card.problem:
            raise InputError(card.problem)
        self.sent.append(card)
        return [card]

    def add(self, uploads: Sequence[str], example: bool = False) -> list[FileCard]:
        """For a tab with no message box. Returns the new cards, locked and broken ones too.

        An example that is asked for beside the visitor's own files counts as one of them.
        """
        with self._lock:
            example = example and all(card.example for card in self.sent)
            held = {str(card.upload) for card in self.sent}
            new = [upload for upload in dict.fromkeys(uploads) if upload not in held]
            self._files.check_count(len(held) + len(new))
            cards = [self.open(FileCard(Path(upload), example=example)) for upload in new]
            if not (example or all(card.broken for card in cards)):
                self.sent = [card for card in self.sent if not card.example]
            self.sent += cards
            return cards

    def restore(self, files: Sequence[SentFile]) -> None:
        """Put a turn's files back in use. One may be lost, and no password is saved with them."""
        self.sent = [self.open(FileCard(Path(file.attachment.name), *file)) for file in files]

    def act(self, click: Click) -> None:
        """Apply a click or an entry from the files panel."""
        with self._lock:
            if (card := next((each for each in self.cards if each.id == click.id), None)) is None:
                return
            match click.name:
                case "unlock" if card.locked:
                    self._unlock(card, click.value)
                case "pick":
                    card.pick(click.value)
                case "toggle":
                    card.toggle(click.number or 0)
                case "show":
                    card.show_page(click.number or 0)
                case "cancel-index" if card.indexing and not card.indexing.finished:
                    card.indexing.cancel()
                    card.index_cancelled = True
                case "resume-index" if card.index_cancelled:
                    card.indexing, card.index_cancelled = None, False
                case "remove" if card in self.sent:
                    self.sent = [each for each in self.in_use if each is not card]

    def _unlock(self, card: FileCard, password: str) -> None:
        if not self.open(card, password).locked and card.attachment:
            for same in self.cards_of(card.attachment.digest):  # sent in other turns too
                self.open(same)

    def searches(self, attachment: Attachment) -> bool:
        """Whether it has more pages than are read, even with no other file beside it."""
        planner, unpicked = self._runtime.chat.planner, replace(attachment, pages=None)
        (share,) = page_shares([unpicked], planner.auto_pages, planner.spares_pages())
        return share < attachment.page_count

    def follow_indexes(self, keep: bool = True) -> None:
        """Index the files that are here and no others. One that comes back goes on where it was."""
        with self._lock:
            before, self._indexed = self._indexed, self.cards if keep and self.indexes else []
            for card in before:
                if card not in self._indexed and card.indexing and not card.indexing.finished:
                    card.indexing.cancel()
                    card.indexing = None
            for card in self._indexed:
                if card.attachment and not card.indexing and self.searches(card.attachment):
                    with suppress(VlmDemoError):  # a question will meet it again, and say so
                        file = self._files.open(card.attachment, self._passwords)
                        card.indexing = self._runtime.documents.index(file.media, file.key)

    def media(self, attachment: Attachment) -> MediaFile:
        return self._files.open(attachment, self._passwords).media

    def thumbnail(self, attachment: Attachment, page: int = 1) -> str | None:
        if any(card.locked for card in self.cards_of(attachment.digest)):
            return None  # trying would mark it as one that can never be drawn

        def draw() -> Image.Image:
            image = self.media(attachment).picture(page, _THUMBNAIL_PIXELS).copy()
            image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
            return image

        return self.previews.url(attachment.digest, page, draw)

    def large_page(
        self, attachment: Attachment, page: int, rotation: int = 0, part: Box | None = None
    ) -> tuple[str, float] | None:
        """The address of a page that is large enough to read, and its width over its height."""
        try:
            media = self.media(attachment)
            width, height = media.size(page)[:: -1 if rotation % 180 else 1]
        except VlmDemoError:
            return None

        def draw() -> Image.Image:
            image = media.picture(page, _LARGE_PIXELS).rotate(rotation, expand=True)
            return cut(image, part) if part else image

        url = self.previews.url(attachment.digest, ("large", page, rotation, part), draw)
        return (url, width / height) if url else None
