"""A page's blocks in reading order, by PyMuPDF's layout model. Runs only in a PDF worker.

The model gives the boxes and the tables' grids. Every word comes from `read_sheet`, or from OCR.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pymupdf
from pymupdf4llm.helpers.document_layout import parse_document

from vlm_demo.documents import text_layer
from vlm_demo.documents.layout import sheets
from vlm_demo.documents.layout.blocks import Block, ReadLine
from vlm_demo.documents.layout.columns import split_columns
from vlm_demo.documents.layout.paragraphs import paragraph
from vlm_demo.documents.layout.running import MARGIN_KINDS, OUTER
from vlm_demo.documents.layout.surroundings import Surroundings
from vlm_demo.documents.layout.tables import grids_of, table_text
from vlm_demo.documents.words import Box, as_fractions
from vlm_demo.media.pdf.bidi import leans_right
from vlm_demo.media.pdf.glyphs import upright_matrix
from vlm_demo.media.pdf.lines import Line, bounds, typed_line
from vlm_demo.media.pdf.rows import are_amounts, beside_labels, reading_order, rows_of
from vlm_demo.media.pdf.text import read_sheet

_LEAST_COVER = 0.4
_MARGIN = 0.1  # of the page
_HEADINGS = ("title", "section-header")
_NO_CHARACTERS = re.compile("[\\ufffd\\ue000-\\uf8ff ]*")  # glyphs that have no Unicode value
_BULLET = re.compile(r"^(?:[•◦▪■●○‣·∙\ufffd\ue000-\uf8ff]\s*|[-–*o]\s+)")
_ASIDE = re.compile(r"\(.*\)|[$€£¥%] .*")  # such as the unit of a table's figures


def analyse_page(page: pymupdf.Page, turn: int, lines: Sequence[ReadLine]) -> list[Block]:
    """`lines` are those that OCR adds to the page's own."""
    with sheets.copy_upright(page, upright_matrix(page.rect, turn)) as document:
        sheet = read_sheet(page)
        return _Analysis(page, document, sheet.lines, lines).blocks(sheet.comments)


def analyse_picture(page: pymupdf.Page, jpeg: bytes, lines: Sequence[ReadLine]) -> list[Block]:
    with sheets.from_picture(jpeg) as document:
        return _Analysis(page, document, (), lines).blocks(text_layer.comments(page))


