"""Parting columns of prose that the layout model took for one block."""

from collections.abc import Iterator
from statistics import median

from vlm_demo.media.pdf.lines import Line
from vlm_demo.media.pdf.rows import are_amounts

_FEWEST_LINES = 4
_MOST_LINES = 400
# In line heights. A label or a page number beside its entry is narrower, and stays on its row.
_PROSE_WIDTH, _NEIGHBOUR_WIDTH = 10, 2.5
_GUTTER = 0.5
_FULL_LINE = 0.85  # of the column's width


def split_columns(lines: list[Line], from_the_right: bool = False) -> list[list[Line]]:
    """What is above the columns, the first one, the rest, and what is below."""
    if not 2 * _FEWEST_LINES <= len(lines) <= _MOST_LINES:
        return [lines] if lines else []
    lines = sorted(lines, key=lambda line: line.box[1])
    height = median(line.box[3] - line.box[1] for line in lines)
    best: tuple[int, int, float] | None = None
    for x in sorted({round(line.box[0]) - 1 for line in lines}):
        for start, end in _runs_clear_of(x, _GUTTER * height, lines):
            is_longer = best is None or end - start > best[1] - best[0]
            if is_longer and _are_columns(*_either_side(x, lines[start:end]), height):
                best = start, end, x
    if best is None:
        return [lines]
    start, end, gutter = best
    columns = _either_side(gutter, lines[start:end])
    parts = (lines[:start], *(columns[::-1] if from_the_right else columns), lines[end:])
    return [column for part in parts for column in split_columns(part, from_the_right)]


def _runs_clear_of(x: float, width: float, lines: list[Line]) -> Iterator[tuple[int, int]]:
    start = 0
    for index, line in enumerate(lines):
        if line.box[0] < x and x - width < line.box[2]:
            yield start, index
            start = index + 1
    yield start, len(lines)


def _either_side(x: float, lines: list[Line]) -> tuple[list[Line], list[Line]]:
    return [p for p in lines if p.box[0] < x], [p for p in lines if p.box[0] >= x]


def _are_columns(left: list[Line], right: list[Line], height: float) -> bool:
    if min(len(left), len(right)) < _FEWEST_LINES or are_amounts(right):
        return False
    widths, others = ([p.box[2] - p.box[0] for p in side] for side in (left, right))
    is_prose = median(widths) >= max(_PROSE_WIDTH * height, _FULL_LINE * max(widths))
    return is_prose and median(others) >= _NEIGHBOUR_WIDTH * height
