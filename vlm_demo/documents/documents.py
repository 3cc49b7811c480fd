"""The documents that have been read, found by the digest of their contents."""

import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from cachetools import LRUCache
from PIL import Image

from vlm_demo.documents import ocr
from vlm_demo.documents.contents import Contents
from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.search.cache import IndexCache
from vlm_demo.documents.search.indexing import Indexer, Indexing
from vlm_demo.documents.search.reranker import Reranker
from vlm_demo.documents.words import Word, is_centred_in
from vlm_demo.media.file import MediaFile
from vlm_demo.media.pdf.file import PdfFile

if TYPE_CHECKING:
    from vlm_demo.documents.search.ranking import PageIndex

_CONTENTS_BYTES = 256 * 2**20
_TOO_SHORT_TO_SEARCH = 4
_REMEMBERED_WORDS = 200_000
_PDF_PIXELS = 1_500_000
_PICTURE_PIXELS = 4_000_000


class Documents:
    """Thread-safe. Every method takes the opened file, which only its password can have given."""

    def __init__(self, cache: IndexCache | None = None, reranker: Reranker | None = None) -> None:
        self.cache = cache
        self.reranker = reranker
        self._lock = threading.Lock()
        self._busy: dict[str, Indexer] = {}  # work in progress must outlast the bounded cache
        self._forgotten: WeakSet[Indexer] = WeakSet()  # each lives until its page in hand is read
        self._indexers: LRUCache[str, Indexer] = LRUCache(
            _CONTENTS_BYTES, getsizeof=lambda each: min(each.contents.size(), _CONTENTS_BYTES)
        )
        self._scans: LRUCache[tuple[str, int], ocr.Scan] = LRUCache(_REMEMBERED_WORDS, _word_count)

    def index(self, media: MediaFile, digest: str, *, insist: bool = True) -> Indexing:
        """Start reading every page, or share the work that is under way. Returns at once.

        Without `insist`, OCR that its last caller cancelled is not taken up again.
        """
        if self.reranker and media.page_count > _TOO_SHORT_TO_SEARCH:
            self.reranker.start()
        indexer = self._indexer(media, digest)
        with self._lock:
            self._busy = {key: each for key, each in self._busy.items() if each.running}
            self._busy[digest] = indexer
            return indexer.join(media, insist)

    def contents(self, media: MediaFile, digest: str) -> Contents:
        return self._indexer(media, digest).contents

    def page_index(self, media: MediaFile, digest: str) -> "PageIndex":
        """A search over what has been read so far."""
        return self.contents(media, digest).page_index()

    def text(self, media: MediaFile, digest: str, page: int) -> PageText:
        """The page's text, after OCR if it needs that. Raises `OcrError` if OCR cannot run."""
        return self.contents(media, digest).read(media, page)

    def words(self, media: MediaFile, digest: str, page: int) -> list[Word]:
        """The words of a PDF page or a picture, with boxes in fractions of `media.picture(page)`.

        Raises `OcrError` if the page needs OCR, and that cannot run or read it.
        """
        text = self.text(media, digest, page)
        words: list[Word] = []
        if text.trusted_layer and isinstance(media, PdfFile):
            words = media.run("vlm_demo.documents.text_layer:words", page)
        if text.reason is None:
            return words
        if text.unread == "most" and not words:
            raise ocr.OcrError(ocr.unread_note(text.unread))
        scan = self._scan(digest, media, page, text)
        ordered = (word for row in scan.rows() for line in row for word in line.words)
        read = (Word(word.text, scan.on_page(word.box)) for word in ordered)
        return words + [w for w in read if not any(is_centred_in(w.box, x.box) for x in words)]

    def prune(self, max_age_s: float) -> None:
        """Delete saved indexes unused for that long, so that a file's text goes with the file."""
        if self.cache:
            self.cache.prune(max_age_s)

    def forget(self, digest: str) -> None:
        """Drop a file's text from memory and from disk, even while it is being read."""
        with self._lock:
            self._indexers.pop(digest, None)
            if indexer := self._busy.pop(digest, None):
                self._forgotten.add(indexer)
        self._erase(digest)

    def close(self) -> None:
        with self._lock:
            busy, self._busy = [*self._busy.values(), *self._forgotten], {}
        for indexer in busy:
            indexer.close()
        with self._lock:
            self._indexers.clear()
            self._scans.clear()

    def _indexer(self, media: MediaFile, digest: str) -> Indexer:
        cache = None if isinstance(media, PdfFile) and media.has_password else self.cache
        with self._lock:
            indexer = self._indexers.get(digest) or self._busy.get(digest)
            if indexer is None:
                contents = Contents(
                    media.page_count,
                    cache.load(digest) if cache else {},
                    partial(self._scan, digest),
                )
                indexer = Indexer(contents, partial(self._save, digest, contents, cache))
                self._indexers[digest] = indexer
            return indexer

    def _save(self, digest: str, contents: Contents, cache: IndexCache | None) -> None:
        if cache:
            cache.save(digest, contents.pages.copy())
        with self._lock:
            is_forgotten = any(each.contents is contents for each in self._forgotten)
            if digest in self._busy:
                self._indexers[digest] = self._busy[digest]  # counts its size anew
        if is_forgotten:  # asked only now, since `forget` may come in the middle of a save
            self._erase(digest)

    def _erase(self, digest: str) -> None:
        with self._lock:
            for key in [key for key in self._scans if key[0] == digest]:
                del self._scans[key]
        for path in self.cache.saved() if self.cache else ():
            if path.stem == digest:
                with suppress(OSError):
                    path.unlink()

    def _scan(self, digest: str, media: MediaFile, page: int, text: PageText) -> ocr.Scan:
        with self._lock:
            scan = self._scans.get((digest, page))
        if scan is None:
            scan = ocr.read_page(self._unsaid(media, page, text))
            with self._lock:
                self._scans[digest, page] = scan
        return scan

    @staticmethod
    def _unsaid(media: MediaFile, page: int, text: PageText) -> Image.Image:
        """The page without the text that it is known to show, which an earlier OCR's is not."""
        if not isinstance(media, PdfFile):
            return ocr.page_picture(media, page, _PICTURE_PIXELS)
        picture = ocr.page_picture(media, page, _PDF_PIXELS)
        if not text.trusted_layer:
            return picture
        if media.run("vlm_demo.documents.layout.sheets:survey_layer", page).hidden:
            return picture
        words = media.run("vlm_demo.documents.text_layer:words", page)
        return ocr.without(picture, (word.box for word in words))


def _word_count(scan: ocr.Scan) -> int:
    return 1 + sum(len(line.words) for line in scan.lines)
