"""Users' files: checked once on the way in, then found by digest."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cachetools import LRUCache, cached
from PIL import Image

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Attachment, Message, cache_key
from vlm_demo.media.disk import FileStore
from vlm_demo.media.file import Frame, MediaFile
from vlm_demo.media.page_ranges import parse_pages
from vlm_demo.media.reader import MediaReader

_CACHE_BYTES = 256 * 2**20
TRIAL_PIXELS = 256 * 256


@dataclass(frozen=True)
class OpenFile:
    """An attachment whose password has been checked. Follow-ups reuse its decoded pictures."""

    attachment: Attachment
    key: str  # for whatever is cached of it, which only its owner may reuse
    media: MediaFile
    decoded: Callable[..., list[Frame]]

    @property
    def pages(self) -> Sequence[int]:
        """Those that the user picked, or else all."""
        return self.attachment.pages or range(1, self.attachment.page_count + 1)

    def picture(self, page: int, max_pixels: int) -> Image.Image:
        return self.decoded(self, max_pixels, page=page)[0].image

    def frames(self, count: int, max_pixels: int) -> list[Frame]:
        return self.decoded(self, max_pixels, count=count)


class Files:
    def __init__(self, store: FileStore, limits: Limits, reader: MediaReader | None = None) -> None:
        self.store = store
        self.limits = limits
        self._reader = reader or MediaReader(limits)
        self._lock = threading.Lock()
        self._pictures: LRUCache[Any, list[Frame]] = LRUCache(_CACHE_BYTES, getsizeof=_bytes)
        self._decoded = cached(self._pictures, _key, self._lock)(_decode)

    def apart(self) -> "Files":
        """For files that are used once: it shares the PDF workers, and copies nothing."""
        return Files(FileStore(None), self.limits, self._reader)

    def attach_unread(self, path: Path, name: str, password: str | None = None) -> Attachment:
        """Checks the file against the limits, and decodes none of it."""
        media = self._reader.open(path, name, password)
        return Attachment(self.store.add(path, name), name, media.kind, media.page_count)

    def attach(self, path: Path, name: str, password: str | None = None) -> Attachment:
        media = self._reader.open(path, name, password)
        if media.kind != "pdf":
            media.picture(1, TRIAL_PIXELS)  # a sound header says nothing of a cut-off body
        return Attachment(self.store.add(path, name), name, media.kind, media.page_count)

    def attach_all(
        self, paths: Sequence[Path], pages: str | None = None, password: str | None = None
    ) -> tuple[Attachment, ...]:
        """Attach local files, with one page range and one password for all that take them."""
        self.check_count(len(paths))
        names = [path.name for path in paths]
        attachments = [
            self.attach(path, name if name and names.count(name) == 1 else str(path), password)
            for path, name in zip(paths, names, strict=True)
        ]
        if pages is None:
            return tuple(attachments)
        if not attachments:
            raise InputError(f"Pages {pages} were asked for, but no file was given.")
        # With no document among the files, the range is checked against the pictures instead.
        paged = [a for a in attachments if a.kind == "pdf" or a.page_count > 1] or attachments
        return tuple(pick_pages(a, pages) if a in paged else a for a in attachments)

    def question(
        self, text: str, paths: Sequence[Path], pages: str | None, password: str | None
    ) -> tuple[Message, dict[str, str]]:
        """With the passwords by digest, apart so that nothing which saves a message leaks them."""
        files = self.attach_all(paths, pages, password)
        passwords = {file.digest: password for file in files if password and file.kind == "pdf"}
        return Message("user", text, files), passwords

    def check_count(self, count: int) -> None:
        if count > self.limits.files:
            raise InputError(f"{count} files is over the limit of {self.limits.files} a message.")

    def open(self, attachment: Attachment, passwords: Mapping[str, str]) -> OpenFile:
        path = self.store.path(attachment.digest, attachment.name)
        media = self._reader.open(path, attachment.name, passwords.get(attachment.digest))
        return OpenFile(attachment, cache_key(attachment.digest, passwords), media, self._decoded)

    def forget_pictures(self, digests: Collection[str]) -> None:
        """Frees what was decoded from these files. Whoever still needs it decodes it again."""
        with self._lock:
            for key in [key for key in self._pictures if key[0] in digests]:
                del self._pictures[key]

    def close(self) -> None:
        self._reader.close()


def pick_pages(attachment: Attachment, pages: str) -> Attachment:
    if attachment.kind == "video":
        raise InputError(f"{attachment.name} is a video, which has no pages to pick.")
    return replace(attachment, pages=parse_pages(pages, attachment.page_count, attachment.name))


def _decode(file: OpenFile, max_pixels: int, page: int = 0, count: int = 0) -> list[Frame]:
    if not page:
        return file.media.frames(count, max_pixels)
    return [Frame(0.0, file.media.picture(page, max_pixels))]


def _key(file: OpenFile, max_pixels: int, page: int = 0, count: int = 0) -> tuple[object, ...]:
    return file.attachment.digest, file.key, max_pixels, page, count


def _bytes(frames: list[Frame]) -> int:
    return sum(frame.image.width * frame.image.height * 4 for frame in frames)
