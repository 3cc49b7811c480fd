"""The documents that have been read, in memory and on disk, found by the digest of each."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakSet

from pydantic import BaseModel

from vlm_demo.documents.contents import Contents, Indexing, Pages, Vectors
from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.search.matcher import Matcher
from vlm_demo.media.disk import delete_if_unused, finish, partial_file
from vlm_demo.media.file import MediaFile, Word

_MOST_BYTES = 256 * 2**20
_TOO_SHORT_TO_SEARCH = 4
_FORMAT = 4  # raise it whenever a page would be read differently
_KEEP_S, _PRUNE_EVERY_S = 7 * 24 * 3600, 3600


class _Saved(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    format: int
    pages: dict[int, PageText]
    vectors: Vectors = {}


class IndexCache:
    """Never raises: what cannot be loaded is read again, and what cannot be saved is not."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pruned_at = -math.inf

    def load(self, digest: str) -> tuple[Pages, Vectors]:
        if time.monotonic() - self._pruned_at > _PRUNE_EVERY_S:
            self._pruned_at = time.monotonic()
            self.prune(_KEEP_S)
        path = self._folder / f"{digest}.json"
        try:
            saved = _Saved.model_validate_json(path.read_bytes())
        except (OSError, ValueError):
            return {}, {}
        with suppress(OSError):
            os.utime(path)  # use puts off expiry
        return (saved.pages, saved.vectors) if saved.format == _FORMAT else ({}, {})

    def save(self, digest: str, pages: Pages, vectors: Vectors) -> None:
        with suppress(OSError, ValueError), partial_file(self._folder) as file:
            saved = _Saved(format=_FORMAT, pages=dict(pages), vectors=vectors)
            file.write(saved.model_dump_json().encode())
            finish(file, self._folder / f"{digest}.json")

    def delete(self, digest: str) -> None:
        with suppress(OSError):
            (self._folder / f"{digest}.json").unlink()

    def saved(self) -> list[Path]:
        return [*self._folder.glob("*.json"), *self._folder.glob("*.partial*")]

    def prune(self, max_age_s: float, is_kept: Callable[[str], bool] = lambda _: False) -> None:
        for path in self.saved():
            with suppress(OSError):
                if is_kept(path.stem.partition("-")[0]):
                    os.utime(path)  # as if used, so that it lasts in a command's pruning too
            delete_if_unused(path, max_age_s)


class Documents:
    """Thread-safe. Every method takes the opened file, which only its password can have given."""

    def __init__(
        self,
        cache: IndexCache | None = None,
        matcher: Matcher | None = None,
        is_answering: Callable[[], bool] = lambda: False,
    ) -> None:
        """OCR gives way while `is_answering`."""
        self.is_answering = is_answering
        self.cache = cache
        self.matcher = matcher or Matcher()
        self._lock = threading.RLock()
        self._known: dict[str, Contents] = {}  # the least recently used first
        self._alive: WeakSet[Contents] = WeakSet()  # a forgotten one may still be reading a page

    def contents(self, media: MediaFile, digest: str) -> Contents:
        with self._lock:
            contents = self._known.pop(digest, None)
            if contents is None:
                self._make_room()
                contents = Contents(media.page_count, self.is_answering)
                if self.cache and not media.has_password:
                    contents.keep_with(partial(self.cache.save, digest), *self.cache.load(digest))
                self._alive.add(contents)
            self._known[digest] = contents
            return contents

    def index(self, media: MediaFile, digest: str, *, insist: bool = True) -> Indexing:
        """Start reading every page, or share the work that is under way. Returns at once.

        Without `insist`, OCR that its last caller cancelled is not taken up again.
        """
        if media.page_count > _TOO_SHORT_TO_SEARCH:
            self.matcher.start()
        with self._lock:
            return self.contents(media, digest).index(media, insist)

    def text(self, media: MediaFile, digest: str, page: int) -> PageText:
        return self.contents(media, digest).read(media, page)

    def words(self, media: MediaFile, digest: str, page: int) -> list[Word]:
        return self.contents(media, digest).words(media, page)

    def prune(self, max_age_s: float, is_kept: Callable[[str], bool] = lambda _: False) -> None:
        """Delete saved indexes unused for that long, unless the file of that digest `is_kept`."""
        if self.cache:
            self.cache.prune(max_age_s, is_kept)

    def release(self, digest: str) -> None:
        """Drop a file's text from memory. What was saved of it stays."""
        with self._lock:
            if digest in self._known and not self._known[digest].running:
                del self._known[digest]

    def forget(self, digest: str) -> None:
        """Drop a file's text from memory and from disk, even while it is being read."""
        with self._lock:
            if contents := self._known.pop(digest, None):
                contents.stop_saving()
            if self.cache:
                self.cache.delete(digest)

    def close(self) -> None:
        with self._lock:
            alive, self._known = list(self._alive), {}
        for contents in alive:
            contents.close()

    def _make_room(self) -> None:
        idle = {digest: each.size() for digest, each in self._known.items() if not each.running}
        excess = sum(idle.values()) - _MOST_BYTES
        for digest, size in idle.items():
            if excess > 0:
                del self._known[digest]
                excess -= size
