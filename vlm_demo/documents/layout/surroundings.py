"""What the rest of a document tells about one of its pages. Runs only in a PDF worker."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

import pymupdf

from vlm_demo.documents.layout.paragraphs import spellings_in
from vlm_demo.documents.layout.running import NEARBY, SAME_PLACE, is_repeat
from vlm_demo.media.pdf.lines import Line
from vlm_demo.media.pdf.rows import share_a_row
from vlm_demo.media.pdf.text import read_sheet

_SPELLING_REACH = 50  # pages each way
_PAGE_NUMBER = re.compile(r"(?i)[-–— ]*(page )?(\d{1,3}|[ivx]{1,6})( ?(/|of) ?\w{1,6})?[-–— ]*")


class Surroundings:
    def __init__(self, page: pymupdf.Page, lines: Sequence[Line], height: float) -> None:
        self._document, self._number = page.parent, page.number
        self._lines, self._height = lines, height

    def spellings(self) -> Counter[str]:
        return self._spellings

    def is_page_number(self, line: Line) -> bool:
        """Not if it is the value of a label, such as a total."""
        number = _PAGE_NUMBER.fullmatch(line.text)
        if not number:
            return False
        is_labelled = any(_may_label(other, line) for other in self._lines if other is not line)
        return bool(number[1]) or number[2] == str(self._number + 1) or not is_labelled

    def is_running(self, line: Line) -> bool:
        """A line under a page's own title, such as its unit, is no header even if it recurs."""
        top = line.box[1]
        is_high = top < self._height / 2
        outside = (
            other
            for other in self._lines
            if line.is_level and other.is_level
            if (other.baseline < top if is_high else other.box[1] > line.baseline)
        )
        return self._recurs(line) and all(
            self._recurs(x) or self.is_page_number(x) for x in outside
        )

    def _recurs(self, line: Line) -> bool:
        count = self._document.page_count
        return any(
            abs(top - line.box[1] / self._height) < SAME_PLACE
            and is_repeat(line.text, text, step, count)
            for step in NEARBY
            if 0 <= self._number + step < count
            for top, text in _placed_lines(self._document, self._number + step)
        )

    @cached_property
    def _spellings(self) -> Counter[str]:
        counts = spellings_in("\n".join(line.text for line in self._lines))
        first = max(0, self._number - _SPELLING_REACH)
        for number in range(self._document.page_count)[first : self._number + _SPELLING_REACH + 1]:
            if number != self._number:
                counts.update(_spellings_on(self._document, number))
        return counts


def _may_label(other: Line, number: Line) -> bool:
    left, top, right, bottom = other.box
    is_over = left < number.box[2] and number.box[0] < right and top < number.box[1]
    is_caption = is_over and number.box[1] - bottom < number.size / 2 and len(other.words) < 4
    return is_caption or share_a_row(other, number)


def _placed_lines(document: pymupdf.Document, number: int) -> list[tuple[float, str]]:
    with suppress(Exception):  # a broken page is reported in its own turn
        sheet = read_sheet(document[number])
        height = (document[number].rect * sheet.upright).height
        return [(line.box[1] / height, line.text) for line in sheet.lines]
    return []


@lru_cache(maxsize=4 * _SPELLING_REACH)
def _spellings_on(document: pymupdf.Document, number: int) -> Counter[str]:
    """From all of the text layer, which is quick: none of its words gets into the transcript."""
    with suppress(Exception):
        return spellings_in(document[number].get_text(flags=pymupdf.TEXT_MEDIABOX_CLIP))
    return Counter()
