"""The text that a page shows: the one source for chat, search, evidence and transcripts.

Runs only in a worker.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import pymupdf

from vlm_demo.media.pdf import annotations, forms
from vlm_demo.media.pdf.bidi import leans_right
from vlm_demo.media.pdf.glyphs import shown_glyphs, upright_matrix
from vlm_demo.media.pdf.lines import Line, bounds, lines_of
from vlm_demo.media.pdf.rows import along_the_row, beside_labels, reading_order, share_a_row

_SHEETS_KEPT = 8  # several jobs ask for one page, and for the pages around it


@dataclass(frozen=True)
class Sheet:
    """Boxes are in points on the upright page."""

    lines: tuple[Line, ...]  # in the order of drawing
    comments: tuple[str, ...]
    turn: int  # degrees anticlockwise that make most of the text upright, from the page as shown
    upright: pymupdf.Matrix  # that turn
    is_scan_layer: bool  # the text is some earlier OCR of a picture
    picture_share: float  # of the page's area
    shapes: int

    @property
    def text(self) -> str:
        rows = ("  ".join(line.text for line in row) for row in self.rows())
        return "\n".join([*rows, *self.comments])

    def rows(self) -> list[list[Line]]:
        """In reading order. Cells that stand side by side in a block share a row."""
        blocks = defaultdict(list)
        for n, line in enumerate(self.lines):
            blocks[(n,) if line.is_field else line.block].append(line)
        from_the_right = leans_right("".join(line.text for line in self.lines))
        groups = list(filter(None, beside_labels(list(blocks.values()), from_the_right)))
        order = reading_order([bounds([line.box for line in group]) for group in groups])
        return [row for index in order for row in _rows_as_drawn(groups[index])]


def read_sheet(page: pymupdf.Page) -> Sheet:
    return _read(page.parent, page.number)


def page_text(page: pymupdf.Page) -> str:
    return read_sheet(page).text


@lru_cache(maxsize=_SHEETS_KEPT)
def _read(document: pymupdf.Document, number: int) -> Sheet:
    page = document[number]
    shown = shown_glyphs(page)
    upright = upright_matrix(page.rect, shown.turn)
    matrix = page.rotation_matrix * upright
    lines = forms.with_fields(page, lines_of(shown.runs), matrix)
    lines = forms.with_drawn_ticks(shown.drawings, lines, matrix)
    comments = tuple(annotations.comments(page, lines, matrix))
    facts = shown.is_scan_layer, shown.picture_share, len(shown.drawings)
    return Sheet(tuple(lines), comments, shown.turn, upright, *facts)


def _rows_as_drawn(lines: Sequence[Line]) -> list[list[Line]]:
    rows: list[list[Line]] = []
    for line in lines:
        if rows and line.is_level and rows[-1][-1].is_level and share_a_row(rows[-1][-1], line):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [along_the_row(row) for row in rows]
