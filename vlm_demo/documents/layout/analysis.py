"""A page's blocks in reading order, by PyMuPDF's layout model. Runs only in a PDF worker.

The model gives the boxes and the tables' grids. Every word comes from `read_sheet`, or from OCR.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import pymupdf
from pymupdf import mupdf

from vlm_demo.documents.layout import formulas
from vlm_demo.documents.layout.blocks import Block, Region, insert_in_order, slot
from vlm_demo.documents.layout.margins import Margins
from vlm_demo.documents.layout.paragraphs import paragraph, spellings_in, split_columns
from vlm_demo.documents.layout.tables import grids_of, table_text
from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box, as_fractions, bounds
from vlm_demo.media.pdf.bidi import leans_right
from vlm_demo.media.pdf.lines import Line, typed_line
from vlm_demo.media.pdf.rows import are_amounts, beside_labels, reading_order, rows_of
from vlm_demo.media.pdf.text import comments, read_sheet

Added = Sequence[tuple[str, Box]]  # lines that OCR read, in fractions of the upright page

_LEAST_COVER = 0.4
_HEADINGS = ("title", "section-header")
_LISTS = ("table", "list-item")
_NO_CHARACTERS = re.compile("[\\ufffd\\ue000-\\uf8ff ]*")  # glyphs that have no Unicode value
_BULLET = re.compile(r"^(?:[•◦▪■●○‣·∙\ufffd\ue000-\uf8ff]\s*|[-–*o]\s+)")
_ASIDE = re.compile(r"\(.*\)|[$€£¥%] .*")  # such as the unit of a table's figures
_EQUATION_NUMBER = re.compile(r"\([A-Z]?[\d.]+[a-z]?\)")
_SPELLING_REACH = 50  # pages each way
_THICKEST_RULE = 1.5  # points
_SHORTER_SIDE = 612  # points; the layout model knows pages of about this size
_INVISIBLE = 3
_PADDING = 0.12  # of an OCR box's height, above and below the letters


def layer(page: pymupdf.Page) -> tuple[int, list[Box]]:
    """The turn that makes most of its text upright, and where its lines then lie."""
    sheet = read_sheet(page)
    _, _, width, height = page.rect * sheet.upright
    return sheet.turn, [as_fractions(line.box, width, height) for line in sheet.lines]


def analyse_page(page: pymupdf.Page, added: Added = ()) -> list[Block]:
    sheet = read_sheet(page)
    with _upright_copy(page, sheet.upright) as document:
        own = map(_as_read, sheet.lines) if sheet.is_scan_layer else sheet.lines
        return _Analysis(page, document, list(own), added).blocks()


def analyse_picture(page: pymupdf.Page, jpeg: bytes, added: Added) -> list[Block]:
    picture = pymupdf.Pixmap(jpeg)
    scale = _SHORTER_SIDE / min(picture.width, picture.height)
    with pymupdf.open() as document:
        copy = document.new_page(width=picture.width * scale, height=picture.height * scale)
        copy.insert_image(copy.rect, stream=jpeg)
        return _Analysis(page, document, [], added).blocks()


class _Analysis:
    def __init__(
        self, page: pymupdf.Page, copy: pymupdf.Document, own: list[Line], added: Added
    ) -> None:
        self._page, self._drawings = page, copy[0].get_cdrawings()
        self._size = width, height = copy[0].rect.width, copy[0].rect.height
        scale = pymupdf.Matrix(width, height)
        read = [typed_line(text, tuple(pymupdf.Rect(box) * scale)) for text, box in added]
        _write_lines(copy[0], read)
        self._lines = [*own, *(line for line in read if line.words)]
        self._boxes = _boxes_in(copy)
        self._from_the_right = leans_right("".join(line.text for line in self._lines))
        others = partial(_placed_lines, page.parent)
        self._margins = Margins(self._lines, height, page.number + 1, len(page.parent), others)
        self._paragraph = partial(paragraph, spellings=lambda: self._spellings)

    def blocks(self) -> list[Block]:
        owned: list[list[Line]] = [[] for _ in range(len(self._boxes) + 1)]
        for line in self._lines:
            owned[_owner(line, self._boxes)].append(line)
        whole = {
            n: self._table(box, owned[n]) or self._formulas(box, owned[n])
            for n, box in enumerate(self._boxes)
        }
        loose = [[] if whole.get(n) else lines for n, lines in enumerate(owned)]
        *groups, strays = beside_labels(loose, self._from_the_right)
        blocks: list[Block] = []
        for n, (box, lines) in enumerate(zip(self._boxes, groups, strict=True)):
            if lines and box.boxclass in _HEADINGS and _is_heading(lines, groups[n - 1] * (n > 0)):
                blocks += self._text(box.boxclass, lines, box.header_level)
            else:
                blocks += whole[n] or self._text(box.boxclass, lines)
        for stray in self._text("picture", strays):
            insert_in_order(stray, blocks)
        if self._from_the_right:  # the model reads columns from the left
            blocks.sort(key=lambda block: -round(block.box[2], 1))
            blocks = [blocks[n] for n in reading_order([block.box for block in blocks])]
        return [*blocks, *(Block("comment", (0, 1, 1, 1), text) for text in comments(self._page))]

    def _table(self, box: Any, lines: list[Line]) -> list[Block]:
        if box.boxclass != "table" or not lines:
            return []
        text = table_text(grids_of(box.table), lines, self._paragraph)
        area = as_fractions((box.x0, box.y0, box.x1, box.y1), *self._size)
        if any(word.glyphs for word in _words(lines)):
            return [Block("table", area, text)] if text else []
        text = text or self._paragraph(lines)  # in a scan, the grid is only a guess
        placed = tuple((line.text, line.box) for row in rows_of(lines) for line in row)
        region = Region("table", area, text, " ".join(each for each, _ in placed), lines=placed)
        return [Block("table", area, slot(0), regions=(region,))]

    def _formulas(self, box: Any, lines: list[Line]) -> list[Block]:
        """Those that stand alone. The layout model takes some for other kinds of block."""
        words = _words([line for line in lines if not _EQUATION_NUMBER.fullmatch(line.text)])
        is_named = box.boxclass == "formula" and any(re.search(r"\w", w.text) for w in words)
        if is_named or (box.boxclass not in _LISTS and formulas.is_equation(words)):
            return list(map(self._formula, formulas.equations_in(lines)))
        return []

    def _formula(self, lines: list[Line]) -> Block:
        numbers = [line for line in lines if _EQUATION_NUMBER.fullmatch(line.text)]
        body = sorted((line for line in lines if line not in numbers), key=lambda x: x.box[0])
        words = _words(body)
        after = "".join(f" {line.text}" for line in numbers)
        if formulas.lies_along_one_line(body) and (latex := self._latex(words)):
            return Block("formula", self._area(lines), f"$${latex}$${after}")
        printed, bold = formulas.characters(words), formulas.bold_letters(words)
        region = Region("formula", self._area(body), self._paragraph(body), printed, bold)
        return Block("formula", self._area(lines), slot(0) + after, regions=(region,))

    def _text(self, kind: str, lines: list[Line], level: int = 0) -> Iterator[Block]:
        for part in _parts(lines, by_block=kind == "picture"):
            if all(_NO_CHARACTERS.fullmatch(line.text) for line in part):
                continue
            running = [] if level else self._margins.running(kind, self._area(part), part)
            if rest := [line for line in part if line not in running]:
                yield self._block("text" if kind in ("table", "formula") else kind, rest, level)
            if running:
                yield Block(kind, self._area(running), self._paragraph(running), is_running=True)

    def _block(self, kind: str, lines: list[Line], level: int) -> Block:
        if not lines[0].is_level:
            return Block(kind, self._area(lines), " ".join(line.text for line in lines))
        regions: list[Region] = []
        is_prose = not level and kind not in ("picture", "page-header", "page-footer")
        reworded = partial(self._with_formulas, regions=regions) if is_prose else None
        columns = split_columns(lines, self._from_the_right)
        text = "\n\n".join(self._paragraph(column, reworded=reworded) for column in columns)
        if kind == "list-item":
            text = _BULLET.sub("- ", text)
        return Block(kind, self._area(lines), text, level, regions=tuple(regions))

    def _with_formulas(self, row: list[Line], regions: list[Region]) -> list[Line]:
        """The row as one line, with a word for each formula. Adds those that need a model."""
        words = _words(row)
        for span in reversed(list(formulas.spans_in(words))):
            if latex := self._latex(words[span]):
                text = formulas.in_sentence(latex)
            else:
                text, plain = slot(len(regions)), " ".join(word.text for word in words[span])
                printed = formulas.characters(words[span])
                regions.append(Region("inline formula", self._area(words[span]), plain, printed))
            words[span] = [Word(text, words[span.start].box)]
        return [row[0].part(words)]

    def _latex(self, words: list[Word]) -> str | None:
        """None too if a rule is drawn in it, as in a fraction or a root."""
        area = pymupdf.Rect(bounds(word.box for word in words)) + (-1, 0, 1, 0)  # noqa: RUF005
        rules = (each["rect"] for each in self._drawings)
        is_ruled = any(r[3] - r[1] < _THICKEST_RULE < r[2] - r[0] and r in area for r in rules)
        return None if is_ruled else formulas.latex_of(words)

    def _area(self, parts: Sequence[Line | Word]) -> Box:
        return as_fractions(bounds(part.box for part in parts), *self._size)

    @cached_property
    def _spellings(self) -> Counter[str]:
        counts = spellings_in("\n".join(line.text for line in self._lines))
        document, own = self._page.parent, self._page.number
        for number in range(len(document))[
            max(0, own - _SPELLING_REACH) : own + _SPELLING_REACH + 1
        ]:
            if number != own:
                counts.update(_spellings_on(document, number))
        return counts


def _boxes_in(copy: pymupdf.Document) -> list[Any]:
    """pymupdf4llm turns MuPDF's corrections off for good, which would move later pages' glyphs."""
    try:
        from pymupdf4llm.helpers.document_layout import parse_document

        pymupdf.TOOLS.unset_quad_corrections(True)
        return parse_document(copy, use_ocr=False, render_html_tables=True).pages[0].boxes
    finally:
        pymupdf.TOOLS.unset_quad_corrections(False)


def _words(lines: Sequence[Line]) -> list[Word]:
    return [word for line in lines for word in line.words]


def _as_read(line: Line) -> Line:
    """The fonts of somebody's OCR mean nothing."""
    return replace(line, words=tuple(Word(word.text, word.box) for word in line.words))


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


