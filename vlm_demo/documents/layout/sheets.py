"""An upright one-page PDF for the layout model to work on. Runs only in a PDF worker."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import pymupdf

from vlm_demo.documents.layout.blocks import Layer, ReadLine
from vlm_demo.documents.words import as_fractions

_FLAGS = pymupdf.TEXT_MEDIABOX_CLIP | pymupdf.TEXT_PRESERVE_WHITESPACE
_SHORTER_SIDE = 612  # points; the layout model knows pages of about this size
_INVISIBLE = 3
_WHOLE_PAGE = 0.8  # of its area
_PADDING = 0.12  # of an OCR box's height, above and below the letters


def text_lines(page: pymupdf.Page) -> list[dict[str, Any]]:
    """Each with the number of MuPDF's block, as "block"."""
    return [
        {**line, "block": block["number"]}
        for block in page.get_text("dict", flags=_FLAGS)["blocks"]
        for line in block.get("lines", ())
        if any(span["text"].strip() for span in line["spans"])
    ]


def survey_layer(page: pymupdf.Page) -> Layer:
    lines = text_lines(page)
    turns: Counter[int] = Counter()
    hidden = 0
    for line in lines:
        angle = math.degrees(math.atan2(line["dir"][1], line["dir"][0])) + page.rotation
        turns[round(angle / 90) * 90 % 360] += sum(len(span["text"]) for span in line["spans"])
        hidden += sum(len(span["text"]) for span in line["spans"] if not span["alpha"])
    turn = turns.most_common(1)[0][0] if turns else 0
    upright = pymupdf.Matrix(page.rotation_matrix) * pymupdf.Matrix(-turn)
    sheet = page.rect * pymupdf.Matrix(-turn)
    upright *= pymupdf.Matrix(1, 0, 0, 1, -sheet.x0, -sheet.y0)
    boxes = (tuple(pymupdf.Rect(line["bbox"]) * upright) for line in lines)
    return Layer(
        turn,
        hidden > turns.total() / 2 or _is_painted_over(page),
        tuple(as_fractions(box, sheet.width, sheet.height) for box in boxes),
    )


def _is_painted_over(page: pymupdf.Page) -> bool:
    """Some scanners hide their text by drawing the scan on top of it."""
    for kind, box in reversed(page.get_bboxlog()):
        if kind.endswith("-text"):
            break
        if kind == "fill-image" and abs(pymupdf.Rect(box)) > _WHOLE_PAGE * abs(page.rect):
            return True
    return False


def copy_upright(page: pymupdf.Page, turn: int) -> pymupdf.Document:
    """A copy, because the analysis changes the document that it is given."""
    document = pymupdf.open()
    document.insert_pdf(page.parent, from_page=page.number, to_page=page.number, links=False)
    document.bake(annots=False)  # what a form's fields hold becomes text
    document[0].set_rotation((page.rotation - turn) % 360)
    document[0].remove_rotation()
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
