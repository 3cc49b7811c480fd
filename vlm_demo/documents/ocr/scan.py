"""What OCR finds on a page."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.documents.words import Box, Word, as_fractions

Unread = Literal["some", "most"] | None  # how much of the writing defeated OCR


class OcrError(VlmDemoError):
    """OCR cannot run on this machine, or failed on a picture."""


@dataclass(frozen=True)
class Line:
    text: str  # in the order of reading, whichever way its script runs
    box: Box  # in pixels of the upright page, like the words' boxes
    confidence: float  # up to 1
    words: tuple[Word, ...]  # what stands between spaces; in Chinese and Japanese, characters
    turn: int = 0  # degrees anticlockwise that make it upright, where it differs from the page


@dataclass(frozen=True)
class Scan:
    lines: Sequence[Line]
    size: tuple[int, int]  # of the upright page
    turn: int = 0  # degrees anticlockwise that made it upright
    unread: Unread = None
    is_blank: bool = False  # but for tint, dust and the print on the sheet's other side

    def on_page(self, box: Box) -> Box:
        """In fractions of the picture as it was given."""
        return self._turned(box, -self.turn)

    def rows(self) -> list[list[Line]]:
        """Lines that stand side by side, as a table's cells do, share a row.

        Those that lie another way than the page follow the rest, in their own order.
        """
        rows: list[list[Line]] = []
        boxes = {line: self._turned(line.box, line.turn) for line in self.lines}
        for line in sorted(self.lines, key=lambda x: (x.turn, boxes[x][1] + boxes[x][3])):
            last = rows[-1][-1] if rows else None
            middle = (boxes[line][1] + boxes[line][3]) / 2
            if not (last and last.turn == line.turn and boxes[last][1] < middle < boxes[last][3]):
                rows.append([])
            rows[-1].append(line)
        return [sorted(row, key=lambda x: boxes[x][0], reverse=_runs_leftward(row)) for row in rows]

    def _turned(self, box: Box, turn: int) -> Box:
        left, top, right, bottom = as_fractions(box, *self.size)
        for _ in range(turn % 360 // 90):
            left, top, right, bottom = top, 1 - right, bottom, 1 - left
        return left, top, right, bottom


def _runs_leftward(row: Sequence[Line]) -> bool:
    kinds = [unicodedata.bidirectional(character) for line in row for character in line.text]
    return kinds.count("R") + kinds.count("AL") > kinds.count("L")
