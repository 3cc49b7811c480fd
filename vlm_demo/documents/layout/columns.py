"""Parting columns of prose that the layout model took for one block."""

from collections.abc import Iterator
from statistics import median

from vlm_demo.documents.layout.paragraphs import Piece

_FEWEST_LINES = 4
_MOST_PIECES = 400
# In line heights. A label or a page number beside its entry is narrower, and stays on its row.
_PROSE_WIDTH, _NEIGHBOUR_WIDTH = 10, 2.5
_GUTTER = 0.5
_FULL_LINE = 0.85  # of the column's width


def split_columns(pieces: list[Piece]) -> list[list[Piece]]:
    """What is above the columns, the left one, the rest, and what is below."""
    if not 2 * _FEWEST_LINES <= len(pieces) <= _MOST_PIECES:
        return [pieces] if pieces else []
    pieces = sorted(pieces, key=lambda piece: piece.box[1])
    height = median(piece.box[3] - piece.box[1] for piece in pieces)
    best: tuple[int, int, float] | None = None
    for x in sorted({round(piece.box[0]) - 1 for piece in pieces}):
        for start, end in _runs_clear_of(x, _GUTTER * height, pieces):
            is_longer = best is None or end - start > best[1] - best[0]
            if is_longer and _are_columns(*_either_side(x, pieces[start:end]), height):
                best = start, end, x
    if best is None:
        return [pieces]
    start, end, gutter = best
    parts = (pieces[:start], *_either_side(gutter, pieces[start:end]), pieces[end:])
    return [column for part in parts for column in split_columns(part)]


def _runs_clear_of(x: float, width: float, pieces: list[Piece]) -> Iterator[tuple[int, int]]:
    start = 0
    for index, piece in enumerate(pieces):
        if piece.box[0] < x and x - width < piece.box[2]:
            yield start, index
            start = index + 1
    yield start, len(pieces)


def _either_side(x: float, pieces: list[Piece]) -> tuple[list[Piece], list[Piece]]:
    return [p for p in pieces if p.box[0] < x], [p for p in pieces if p.box[0] >= x]


def _are_columns(left: list[Piece], right: list[Piece], height: float) -> bool:
    if min(len(left), len(right)) < _FEWEST_LINES:
        return False
    widths, others = ([p.box[2] - p.box[0] for p in side] for side in (left, right))
    is_prose = median(widths) >= max(_PROSE_WIDTH * height, _FULL_LINE * max(widths))
    return is_prose and median(others) >= _NEIGHBOUR_WIDTH * height
