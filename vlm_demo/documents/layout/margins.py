"""Telling a page's furniture, such as its number and running head, from its own data."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vlm_demo.documents.layout.blocks import Block
from vlm_demo.media.geometry import Box
from vlm_demo.media.pdf.bidi import leans_right
from vlm_demo.media.pdf.lines import Line
from vlm_demo.media.pdf.rows import share_a_row

KINDS = ("page-header", "page-footer")
SAME_PLACE = 0.015  # of the page's height
# Of the page. Further in than the second, the layout model's header is often a title or a total.
_MARGIN, _OUTER = 0.1, 0.2
_FRONT_MATTER = 30  # pages by which the printed numbers may run ahead of the file's
_TOKEN = re.compile(r"\d{1,9}|[^\W\d]+")
_NUMBER_LABEL = r"(?i)(?<!page )(?:\bn[or°º]\.?|\bnumber|[#№])[ :]*"
_REFERENCE = re.compile(r"(?!(?:19|20)\d\d$)\d{3,}")  # a number that is no year
_PAGE_NUMBER = re.compile(r"(?i)[-–— ]*(page )?(\d{1,3}|[ivx]{1,6})( ?(/|of) ?\w{1,6})?[-–— ]*")
_FOLIO = re.compile(r"[-–— ]*(\d+|[ivx]+)[-–— ]*")  # a letter or form says "Page 1 of 2" instead
_CITATION = re.compile(
    r"""\b10\.\d{4,9}/\S*\d | \barxiv:\s?\d | \b(?:bio|med)rxiv\b | \b[ep]?issn\b
    | \bvol(?:ume)?\.?\ ?\d+\W+(?:issue|no|number)\b
    | \b\d{1,4}\ ?\((?:19|20)\d\d\),?\ \d+\b(?![.,]\d)  # 12 (2019) 345
    | \((?:19|20)\d\d\),?\ \d{1,3}:\ ?\d | \b\d{1,3}\(\d{1,2}\)[:,]\ ?\w?\d  # 12:345, 12(3): 345
    | \bet\ al\b(?!.*(?:\bvs?\.|\d[-/:]\w))  # not the parties to a case, with its number or date
    """,
    re.IGNORECASE | re.VERBOSE,
)
# From a site, or by a library. A bare "Downloaded on" dates a statement.
_DOWNLOAD = re.compile(r"(?i)\bdownloaded (?:by \[|.*\b[a-z]{2,}\.[a-z]{2,}\b)")
_OWN_DATA = re.compile(
    r"(?i)\b(?:invoice|account|acct|iban|order|customer|policy|claim|case|contract|ref\w*)\b"
    r"\D{0,16}\d|[$€£¥] ?\d{1,3}[.,]\d{3}"  # more than the price of a reprint
)
_YEAR = re.compile(r"(?<![\d./-])(?:19|20)\d\d(?![\d/-]|\.\d)")
_LONGEST_CITATION = 250  # characters


@dataclass(frozen=True)
class Margins:
    """Finds the lines of one page that other pages repeat, and its number."""

    lines: Sequence[Line]
    height: float
    page: int
    page_count: int
    lines_on: Callable[[int], list[tuple[float, str]]]  # of another page, each with its top

    def running(self, kind: str, area: Box, lines: list[Line]) -> list[Line]:
        """Those of one block's lines."""
        is_named = kind in KINDS
        numbers = list(filter(self._is_page_number, lines))
        if _depth(area, lines[0].is_level) > (_OUTER if is_named else _MARGIN):
            return numbers if is_named else []  # a short page's number follows its text
        running = [line for line in lines if line in numbers or self._is_running(line)]
        return running if is_named or kind == "picture" or running == lines else []

    def _is_page_number(self, line: Line) -> bool:
        """Not if it is the value of a label, such as a total."""
        number = _PAGE_NUMBER.fullmatch(line.text)
        if not number:
            return False
        is_labelled = any(_may_label(other, line) for other in self.lines if other is not line)
        return bool(number[1]) or number[2] == str(self.page) or not is_labelled

    def _is_running(self, line: Line) -> bool:
        """A line under a page's own title, such as its unit, is no header even if it recurs."""
        top = line.box[1]
        is_high = top < self.height / 2
        outside = (
            other
            for other in self.lines
            if line.is_level and other.is_level
            if (other.baseline < top if is_high else other.box[1] > line.baseline)
        )
        return self._recurs(line) and all(
            self._recurs(other) or self._is_page_number(other) for other in outside
        )

    def _recurs(self, line: Line) -> bool:
        return any(
            abs(top - line.box[1] / self.height) < SAME_PLACE
            and is_repeat(line.text, text, other - self.page, self.page_count)
            for other in nearby(self.page, self.page_count)
            for top, text in self.lines_on(other)
        )


