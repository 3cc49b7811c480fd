"""The files that a visitor has added: their state, and the page picks made on them."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, Self, TypeVar

from vlm_demo.core.errors import InputError, PasswordError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.search.indexing import Indexing
from vlm_demo.media.refusals import check_file_size
from vlm_demo.prompt.files import Files, pick_pages

WINDOW = 12  # thumbnails shown at a time, so that a long PDF costs no more than a short one

# What page.js uploads in place of a file that is over the limit.
_STAND_IN = re.compile(rb"vlm-demo: not uploaded, (\d+) bytes")


@dataclass
class FileCard:
    """Holds an attachment, or is locked, or is broken; `problem` is the sentence to show.

    A saved file has its attachment even while it is locked.
    """

    upload: Path
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    attachment: Attachment | None = None
    example: bool = False  # it gives way to the visitor's own files
    locked: bool = False
    problem: str = ""
    refused_pages: str = ""  # stays in the field, to be corrected
    first_shown: int = 1
    indexing: Indexing | None = None
    index_cancelled: bool = False

    @classmethod
    def of(cls, saved: Attachment, example: bool) -> Self:
        return cls(Path(saved.name), attachment=saved, example=example)

    @property
    def name(self) -> str:
        return self.upload.name

    @property
    def broken(self) -> bool:
        return self.attachment is None and not self.locked

    def open(self, files: Files, passwords: dict[str, str], password: str | None = None) -> None:
        self.locked, self.problem = False, ""
        try:
            if self.attachment:
                digest = self.attachment.digest
                files.open(self.attachment, {digest: password} if password else passwords)
            else:
                self._check_size_in_browser(files)
                self.attachment = files.attach(self.upload, self.name, password)
        except VlmDemoError as error:
            self.locked, self.problem = isinstance(error, PasswordError), str(error)
        else:
            if password:
                passwords[self.attachment.digest] = password

    def _check_size_in_browser(self, files: Files) -> None:
        with suppress(OSError), self.upload.open("rb") as file:
            if stand_in := _STAND_IN.fullmatch(file.read(64)):
                check_file_size(self.name, int(stand_in[1]), files.limits)

    def pick(self, pages: str) -> None:
        if self.attachment is None:
            return
        self.problem = self.refused_pages = ""
        if not pages.strip():
            self.attachment = replace(self.attachment, pages=None)
            return
        try:
            self.attachment = pick_pages(self.attachment, pages)
        except InputError as error:
            self.problem, self.refused_pages = str(error), pages
        else:
            self.show_page((self.attachment.pages or (1,))[0])

    def cancel_indexing(self) -> None:
        if self.indexing and not self.indexing.finished:
            self.indexing.cancel()
            self.index_cancelled = True

    def toggle(self, page: int) -> None:
        if self.attachment and 1 <= page <= self.attachment.page_count:
            pages = tuple(sorted(set(self.attachment.pages or ()) ^ {page}))
            self.attachment = replace(self.attachment, pages=pages or None)
            self.problem = self.refused_pages = ""

    def show_page(self, page: int) -> None:
        if self.attachment and 1 <= page <= self.attachment.page_count:
            self.first_shown = page - (page - 1) % WINDOW


class _HasCards(Protocol):
    cards: list[FileCard]


Turn = TypeVar("Turn", bound=_HasCards)


def without_example(turns: Sequence[Turn], coming: Sequence[FileCard]) -> list[Turn]:
    """The turns that belong in a prompt. An example, and all that was said about it, is left
    out once the visitor brings a file, in one of `turns` or with the question that is `coming`."""
    added = [*(turn.cards for turn in turns), coming]
    if not any(card.example for cards in added for card in cards):
        return list(turns)
    own = (index for index, cards in enumerate(added) if any(not card.example for card in cards))
    return list(turns[next(own, 0) :])
