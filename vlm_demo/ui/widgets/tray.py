"""One visitor's files on one tab: those waiting in the message box, and those already sent."""

import threading
from collections.abc import Sequence
from pathlib import Path

from cachetools import LRUCache
from PIL import Image

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.prompt.files import Files
from vlm_demo.tasks.conversation import SentFile
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.widgets.cards import FileCard
from vlm_demo.ui.widgets.controls import Click
from vlm_demo.ui.widgets.indexing import Indexes

_THUMBNAIL_PIXELS = 90_000
_THUMBNAIL_SIDE = 640
_LARGE_PIXELS = 2_500_000


class BrokenFilesError(InputError):
    def __init__(self, message: str, uploads: Sequence[str]) -> None:
        super().__init__(message)
        self.uploads = uploads  # those beyond help; a locked file waits for its password


class Tray:
    def __init__(self, files: Files, previews: Previews, passwords: dict[str, str]) -> None:
        self._files = files
        self._previews = previews
        self._passwords = passwords
        self._lock = threading.RLock()  # Send can overtake the event that an upload fires
        self._in_box: list[str] = []
        # Outlives its place in the box, which Send empties before the server has the message.
        self._unsent: LRUCache[str, FileCard] = LRUCache(2 * files.limits.files)
        self.sent: list[FileCard] = []
        self.indexes: Indexes | None = None  # None on a tab that reads every page

    @property
    def cards(self) -> list[FileCard]:
        return self.waiting + self.sent

    @property
    def in_use(self) -> list[FileCard]:
        """An example that has given way stays in `sent`, for the turns that were about it."""
        return [card for card in self.sent if not card.example] or list(self.sent)

    def follow_indexes(self) -> None:
        with self._lock:
            if self.indexes:
                self.indexes.follow(self.cards)

    def cards_of(self, digest: str) -> list[FileCard]:
        return [card for card in self.sent if card.attachment and card.attachment.digest == digest]

    @property
    def waiting(self) -> list[FileCard]:
        with self._lock:
            return [self._unsent[upload] for upload in self._in_box if upload in self._unsent]

    def sync(self, uploads: Sequence[str]) -> None:
        """Follow the message box, opening only what is new in it."""
        with self._lock:
            self._files.check_count(len(set(uploads)))
            before, self._in_box = self._in_box, list(dict.fromkeys(uploads))
            for upload in self._in_box:
                card = self._unsent.get(upload)
                if card is None or (card.broken and upload not in before):  # it may have expired
                    self._unsent[upload] = self._open(upload)

    def _open(self, upload: str, example: bool = False) -> FileCard:
        card = FileCard(Path(upload), example=example)
        card.open(self._files, self._passwords)
        return card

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

    def take_example(self, paths: Sequence[str]) -> list[FileCard]:
        """Like `take`, but leaves alone whatever is waiting in the box."""
        cards = [self._open(path, example=True) for path in paths]
        if problems := [card.problem for card in cards if card.problem]:
            raise InputError(" ".join(problems))
        self.sent += cards
        return cards

    def add(self, uploads: Sequence[str], example: bool = False) -> list[FileCard]:
        """For a tab with no message box. Returns the new cards, locked and broken ones too.

        An example that is asked for beside the visitor's own files counts as one of them.
        """
        with self._lock:
            example = example and all(card.example for card in self.sent)
            held = {str(card.upload) for card in self.sent}
            new = [upload for upload in dict.fromkeys(uploads) if upload not in held]
            self._files.check_count(len(held) + len(new))
            cards = [self._open(upload, example) for upload in new]
            if not (example or all(card.broken for card in cards)):
                self.sent = [card for card in self.sent if not card.example]
            self.sent += cards
            return cards

    def restore(self, files: Sequence[SentFile]) -> None:
        """Put a turn's files back in use. One may be lost, and no password is saved with them."""
        cards = [
            FileCard(Path(file.name), attachment=file, depth=depth, example=example)
            for file, depth, example in files
        ]
        for card in cards:
            card.open(self._files, self._passwords)
        self.sent = cards

    def check_unlocked(self) -> None:
        if locked := next((card for card in self.sent if card.locked), None):
            raise InputError(f"{locked.name} is locked: enter its password under Files.")

    def act(self, click: Click) -> None:
        """Apply a click or an entry from the files panel."""
        with self._lock:
            card = next((c for c in self.waiting + self.sent if c.id == click.id), None)
            if card is None:
                return
            value = click.value
            page = int(value) if value.isdecimal() and len(value) < 10 else 0
            match click.name:
                case "unlock" if card.locked:
                    self._unlock(card, value)
                case "pick":
                    card.pick(value)
                case "toggle":
                    card.toggle(page)
                case "show":
                    card.show_page(page)
                case "cancel-index":
                    card.cancel_indexing()
                case "resume-index" if card.index_cancelled:
                    card.indexing, card.index_cancelled = None, False
                case "remove" if card in self.sent:
                    self.sent = [each for each in self.in_use if each is not card]

    def _unlock(self, card: FileCard, password: str) -> None:
        card.open(self._files, self._passwords, password)
        if card.attachment and not card.locked:
            for same in self.cards_of(card.attachment.digest):  # sent in other turns too
                same.open(self._files, self._passwords)

    def thumbnail(self, attachment: Attachment, page: int = 1) -> str | None:
        if any(card.locked for card in self.cards_of(attachment.digest)):
            return None  # trying would mark it as one that can never be drawn

        def draw() -> Image.Image:
            media = self._files.open(attachment, self._passwords).media
            image = media.picture(page, _THUMBNAIL_PIXELS).copy()
            image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
            return image

        return self._previews.url((attachment.digest, page), draw)

    def large_page(
        self, attachment: Attachment, page: int, rotation: int = 0
    ) -> tuple[str, float] | None:
        """The address of a page that is large enough to read, and its width over its height."""
        try:
            media = self._files.open(attachment, self._passwords).media
            width, height = media.size(page)[:: -1 if rotation % 180 else 1]
        except VlmDemoError:
            return None
        url = self._previews.url(
            (attachment.digest, page, "large", rotation),
            lambda: media.picture(page, _LARGE_PIXELS).rotate(rotation, expand=True),
        )
        return (url, width / height) if url else None
