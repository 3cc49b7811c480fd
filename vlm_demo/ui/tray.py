"""One visitor's files on one tab: those waiting in the message box, and those already sent."""

import threading
from collections.abc import Sequence
from pathlib import Path

from cachetools import LRUCache
from PIL import Image

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Attachment
from vlm_demo.tasks.files import Files
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.controls import Action
from vlm_demo.ui.previews import Previews

_THUMBNAIL_PIXELS = 90_000
_THUMBNAIL_SIDE = 640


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

    @property
    def waiting(self) -> list[FileCard]:
        with self._lock:
            return [self._unsent[upload] for upload in self._in_box if upload in self._unsent]

    def sync(self, uploads: Sequence[str]) -> None:
        """Follow the message box, opening only what is new in it."""
        with self._lock:
            self._files.check_count(len(set(uploads)))
            self._in_box = list(dict.fromkeys(uploads))
            for upload in self._in_box:
                self._unsent[upload] = self._unsent.get(upload) or self._open(upload)

    def _open(self, upload: str) -> FileCard:
        card = FileCard(Path(upload))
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
            return cards

    def take_example(self, paths: Sequence[str]) -> list[FileCard]:
        """Like `take`, but leaves alone whatever is waiting in the box."""
        cards = [self._open(path) for path in paths]
        if problems := [card.problem for card in cards if card.problem]:
            raise InputError(" ".join(problems))
        self.sent += cards
        return cards

    def attachments(self, cards: Sequence[FileCard]) -> tuple[Attachment, ...]:
        """With the pages now picked, and without the files that have been removed."""
        return tuple(card.attachment for card in cards if card.attachment and card in self.sent)

    def act(self, action: Action) -> None:
        """Apply a click or an entry from the files panel."""
        with self._lock:
            card = next((c for c in self.waiting + self.sent if c.id == action.id), None)
            if card is None:
                return
            value = action.value
            page = int(value) if value.isdecimal() and len(value) < 10 else 0
            match action.name:
                case "unlock" if card.locked:
                    card.open(self._files, self._passwords, value)
                case "pick":
                    card.pick(value)
                case "toggle":
                    card.toggle(page)
                case "show":
                    card.show_page(page)
                case "remove" if card in self.sent:
                    self.sent.remove(card)

    def thumbnail(self, attachment: Attachment, page: int = 1) -> str | None:
        def draw() -> Image.Image:
            media = self._files.open(attachment, self._passwords).media
            image = media.picture(page, _THUMBNAIL_PIXELS).copy()
            image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
            return image

        return self._previews.url((attachment.digest, page), draw)
