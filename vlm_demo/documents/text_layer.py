"""What a PDF page holds besides its looks. Runs only in a PDF worker."""

import pymupdf

from vlm_demo.documents.text_quality import Survey
from vlm_demo.documents.words import Word, as_fractions
from vlm_demo.media.pdf.text import read_sheet


def survey(page: pymupdf.Page) -> Survey:
    sheet = read_sheet(page)
    glyphs = "".join(word.text for line in sheet.lines for word in line.words)
    return Survey(
        sheet.text,
        unmapped_share=glyphs.count("\ufffd") / max(1, len(glyphs)),
        picture_share=sheet.picture_share,
        shapes=sheet.shapes,
        label=_label(page),
        comments=sheet.comments,
    )


def words(page: pymupdf.Page) -> list[Word]:
    """Without those that are struck out, which are evidence of nothing."""
    sheet = read_sheet(page)
    as_shown, size = ~sheet.upright, (page.rect.width, page.rect.height)
    return [
        Word(word.text, as_fractions(tuple(pymupdf.Rect(word.box) * as_shown), *size))
        for row in sheet.rows()
        for line in row
        for word in line.words
        if not word.struck
    ]


def comments(page: pymupdf.Page) -> tuple[str, ...]:
    return read_sheet(page).comments if page.first_annot else ()


def _label(page: pymupdf.Page) -> str:
    try:
        return page.get_label()
    except Exception:  # a broken table of labels must not cost the page its text
        return ""
