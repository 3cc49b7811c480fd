"""The text that a page shows: the one source for chat, search, evidence and transcripts.

Runs only in a worker.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import pymupdf

from vlm_demo.media.file import Font, Survey, Word
from vlm_demo.media.geometry import as_fractions, bounds, is_centred_in
from vlm_demo.media.pdf import annotations
from vlm_demo.media.pdf.bidi import leans_right
from vlm_demo.media.pdf.canvas import Canvas
from vlm_demo.media.pdf.glyphs import shown_glyphs, upright_matrix
from vlm_demo.media.pdf.lines import Line, lines_of
from vlm_demo.media.pdf.rows import along_the_row, beside_labels, reading_order, share_a_row

_SHEETS_KEPT = 8  # several jobs ask for one page, and for the pages around it
_MOST_OF_THE_PAGE = 0.6
_BODY = (0.1, 0.15, 0.9, 0.85)  # headers, footers and stamps stand outside it
_WATERMARK_SIZE = 0.1  # of the page, in both directions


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


def survey(page: pymupdf.Page) -> Survey:
    sheet = read_sheet(page)
    glyphs = "".join(word.text for line in sheet.lines for word in line.words)
    return Survey(
        sheet.text,
        unmapped_share=glyphs.count("\ufffd") / max(1, len(glyphs)),
        picture_share=sheet.picture_share,
        shapes=sheet.shapes,
        label=_label(page),
        text_share=_share_of_body(page) if sheet.picture_share >= _MOST_OF_THE_PAGE else 1.0,
        comments=sheet.comments,
        is_scan_layer=sheet.is_scan_layer,
    )


def words(page: pymupdf.Page) -> list[Word]:
    """Without those that are struck out, which are evidence of nothing."""
    sheet = read_sheet(page)
    as_shown, size = ~sheet.upright, (page.rect.width, page.rect.height)
    is_typed = not sheet.is_scan_layer  # words from OCR have no font, whoever ran it
    return [
        Word(
            word.text,
            as_fractions(tuple(pymupdf.Rect(word.box) * as_shown), *size),
            font=word.font if is_typed else Font(),
        )
        for row in sheet.rows()
        for line in row
        for word in line.words
        if not word.struck
    ]


def comments(page: pymupdf.Page) -> tuple[str, ...]:
    return read_sheet(page).comments if page.first_annot else ()


@lru_cache(maxsize=_SHEETS_KEPT)
def _read(document: pymupdf.Document, number: int) -> Sheet:
    page = document[number]
    canvas = Canvas(page)
    drawings = page.get_cdrawings() if canvas.plain_sight.has_paths else []
    runs, turn, is_scan_layer = shown_glyphs(page, canvas, drawings)
    upright = upright_matrix(page.rect, turn)
    matrix = page.rotation_matrix * upright
    lines = annotations.with_fields(page, lines_of(runs), matrix)
    lines = annotations.with_drawn_ticks(drawings, lines, matrix)
    notes = tuple(annotations.comments(page, lines, matrix))
    facts = is_scan_layer, canvas.picture_share, len(drawings)
    return Sheet(tuple(lines), notes, turn, upright, *facts)


def _label(page: pymupdf.Page) -> str:
    try:
        return page.get_label()
    except Exception:  # a broken table of labels must not cost the page its text
        return ""


def _share_of_body(page: pymupdf.Page) -> float:
    boxes = (word.box for word in words(page) if is_centred_in(word.box, _BODY))
    sizes = ((right - left, bottom - top) for left, top, right, bottom in boxes)
    covered = sum(width * height for width, height in sizes if min(width, height) < _WATERMARK_SIZE)
    return covered / ((_BODY[2] - _BODY[0]) * (_BODY[3] - _BODY[1]))


def _rows_as_drawn(lines: Sequence[Line]) -> list[list[Line]]:
    rows: list[list[Line]] = []
    for line in lines:
        if rows and line.is_level and rows[-1][-1].is_level and share_a_row(rows[-1][-1], line):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [along_the_row(row) for row in rows]
