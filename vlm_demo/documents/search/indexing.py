"""Reading every page of a document in the background, once for all who want it."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from vlm_demo.core.errors import InputError, first_line
from vlm_demo.documents.contents import Contents
from vlm_demo.media.file import MediaFile

_SAVE_EVERY_S = 20
_MOST_FAILURES_IN_A_ROW = 5  # each may have cost the whole time limit of a page


class Indexing:
    """One caller's interest in a document's index. The work goes on while anyone has one."""

    def __init__(self, indexer: "Indexer", insists: bool) -> None:
        self._indexer = indexer
        self.insists = insists  # otherwise it gives way to somebody's cancelling
        self._ended = threading.Event()

    @property
    def status(self) -> str:
        """Such as "Indexing page 40 of 160"; once finished, how much can be searched."""
        return self._indexer.contents.summary() if self.finished else self._indexer.status

    @property
    def finished(self) -> bool:
        """Done, failed or cancelled."""
        return self._ended.is_set()

    def wait(self, seconds: float | None = None) -> bool:
        return self._ended.wait(seconds)

    def cancel(self) -> None:
        """Never blocks. What has been read stays searchable."""
        self._indexer.leave(self)
        self._ended.set()


class Indexer:
    """Text layers first, since they take milliseconds, and then OCR."""

    def __init__(self, contents: Contents, save: Callable[[], None]) -> None:
        self.contents = contents
        self.status = f"Indexing page 1 of {contents.page_count}"
        self._save = save
        self._lock = threading.Lock()
        self._callers: set[Indexing] = set()
        self._thread: threading.Thread | None = None
        self._ocr_declined = False

    @property
    def running(self) -> bool:
        return self._thread is not None

    def join(self, media: MediaFile, insists: bool) -> Indexing:
        caller = Indexing(self, insists)
        with self._lock:
            self._ocr_declined &= not insists
            if self.contents.complete:
                caller._ended.set()
                return caller
            self._callers.add(caller)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, args=(media,), name="vlm-demo-index", daemon=True
                )
                self._thread.start()
        return caller

    def leave(self, caller: Indexing) -> None:
        with self._lock:
            if caller in self._callers:
                self._callers.remove(caller)
                if caller.insists and not any(other.insists for other in self._callers):
                    self._ocr_declined = True

    def close(self) -> None:
        """Wait for the page in hand: a process that exits in the middle of OCR can crash."""
        with self._lock:
            thread, callers = self._thread, list(self._callers)
        for caller in callers:
            caller.cancel()
        if thread:
            thread.join()

    def _run(self, media: MediaFile) -> None:
        while True:
            self.contents.problem = ""
            interrupted = False
            try:
                interrupted = self._work(media)
            except Exception as error:  # whoever waits must hear of it, and can still search
                self.contents.problem = f"{first_line(error)}."
            self._save()
            with self._lock:
                if interrupted and self._is_wanted():
                    continue  # somebody came while it was stopping
                for caller in self._callers:
                    caller._ended.set()
                self._callers.clear()
                self._thread = None
                return

    def _is_wanted(self) -> bool:
        return bool(self._callers) and not (self._ocr_declined and not self.contents.unsurveyed())

    def _work(self, media: MediaFile) -> bool:
        """Whether it stopped because nobody wants the rest."""
        saved_at, failures = time.monotonic(), 0
        for page, status, read in self._steps(media):
            if not self._callers or (self._ocr_declined and page in self.contents.pages):
                return True
            self.status = status
            try:
                read()
                failures = 0
            except InputError:
                self.contents.unreadable.add(page)
                failures += 1
                if failures == _MOST_FAILURES_IN_A_ROW:
                    raise
            if time.monotonic() - saved_at > _SAVE_EVERY_S:
                self._save()
                saved_at = time.monotonic()
        return False

    def _steps(self, media: MediaFile) -> Iterator[tuple[int, str, Callable[[], object]]]:
        contents = self.contents
        for page in contents.unsurveyed():
            status = f"Indexing page {page} of {contents.page_count}"
            yield page, status, partial(contents.survey, media, page)
        scans = contents.awaiting_ocr()
        for count, page in enumerate(scans, 1):
            status = f"Indexing scanned page {count} of {len(scans)}"
            yield page, status, partial(contents.read, media, page)
