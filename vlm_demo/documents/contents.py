"""The text of one document, as far as it has been read."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from vlm_demo.documents.ocr import Scan
from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.text_quality import survey_page
from vlm_demo.media.file import MediaFile

if TYPE_CHECKING:
    from vlm_demo.documents.search.ranking import PageIndex

_BYTES_A_PAGE = 500
_BYTES_A_CHARACTER = 20  # with its share of the search index


class Contents:
    """Shared between threads. It holds no file, and so no password."""

    def __init__(
        self,
        page_count: int,
        pages: dict[int, PageText],
        ocr: Callable[[MediaFile, int, PageText], Scan],
    ) -> None:
        self.page_count = page_count
        self.pages = {page: text for page, text in pages.items() if 1 <= page <= page_count}
        self.unreadable: set[int] = set()
        self.problem = ""  # why indexing ended early, if it was not cancelled
        self._ocr = ocr
        self._building = threading.Lock()
        self._index: tuple[dict[int, PageText], PageIndex] | None = None

    def survey(self, media: MediaFile, page: int) -> PageText:
        """The page as it is known without further OCR."""
        if page not in self.pages:
            self.pages.setdefault(page, PageText.surveyed(survey_page(media, page)))
        return self.pages[page]

    def read(self, media: MediaFile, page: int) -> PageText:
        text = self.survey(media, page)
        if text.awaits_ocr:
            text = self.pages[page] = text.with_ocr(self._ocr(media, page, text))
        self.unreadable.discard(page)
        return text

    def page_index(self) -> "PageIndex":
        from vlm_demo.documents.search.ranking import PageIndex  # loads numpy

        with self._building:
            pages = self.pages.copy()
            if self._index is None or self._index[0] != pages:
                self._index = pages, PageIndex(pages, self.page_count)
            return self._index[1]

    def unsurveyed(self) -> list[int]:
        pages = range(1, self.page_count + 1)
        return [page for page in pages if page not in self.pages and page not in self.unreadable]

    def awaiting_ocr(self) -> list[int]:
        """Pages with nothing to search come before those that have a little."""
        pages = self.pages.copy()
        waiting = [n for n, text in pages.items() if text.awaits_ocr and n not in self.unreadable]
        return sorted(waiting, key=lambda page: (bool(pages[page].trusted_layer), page))

    @property
    def complete(self) -> bool:
        return not (self.unsurveyed() or self.awaiting_ocr())

    def unread(self) -> list[int]:
        return sorted({*self.unsurveyed(), *self.awaiting_ocr(), *self.unreadable.copy()})

    def summary(self) -> str:
        count, unread = self.page_count, len(self.unread())
        if not unread:
            return f"Indexed {count} {'page' if count == 1 else 'pages'}"
        return f"Indexed {count - unread} of {count} pages. {self.problem}".rstrip(". ")

    def size(self) -> int:
        characters = sum(len(text.text) for text in self.pages.copy().values())
        return self.page_count * _BYTES_A_PAGE + characters * _BYTES_A_CHARACTER
