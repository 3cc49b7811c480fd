"""A page's blocks in reading order, by PyMuPDF's layout model. Runs only in a PDF worker.

The model gives the boxes and the tables. The text comes straight from MuPDF's lines, because
PyMuPDF's own Markdown splits words where the font changes and reverses right-to-left scripts.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pymupdf
from pymupdf4llm.helpers.document_layout import parse_document

from vlm_demo.documents.layout import sheets
from vlm_demo.documents.layout.blocks import Block, ReadLine
from vlm_demo.documents.layout.columns import split_columns
from vlm_demo.documents.layout.paragraphs import Piece, bounds, paragraph, piece_of, rows_of
from vlm_demo.documents.layout.tables import table_text
from vlm_demo.documents.words import Box, as_fractions

_LEVEL_LINE = 0.95  # the cosine of its slope
_LEAST_COVER = 0.4
_SIDE_MARGIN = 0.1
_FOOT = 0.9
_WHOLE_TABLE = 0.9  # of its letters and digits
_NEARBY = (-2, -1, 1, 2)  # left and right pages often differ
_SAME_PLACE = 0.01
_NO_CHARACTERS = re.compile("[\\ufffd\\ue000-\\uf8ff ]*")  # glyphs that have no Unicode value
_BULLET = re.compile(r"^(?:[•◦▪■●○‣·∙\ue000-\uf8ff]\s*|[-–*o]\s+)")


def analyse_page(page: pymupdf.Page, turn: int, lines: Sequence[ReadLine]) -> list[Block]:
    """`lines` are those that OCR adds to the page's own."""
    with sheets.copy_upright(page, turn) as document:
        return _analyse(document, lines, list(_lines_nearby(page)))


def analyse_picture(_: pymupdf.Page, jpeg: bytes, lines: Sequence[ReadLine]) -> list[Block]:
    with sheets.from_picture(jpeg) as document:
        return _analyse(document, lines, [])


def _analyse(
    document: pymupdf.Document, added: Sequence[ReadLine], nearby: list[Piece]
) -> list[Block]:
    sheets.write_lines(document[0], added)
    lines, sheet = sheets.text_lines(document[0]), document[0].rect
    boxes = parse_document(document, use_ocr=False, render_html_tables=True).pages[0].boxes
    owned: dict[int | None, list[Any]] = defaultdict(list)
    for line in lines:
        owned[_owner(line, boxes)].append(line)
    blocks = [
        block for n, box in enumerate(boxes) for block in _blocks_in(box, owned[n], sheet, nearby)
    ]
    for stray in _paragraphs("text", owned[None], sheet, nearby):
        blocks.insert(_place_for(stray, blocks), stray)
    return blocks


def _owner(line: dict[str, Any], boxes: list[Any]) -> int | None:
    """The box that covers most of the line; of two that cover it, the smaller."""
    rect = pymupdf.Rect(line["bbox"])
    best, owner = (_LEAST_COVER, 0.0), None
    for index, box in enumerate(boxes):
        width = min(rect.x1, box.x1) - max(rect.x0, box.x0)
        height = min(rect.y1, box.y1) - max(rect.y0, box.y0)
        if width > 0 and height > 0:
            cover = min(0.6, width * height / abs(rect))
            rank = cover, -(box.x1 - box.x0) * (box.y1 - box.y0)
            if rank > best:
                best, owner = rank, index
    return owner


def _blocks_in(box: Any, lines: list[Any], sheet: pymupdf.Rect, nearby: list[Piece]) -> list[Block]:
    kind = box.boxclass
    if kind == "table" and (text := _table(box, lines)):
        area = as_fractions((box.x0, box.y0, box.x1, box.y1), sheet.width, sheet.height)
        return [Block(kind, area, text)]
    if kind == "table":
        kind = "text"
    if kind == "picture" and box.y0 > _FOOT * sheet.height:
        kind = "page-footer"  # a logo
    if kind == "picture" or not all(map(_is_level, lines)):
        return _paragraphs(kind, lines, sheet, nearby)
    level = box.header_level if kind in ("title", "section-header") else 0
    block = _block(kind, lines, sheet, nearby, level) if lines else None
    return [block] if block else []


def _table(box: Any, lines: list[Any]) -> str:
    """Empty if the grid has lost some of the text."""
    sources = [table["html"] for table in box.table.get("html_tables", ())]
    text = "\n\n".join(filter(None, map(table_text, sources))) or box.table["markdown"] or ""
    drawn = "".join(piece.text for piece in set(map(piece_of, lines)))
    wanted, found = (Counter(filter(str.isalnum, x)) for x in (drawn, re.sub("</?t.*?>", "", text)))
    return text.strip() if (wanted & found).total() >= _WHOLE_TABLE * wanted.total() else ""


def _paragraphs(
    kind: str, lines: list[Any], sheet: pymupdf.Rect, nearby: list[Piece]
) -> list[Block]:
    """Where the model saw no text, MuPDF's own grouping has to do."""
    groups = defaultdict(list)
    for line in lines:
        groups[line["block"], _is_level(line)].append(line)
    return [block for group in groups.values() if (block := _block(kind, group, sheet, nearby))]


def _block(
    kind: str, lines: list[Any], sheet: pymupdf.Rect, nearby: list[Piece], level: int = 0
) -> Block | None:
    pieces = [piece for piece in dict.fromkeys(map(piece_of, lines)) if piece.text]
    if all(_NO_CHARACTERS.fullmatch(piece.text) for piece in pieces):
        return None
    box = as_fractions(bounds([piece.box for piece in pieces]), sheet.width, sheet.height)
    if not _is_level(lines[0]):
        in_margin = box[2] < _SIDE_MARGIN or box[0] > 1 - _SIDE_MARGIN
        return Block("page-header" if in_margin else kind, box, " ".join(p.text for p in pieces))
    text = "\n\n".join(paragraph(rows_of(column)) for column in split_columns(pieces))
    if kind == "list-item":
        text = _BULLET.sub("- ", text)
    recurs = all(_recurs(piece, nearby, sheet.height) for piece in pieces)
    return Block(kind, box, text, level, recurs)


def _is_level(line: dict[str, Any]) -> bool:
    return line["dir"][0] > _LEVEL_LINE


def _place_for(stray: Block, blocks: list[Block]) -> int:
    """After the nearest block above it in its column."""

    def is_above(box: Box) -> bool:
        return box[1] <= stray.box[1] and box[0] < stray.box[2] and stray.box[0] < box[2]

    above = [(block.box[3], n + 1) for n, block in enumerate(blocks) if is_above(block.box)]
    below = (n for n, block in enumerate(blocks) if block.box[1] > stray.box[1])
    return max(above)[1] if above else next(below, len(blocks))


def _lines_nearby(page: pymupdf.Page) -> Iterator[Piece]:
    for number in (page.number + step for step in _NEARBY):
        if 0 <= number < page.parent.page_count:
            with suppress(Exception):  # a broken page is reported in its own turn
                yield from map(piece_of, sheets.text_lines(page.parent[number]))


def _recurs(piece: Piece, nearby: list[Piece], height: float) -> bool:
    """But for a page number at either end."""

    def words(text: str) -> str:
        return re.sub(r"^\d{1,4} | \d{1,4}$", "", text)

    level = (x for x in nearby if abs(x.box[1] - piece.box[1]) < _SAME_PLACE * height)
    return any(words(other.text) == words(piece.text) for other in level)
