"""What the rest of a document tells about one of its pages. Runs only in a PDF worker."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

import pymupdf

from vlm_demo.documents.layout.paragraphs import spellings_in
from vlm_demo.media.pdf.lines import Line
from vlm_demo.media.pdf.rows import share_a_row
from vlm_demo.media.pdf.text import read_sheet

_HEADER_REACH = 2  # pages each way; left and right pages often differ
_SPELLING_REACH = 50
_SAME_PLACE = 0.015  # of the page's height
_FRONT_MATTER = 30  # pages by which the printed numbers may run ahead of the file's
_PAGE_NUMBER = re.compile(r"(?i)[-–— ]*(page )?(\d{1,3}|[ivx]{1,6})( ?(/|of) ?\w{1,6})?[-–— ]*")
_TOKEN = re.compile(r"\d{1,9}|[^\W\d]+")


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

    def recurs(self, line: Line) -> bool:
        """Whether it stands in the same place on a page nearby."""
        return any(
            abs(top - line.box[1] / self._height) < _SAME_PLACE
            and self._is_same(line.text, text, n)
            for n in self._pages(_HEADER_REACH)
            for top, text in _placed_lines(self._document, n)
        )

    @cached_property
    def _spellings(self) -> Counter[str]:
        counts = spellings_in("\n".join(line.text for line in self._lines))
        for number in self._pages(_SPELLING_REACH):
            counts.update(_spellings_on(self._document, number))
        return counts

    def _pages(self, reach: int) -> Iterator[int]:
        last = min(self._number + reach, self._document.page_count - 1)
        return (n for n in range(max(0, self._number - reach), last + 1) if n != self._number)

    def _is_same(self, text: str, other: str, other_page: int) -> bool:
        """But for a page number. Any other number that changes, such as an invoice's, is news."""
        ours, theirs = Counter(_TOKEN.findall(text)), Counter(_TOKEN.findall(other))
        changed = [*(ours - theirs).elements(), *(theirs - ours).elements()]
        if len(changed) != 2 or ours.total() != theirs.total():
            return not changed and (bool(ours) or text == other)
        if not all(map(str.isdecimal, changed)) or changed[0] not in re.split("[ /|]", text):
            return False
        number, next_number = map(int, changed)
        stands_apart = text.split()[0] == changed[0] or other.split()[0] == changed[1]
        is_plausible = stands_apart or number <= self._document.page_count + _FRONT_MATTER
        return is_plausible and next_number - number == other_page - self._number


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
