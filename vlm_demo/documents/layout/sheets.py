"""An upright one-page PDF for the layout model to work on. Runs only in a PDF worker."""

from collections.abc import Sequence
from functools import cache

import pymupdf
from pymupdf import mupdf

from vlm_demo.documents.layout.blocks import Layer, ReadLine
from vlm_demo.documents.words import as_fractions
from vlm_demo.media.pdf.text import read_sheet

_SHORTER_SIDE = 612  # points; the layout model knows pages of about this size
_INVISIBLE = 3
_PADDING = 0.12  # of an OCR box's height, above and below the letters


def survey_layer(page: pymupdf.Page) -> Layer:
    sheet = read_sheet(page)
    _, _, width, height = page.rect * sheet.upright
    boxes = tuple(as_fractions(line.box, width, height) for line in sheet.lines)
    return Layer(sheet.turn, sheet.is_scan_layer, boxes)


def copy_upright(page: pymupdf.Page, upright: pymupdf.Matrix) -> pymupdf.Document:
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


def from_picture(jpeg: bytes) -> pymupdf.Document:
    picture = pymupdf.Pixmap(jpeg)
    scale = _SHORTER_SIDE / min(picture.width, picture.height)
    document = pymupdf.open()
    page = document.new_page(width=picture.width * scale, height=picture.height * scale)
    page.insert_image(page.rect, stream=jpeg)
    return document


def write_lines(page: pymupdf.Page, lines: Sequence[ReadLine]) -> None:
    """As invisible text that fills each line's box, the way scanning software writes it."""
    page.wrap_contents()
    scale = pymupdf.Matrix(page.rect.width, page.rect.height)
    for line in lines:
        box = pymupdf.Rect(line.box) * scale
        sideways = len(line.text) > 2 and box.height > 2 * box.width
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