class _Analysis:
    def __init__(
        self,
        page: pymupdf.Page,
        copy: pymupdf.Document,
        own: Sequence[Line],
        added: Sequence[ReadLine],
    ) -> None:
        sheets.write_lines(copy[0], added)
        self._size = copy[0].rect.width, copy[0].rect.height
        scale = pymupdf.Matrix(*self._size)
        read = (typed_line(line.text, tuple(pymupdf.Rect(line.box) * scale)) for line in added)
        self._lines = [*own, *(line for line in read if line.words)]
        self._boxes = parse_document(copy, use_ocr=False, render_html_tables=True).pages[0].boxes
        self._from_the_right = leans_right("".join(line.text for line in self._lines))
        self._around = Surroundings(page, self._lines, self._size[1])
        self._paragraph = partial(paragraph, spellings=self._around.spellings)

    def blocks(self, comments: Sequence[str]) -> list[Block]:
        owned: list[list[Line]] = [[] for _ in range(len(self._boxes) + 1)]
        for line in self._lines:
            owned[_owner(line, self._boxes)].append(line)
        tables = {n: self._table(box, owned[n]) for n, box in enumerate(self._boxes)}
        loose = [[] if tables.get(n) else lines for n, lines in enumerate(owned)]
        *groups, strays = beside_labels(loose, self._from_the_right)
        blocks: list[Block] = []
        for n, (box, lines) in enumerate(zip(self._boxes, groups, strict=True)):
            if lines and box.boxclass in _HEADINGS and _is_heading(lines, groups[n - 1] * (n > 0)):
                blocks += self._text(box.boxclass, lines, box.header_level)
            else:
                blocks += tables[n] or self._text(box.boxclass, lines)
        for stray in self._text("picture", strays):
            blocks.insert(_place_for(stray, blocks), stray)
        if self._from_the_right:  # the model reads columns from the left
            blocks.sort(key=lambda block: -round(block.box[2], 1))
            blocks = [blocks[n] for n in reading_order([block.box for block in blocks])]
        return [*blocks, *(Block("comment", (0, 1, 1, 1), text) for text in comments)]

    def _table(self, box: Any, lines: list[Line]) -> list[Block]:
        if box.boxclass != "table":
            return []
        text = table_text(grids_of(box.table), lines, self._paragraph)
        area = as_fractions((box.x0, box.y0, box.x1, box.y1), *self._size)
        return [Block("table", area, text)] if text else []

    def _text(self, kind: str, lines: list[Line], level: int = 0) -> Iterator[Block]:
        for part in _parts(lines, by_block=kind == "picture"):
            if all(_NO_CHARACTERS.fullmatch(line.text) for line in part):
                continue
            running = [] if level else self._running(kind, part)
            if rest := [line for line in part if line not in running]:
                yield self._block("text" if kind == "table" else kind, rest, level)
            if running:
                yield replace(self._block(kind, running), is_running=True)

    def _block(self, kind: str, lines: list[Line], level: int = 0) -> Block:
        if not lines[0].is_level:
            return Block(kind, self._area(lines), " ".join(line.text for line in lines))
        text = "\n\n".join(map(self._paragraph, split_columns(lines, self._from_the_right)))
        if kind == "list-item":
            text = _BULLET.sub("- ", text)
        return Block(kind, self._area(lines), text, level)

    def _running(self, kind: str, lines: list[Line]) -> list[Line]:
        """What is printed only once stays, wherever it stands."""
        left, top, right, bottom = self._area(lines)
        if not lines[0].is_level:
            top, bottom = left, right
        depth = min(bottom, 1 - top)  # from the nearer edge
        is_named = kind in MARGIN_KINDS
        numbers = list(filter(self._around.is_page_number, lines))
        if depth > (OUTER if is_named else _MARGIN):
            return numbers if is_named else []  # a short page's number follows its text
        running = [line for line in lines if line in numbers or self._around.is_running(line)]
        return running if is_named or kind == "picture" or running == lines else []

    def _area(self, lines: list[Line]) -> Box:
        return as_fractions(bounds([line.box for line in lines]), *self._size)


def _owner(line: Line, boxes: list[Any]) -> int:
    """The box that covers most of the line; of two that cover it, the smaller. -1 for none."""
    left, top, right, bottom = line.box
    best, owner = (_LEAST_COVER, 0.0), -1
    for index, box in enumerate(boxes):
        width = min(right, box.x1) - max(left, box.x0)
        height = min(bottom, box.y1) - max(top, box.y0)
        if width > 0 and height > 0:
            cover = min(0.6, width * height / ((right - left) * (bottom - top)))
            rank = cover, -(box.x1 - box.x0) * (box.y1 - box.y0)
            if rank > best:
                best, owner = rank, index
    return owner


def _parts(lines: list[Line], by_block: bool) -> list[list[Line]]:
    """Sideways lines go apart. Where the model saw no text, MuPDF's own grouping has to do."""
    parts = defaultdict(list)
    for line in lines:
        parts[line.is_level, line.block if by_block or not line.is_level else 0].append(line)
    return list(filter(None, beside_labels(list(parts.values()), False)))


def _is_heading(lines: list[Line], above: list[Line]) -> bool:
    """The model also takes for a heading the plainer note under one, and a row of a list."""
    first = lines[0]
    is_subtitle = any(
        other.bold > first.bold
        and other.size >= first.size
        and abs(first.box[1] - other.box[3]) < first.size / 2
        for other in above
    )
    is_aside = _ASIDE.fullmatch(" ".join(line.text for line in lines))
    has_value = any(len(row) > 1 and are_amounts(row[-1:]) for row in rows_of(lines))
    return not (is_subtitle or is_aside or has_value or any(line.is_field for line in lines))


def _place_for(stray: Block, blocks: list[Block]) -> int:
    """After the nearest block above it in its column."""

    def is_above(box: Box) -> bool:
        return box[1] <= stray.box[1] and box[0] < stray.box[2] and stray.box[0] < box[2]

    above = [(block.box[3], n + 1) for n, block in enumerate(blocks) if is_above(block.box)]
    below = (n for n, block in enumerate(blocks) if block.box[1] > stray.box[1])
    return max(above)[1] if above else next(below, len(blocks))
