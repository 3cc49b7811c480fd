"""One visitor's files on one tab: those waiting in the message box, and those already sent."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Attachment
from vlm_demo.tasks.files import Files
from vlm_demo.ui.cards import FileCard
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
        self._waiting: dict[str, FileCard] = {}
        self.sent: list[FileCard] = []

    @property
    def waiting(self) -> list[FileCard]:
        return list(self._waiting.values())

    def sync(self, uploads: Sequence[str]) -> None:
        """Follow the message box, opening only what is new in it."""
        with self._lock:
            cards = {upload: self._waiting.get(upload) for upload in uploads}
            self._files.check_count(len(cards))
            self._waiting = {path: card or self._open(path) for path, card in cards.items()}

    def _open(self, upload: str) -> FileCard:
        card = FileCard(Path(upload))
        card.open(self._files, self._passwords)
        return card

    def take(self, uploads: Sequence[str]) -> list[FileCard]:
        """Hand over the box's files, or raise with the problems and drop the broken ones."""
        with self._lock:
            self.sync(uploads)
            cards = self.waiting
            if problems := [_refusal(card) for card in cards if card.problem]:
                broken = [path for path, card in self._waiting.items() if card.broken]
                self._waiting = {p: card for p, card in self._waiting.items() if p not in broken}
                raise BrokenFilesError(" ".join(problems), broken)
            self._waiting = {}
            self.sent += cards
            return cards

    def take_example(self, paths: Sequence[str]) -> list[FileCard]:
        """Like `take`, but leaves alone whatever is waiting in the box."""
        cards = [self._open(path) for path in paths]
        if problems := [card.problem for card in cards if card.problem]:
            raise InputError(" ".join(problems))
        self.sent += cards
        return cards

    def act(self, action: dict[str, Any]) -> None:
        """Apply a click or an entry from the files panel."""
        with self._lock:
            card = next((c for c in self.waiting + self.sent if c.id == action.get("id")), None)
            if card is None:
                return
            value = str(action.get("value", ""))
            page = int(value) if value.isdecimal() and len(value) < 10 else 0
            match action.get("action"):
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


def _refusal(card: FileCard) -> str:
    return f"{card.problem} Enter it under Files." if card.locked else card.problem