def nearby(page: int, page_count: int) -> list[int]:
    """Left and right pages often differ."""
    return [page + step for step in (-2, 2, -1, 1) if 1 <= page + step <= page_count]


def is_named_margin(block: Block) -> bool:
    return block.kind in KINDS and _depth(block.box, _is_level(block)) <= _OUTER


def printed_once(blocks: Sequence[Block], page: int) -> list[Block]:
    """The furniture that shows what it is without another page to compare with.

    That is a citation, a download's stamp, and a logo beside the page number. A page that is cited,
    or numbered as part of something longer, has running heads that the file may not repeat.
    """
    once = [block for block in blocks if not (block.is_running or _OWN_DATA.search(block.text))]
    stamps = [block for block in once if is_named_margin(block) and _is_stamp(block.text)]
    is_cited = any(is_named_margin(block) and _cites(block.text) for block in blocks)
    folios = [(b, found[1]) for b in blocks if b.is_running and (found := _FOLIO.fullmatch(b.text))]

    def is_furniture(block: Block) -> bool:
        _, top, _, bottom = block.box
        if block.kind not in (*KINDS, "picture") or _depth(block.box, _is_level(block)) > _MARGIN:
            return False
        if re.search(r"\d|:(?!//)", _YEAR.sub("", block.text)):  # a number or a labelled value
            return False
        beside = [number for b, number in folios if top < (b.box[1] + b.box[3]) / 2 < bottom]
        if block.kind == "picture":
            return bool(beside)
        return is_cited or any(number != str(page) for number in beside)

    return [block for block in once if block in stamps or is_furniture(block)]


def is_repeat(text: str, other: str, step: int, page_count: int) -> bool:
    """But for the page number, `step` pages on. Any other change, as to an invoice's, is news."""
    ours, theirs = Counter(_TOKEN.findall(text)), Counter(_TOKEN.findall(other))
    if step > 0 and any(map(_REFERENCE.fullmatch, ours & theirs)):
        return False  # or an account that heads every page would be on none
    changed = [*(ours - theirs).elements(), *(theirs - ours).elements()]
    if len(changed) != 2 or ours.total() != theirs.total():
        return not changed and (bool(ours) or text == other)
    if not all(map(str.isdecimal, changed)) or changed[0] not in re.split("[ /|]", text):
        return False
    if re.search(rf"{_NUMBER_LABEL}{changed[0]}\b", text):  # invoices are numbered in turn too
        return False
    number, next_number = map(int, changed)
    comes_first = text.split()[0] == changed[0] or other.split()[0] == changed[1]
    return next_number - number == step and (comes_first or number <= page_count + _FRONT_MATTER)


def _may_label(other: Line, number: Line) -> bool:
    left, top, right, bottom = other.box
    is_over = left < number.box[2] and number.box[0] < right and top < number.box[1]
    is_caption = is_over and number.box[1] - bottom < number.size / 2 and len(other.words) < 4
    is_before = (left < number.box[0]) != leans_right(other.text)
    return is_caption or (share_a_row(other, number) and is_before and not _is_stamp(other.text))


def _cites(text: str) -> bool:
    return len(text) <= _LONGEST_CITATION and bool(_CITATION.search(text))


def _is_stamp(text: str) -> bool:
    return _cites(text) or (len(text) <= _LONGEST_CITATION and bool(_DOWNLOAD.search(text)))


def _is_level(block: Block) -> bool:
    left, top, right, bottom = block.box
    return bottom - top < 3 * (right - left)


def _depth(box: Box, is_level: bool) -> float:
    """From the nearer edge of the page."""
    left, top, right, bottom = box
    return min(bottom, 1 - top) if is_level else min(right, 1 - left)
