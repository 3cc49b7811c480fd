"""The text of one document as far as it has been read, and reading the rest in the background."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from cachetools import LRUCache

from vlm_demo.core.errors import InputError, first_line
from vlm_demo.documents import ocr
from vlm_demo.documents.page_text import PageText
from vlm_demo.media.file import MediaFile, Word
from vlm_demo.media.geometry import is_centred_in

if TYPE_CHECKING:
    from vlm_demo.documents.search.ranking import PageIndex

Pages = Mapping[int, PageText]
Vectors = dict[str, bytes]  # of passages, by a digest of the embedder's name and the text

# Bytes of memory. A character's includes its share of the search index.
_A_DOCUMENT, _A_PAGE, _A_WORD, _A_CHARACTER = 200_000, 500, 300, 20
_REMEMBERED_WORDS = 200_000
_PDF_PIXELS, _PICTURE_PIXELS = 1_500_000, 4_000_000
_WORTH_A_SECOND_WORKER = 50  # pages; starting one takes as long as reading half as many
_WORTH_EVERY_CORE = 5  # scanned pages; fewer are read one at a time, each on all cores
_SAVE_EVERY_S = 5
_LONGEST_PAUSE_S = 5  # before a scanned page, while a model is answering on the same cores
_MOST_FAILURES_IN_A_ROW = 5  # each may have cost the whole time limit of a page


class Indexing:
    """One caller's interest in a document's index. The work goes on while anyone has one."""

    def __init__(self, contents: "Contents", insists: bool) -> None:
        self.contents = contents
        self.insists = insists  # otherwise it gives way to somebody's cancelling
        self.ended = threading.Event()

    @property
    def status(self) -> str:
        """Such as "Indexing page 40 of 160"; once finished, how much can be searched."""
        return self.contents.summary() if self.finished else self.contents.progress()

    @property
    def finished(self) -> bool:
        """Done, failed or cancelled."""
        return self.ended.is_set()

    def wait(self, seconds: float | None = None) -> bool:
        return self.ended.wait(seconds)

    def cancel(self) -> None:
        """Never blocks. What has been read stays searchable."""
        self.contents.leave(self)


class Contents:
    """Shared between threads. It holds no file, and so no password."""

    def __init__(self, page_count: int, is_answering: Callable[[], bool]) -> None:
        self.page_count = page_count
        self.pages: dict[int, PageText] = {}
        self.vectors: Vectors = {}
        self.unreadable: set[int] = set()
        self.problem = ""  # why indexing ended early, if it was not cancelled
        self._lock, self._building, self._saving = (threading.Lock() for _ in range(3))
        self._scans: LRUCache[int, ocr.Scan] = LRUCache(_REMEMBERED_WORDS, _word_count)
        self._scanning: WeakValueDictionary[int, threading.Lock] = WeakValueDictionary()
        self._index: tuple[Pages, PageIndex] | None = None
        self._save: Callable[[Pages, Vectors], None] | None = None
        self._callers: set[Indexing] = set()
        self._thread: threading.Thread | None = None
        self._ocr_declined = self._interrupted = False
        self._is_answering = is_answering
        self._saved_at = self._ocr_began = time.monotonic()
        self._scans_to_read = 0  # when OCR began

    def keep_with(
        self, save: Callable[[Pages, Vectors], None], saved: Pages, vectors: Vectors
    ) -> None:
        self._save, self.vectors = save, vectors
        self.pages = {page: text for page, text in saved.items() if 1 <= page <= self.page_count}

    def store(self, *, if_due: bool = False) -> None:
        with self._saving:
            if self._save and not (if_due and time.monotonic() - self._saved_at < _SAVE_EVERY_S):
                self._save(self.pages.copy(), self.vectors.copy())
                self._saved_at = time.monotonic()

    def stop_saving(self) -> None:
        with self._saving:
            self._save = None

    def survey(self, media: MediaFile, page: int) -> PageText:
        """The page as it is known without further OCR."""
        if page not in self.pages:
            self.pages.setdefault(page, PageText.surveyed(media.survey(page)))
        return self.pages[page]

    def read(self, media: MediaFile, page: int) -> PageText:
        """The page's text, after OCR if it needs that. Raises `OcrError` if OCR cannot run."""
        text = self.survey(media, page)
        if text.awaits_ocr:
            text = self.pages[page] = text.with_ocr(self._scan(media, page))
        self.unreadable.discard(page)
        return text

    def words(self, media: MediaFile, page: int) -> list[Word]:
        """With boxes in fractions of the page. Raises `OcrError` if OCR cannot run or read it."""
        text = self.read(media, page)
        words = media.words(page) if text.trusted_layer else []
        if text.reason is None:
            return words
        if text.unread == "most" and not words:
            raise ocr.OcrError(ocr.unread_note(text.unread))
        scan = self._scan(media, page)
        ordered = (word for row in scan.rows() for line in row for word in line.words)
        read = (Word(word.text, scan.on_page(word.box)) for word in ordered)
        return words + [w for w in read if not any(is_centred_in(w.box, x.box) for x in words)]

    def page_index(self) -> "PageIndex":
        """A search over what has been read so far."""
        from vlm_demo.documents.search.ranking import PageIndex  # loads bm25s

        with self._building:
            pages = self.pages.copy()
            if self._index is None or self._index[0] != pages:
                self._index = pages, PageIndex(pages, self.page_count, self.vectors)
            return self._index[1]

    @property
    def complete(self) -> bool:
        return not (self._unsurveyed() or self._awaiting_ocr())

    @property
    def running(self) -> bool:
        return self._thread is not None

    @property
    def scans_go_on(self) -> bool:
        """Only OCR is left, and it goes on whether or not a question waits for it."""
        return any(each.insists for each in self._callers.copy()) and not self._unsurveyed()

    def unread(self) -> list[int]:
        return sorted({*self._unsurveyed(), *self._awaiting_ocr(), *self.unreadable.copy()})

    def progress(self) -> str:
        count, left, scans = self.page_count, len(self._unsurveyed()), len(self._awaiting_ocr())
        if left or not scans:
            return f"Indexing page {min(count - left + 1, count)} of {count}"
        count = sum(text.reason is not None for text in self.pages.copy().values())
        done = self._scans_to_read - scans
        minutes = (time.monotonic() - self._ocr_began) / max(1, done) * scans / 60
        is_known = done >= _WORTH_EVERY_CORE and minutes >= 1
        time_left = f" (about {minutes:.0f} min left)" * is_known
        return f"Indexing scanned page {count - scans + 1} of {count}{time_left}"

    def summary(self) -> str:
        count, unread = self.page_count, len(self.unread())
        if not unread:
            return f"Indexed {count} {'page' if count == 1 else 'pages'}"
        return f"Indexed {count - unread} of {count} pages. {self.problem}".rstrip(". ")

    def size(self) -> float:
        pages = sum(_A_PAGE + _A_CHARACTER * len(text.text) for text in self.pages.copy().values())
        return _A_DOCUMENT + pages + _A_WORD * self._scans.currsize

    def index(self, media: MediaFile, insists: bool) -> Indexing:
        caller = Indexing(self, insists)
        with self._lock:
            self._ocr_declined &= not insists
            if self.complete:
                caller.ended.set()
            else:
                self._callers.add(caller)
                self._thread = self._thread or _in_background(self._read_all, media)
        return caller

    def leave(self, caller: Indexing) -> None:
        with self._lock:
            if {each for each in self._callers if each.insists} == {caller}:
                self._ocr_declined = True
            self._callers.discard(caller)
        caller.ended.set()

    def close(self) -> None:
        """Wait for the page in hand: a process that exits in the middle of OCR can crash."""
        for caller in self._callers.copy():
            caller.cancel()
        if thread := self._thread:
            thread.join()

    def _unsurveyed(self) -> list[int]:
        pages = range(1, self.page_count + 1)
        return [page for page in pages if page not in self.pages and page not in self.unreadable]

    def _awaiting_ocr(self) -> list[int]:
        """Pages with nothing to search come before those that have a little."""
        pages = self.pages.copy()
        waiting = [n for n, text in pages.items() if text.awaits_ocr and n not in self.unreadable]
        return sorted(waiting, key=lambda page: (bool(pages[page].trusted_layer), page))

    def _scan(self, media: MediaFile, page: int) -> ocr.Scan:
        """OCR of the page without the text that it is known to show, which an old OCR's is not."""
        with self._lock:
            scanning = self._scanning.setdefault(page, threading.Lock())
        with scanning:  # whoever comes second waits for the first
            with self._lock:
                scan = self._scans.get(page)
            if scan is None:
                pixels = _PDF_PIXELS if media.kind == "pdf" else _PICTURE_PIXELS
                picture, text = ocr.page_picture(media, page, pixels), self.pages[page]
                if text.trusted_layer and not text.is_scan_layer:
                    picture = ocr.without(picture, (word.box for word in media.words(page)))
                scan = ocr.read_page(picture)
                with self._lock:
                    self._scans[page] = scan
        return scan

    def _read_all(self, media: MediaFile) -> None:
        """Text layers first, since they take milliseconds, and then OCR."""
        while True:
            self.problem, self._interrupted = "", False
            pages = self._unsurveyed()
            threads = 2 if len(pages) >= _WORTH_A_SECOND_WORKER else 1
            self._share(partial(self.survey, media), pages, threads)
            scans = self._awaiting_ocr()
            self._ocr_began, self._scans_to_read = time.monotonic(), len(scans)
            threads = ocr.pages_at_once() if len(scans) >= _WORTH_EVERY_CORE else 1
            self._share(partial(self._read_in_turn, media, threads), scans, threads)
            self.store()
            with self._lock:
                if not (self._interrupted and self._is_wanted()):  # or somebody came meanwhile
                    while self._callers:
                        self._callers.pop().ended.set()
                    self._thread = None
                    return

    def _read_in_turn(self, media: MediaFile, threads: int, page: int) -> None:
        """The pause has a limit, so that a server that is always answering still gets on."""
        until = time.monotonic() + _LONGEST_PAUSE_S
        while self._is_answering() and self._is_wanted() and time.monotonic() < until:
            time.sleep(0.1)
        with ocr.side_by_side() if threads > 1 else nullcontext():
            self.read(media, page)

    def _share(self, read: Callable[[int], object], pages: list[int], threads: int) -> None:
        rest = iter(pages)  # each thread takes the next page
        for thread in [_in_background(self._visit, read, rest) for _ in range(threads)]:
            thread.join()

    def _visit(self, read: Callable[[int], object], pages: Iterator[int]) -> None:
        failures = 0
        for page in pages:
            if not self._is_wanted():
                self._interrupted = True
            if self._interrupted or self.problem:
                return
            try:
                read(page)
                failures = 0
            except Exception as error:  # whoever waits must hear of it, and can still search
                failures += 1
                if isinstance(error, InputError):
                    self.unreadable.add(page)
                if failures == _MOST_FAILURES_IN_A_ROW or not isinstance(error, InputError):
                    self.problem = f"{first_line(error)}."
            self.store(if_due=True)

    def _is_wanted(self) -> bool:
        return bool(self._callers) and not (self._ocr_declined and not self._unsurveyed())


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="vlm-demo-index", daemon=True)
    thread.start()
    return thread


def _word_count(scan: ocr.Scan) -> int:
    return 1 + sum(len(line.words) for line in scan.lines)