def _placed_lines(document: pymupdf.Document, page: int) -> list[tuple[float, str]]:
    with suppress(Exception):  # a broken page is reported in its own turn
        sheet = read_sheet(document[page - 1])
        height = (document[page - 1].rect * sheet.upright).height
        return [(line.box[1] / height, line.text) for line in sheet.lines]
    return []


@lru_cache(maxsize=4 * _SPELLING_REACH)
def _spellings_on(document: pymupdf.Document, number: int) -> Counter[str]:
    """From all of the text layer, which is quick: none of its words gets into the transcript."""
    with suppress(Exception):
        return spellings_in(document[number].get_text(flags=pymupdf.TEXT_MEDIABOX_CLIP))
    return Counter()


def _upright_copy(page: pymupdf.Page, upright: pymupdf.Matrix) -> pymupdf.Document:
    """A copy, because the analysis changes the document that it is given."""
    document = pymupdf.open()
    document.insert_pdf(page.parent, from_page=page.number, to_page=page.number, links=False)
    document.bake(annots=False)  # what a form's fields hold becomes text
    copy, to_shown = document[0], mupdf.FzMatrix()
    # PyMuPDF's own way to remove a rotation undoes the crop.
    mupdf.pdf_page_transform(mupdf.pdf_page_from_fz_page(page.this), mupdf.FzRect(), to_shown)
    _, _, width, height = page.rect * upright
    matrix = pymupdf.Matrix(to_shown) * upright * pymupdf.Matrix(1, 0, 0, -1, 0, height)
    drawing = " ".join(f"{n:f}" for n in matrix).encode() + b" cm\n" + copy.read_contents()
    contents = document.get_new_xref()
    document.update_object(contents, "<<>>")
    document.update_stream(contents, drawing, compress=False)
    box = f"[0 0 {width:f} {height:f}]"
    entries = {"MediaBox": box, "CropBox": box, "Rotate": "0", "UserUnit": "1", "Annots": "[]"}
    for key, value in {**entries, "Contents": f"{contents} 0 R"}.items():
        document.xref_set_key(copy.xref, key, value)
    return document


def _write_lines(page: pymupdf.Page, lines: Sequence[Line]) -> None:
    """As invisible text that fills each line's box, the way scanning software writes it."""
    page.wrap_contents()
    for line in lines:
        box = pymupdf.Rect(line.box)
        sideways = not line.is_level
        length, height = (box.height, box.width) if sideways else (box.width, box.height)
        size = height * (1 - 2 * _PADDING)
        natural = _font().text_length(line.text, size)
        if min(natural, length) <= 0:
            continue
        lift = height * _PADDING + size / 5  # of the baseline
        origin = box.br - (lift, 0) if sideways else box.bl - (0, lift)
        writer = pymupdf.TextWriter(page.rect)
        writer.append(origin, line.text + " ", _font(), size)  # or it would run into a neighbour
        stretch = pymupdf.Matrix(length / natural, 1) * pymupdf.Matrix(90 if sideways else 0)
        writer.write_text(page, morph=(origin, stretch), render_mode=_INVISIBLE)


@cache
def _font() -> pymupdf.Font:
    return pymupdf.Font("helv")  # MuPDF falls back on its other fonts for other scripts
