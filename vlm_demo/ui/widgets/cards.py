"""The files that a visitor has added: their state, and the page picks made on them."""

import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from vlm_demo.core.errors import InputError, PasswordError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.contents import Indexing
from vlm_demo.media.file import check_file_size
from vlm_demo.prompt.files import Files, pick_pages
from vlm_demo.tasks.conversation import SentFile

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
    depth: int = 0  # of the turn that brought it
    example: bool = False  # it gives way to the visitor's own files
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


def sent_files(cards: Iterable[FileCard]) -> tuple[SentFile, ...]:
    """The files as they are now, for a turn to keep."""
    return tuple(SentFile(c.attachment, c.depth, c.example) for c in cards if c.attachment)
