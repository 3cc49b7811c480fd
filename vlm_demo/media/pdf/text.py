"""A page's text layer in reading order. Runs only in a worker."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pymupdf

_FLAGS = pymupdf.TEXTFLAGS_TEXT & ~pymupdf.TEXT_PRESERVE_LIGATURES
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufeff\ufffe\uffff]")
_MOST_BLOCKS_TO_SORT = 1500  # sorting compares every pair; a page with more is a map or a plot


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float


def page_text(page: pymupdf.Page) -> str:
    blocks = [block for block in page.get_text("dict", flags=_FLAGS)["blocks"] if "lines" in block]
    upright = _upright_matrix(blocks)
    boxes = [_box(block, upright) for block in blocks]
    parts = [_block_text(blocks[index], upright) for index in _reading_order(boxes)]
    text = "\n".join([*parts, *_filled_fields(page)])
    lines = (_UNPRINTABLE.sub("", line).rstrip() for line in text.splitlines())
    return "\n".join(line for line in lines if line)


def _upright_matrix(blocks: list[Any]) -> pymupdf.Matrix:
    """The turn that makes most lines run from left to right, whatever the page's own rotation."""
    directions = Counter(
        (round(line["dir"][0]), round(line["dir"][1]))
        for block in blocks
        for line in block["lines"]
    )
    cos, sin = directions.most_common(1)[0][0] if directions else (1, 0)
    return pymupdf.Matrix(cos, -sin, sin, cos, 0, 0)


def _box(block_or_line: Any, upright: pymupdf.Matrix) -> _Box:
    return _Box(*(pymupdf.Rect(block_or_line["bbox"]) * upright))


def _block_text(block: Any, upright: pymupdf.Matrix) -> str:
    """MuPDF makes a line of each table cell; cells that stand side by side go back on one row."""
    text, previous = "", None
    for line in block["lines"]:
        box = _box(line, upright)
        if previous:
            text += "  " if previous.top < (box.top + box.bottom) / 2 < previous.bottom else "\n"
        text += "".join(span["text"] for span in line["spans"]).strip()
        previous = box
    return text


def _reading_order(boxes: list[_Box]) -> list[int]:
    """The order of drawing, except that a block waits for every block above it.

    Files nearly always draw one column after another; sorting by height alone would mix them.
    """
    if len(boxes) > _MOST_BLOCKS_TO_SORT:
        return list(range(len(boxes)))
    below = [[i for i, other in enumerate(boxes) if _is_above(box, other)] for box in boxes]
    waiting_for = Counter(index for indices in below for index in indices)
    ready = [index for index in range(len(boxes)) if not waiting_for[index]]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for index in below[order[-1]]:
            waiting_for[index] -= 1
            if not waiting_for[index]:
                heapq.heappush(ready, index)
    return order


def _is_above(box: _Box, other: _Box) -> bool:
    shares_a_column = box.left < other.right and other.left < box.right
    return shares_a_column and box.top < other.top and box.bottom <= (other.top + other.bottom) / 2


def _filled_fields(page: pymupdf.Page) -> Iterator[str]:
    for widget in page.widgets():
        value = widget.field_value
        is_secret = widget.field_flags & pymupdf.PDF_TX_FIELD_IS_PASSWORD
        if value and value != "Off" and not is_secret:
            yield f"{widget.field_label or widget.field_name}: {value}"
