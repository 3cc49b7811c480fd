"""What a PDF page holds besides its looks. Runs only in a PDF worker."""

import pymupdf

from vlm_demo.documents.text_quality import Survey
from vlm_demo.documents.words import Word, as_fractions
from vlm_demo.media.pdf.text import page_text

# Without MuPDF's guess at a glyph that has no Unicode value, such a glyph comes out as U+FFFD.
_NO_GUESSES = pymupdf.TEXT_MEDIABOX_CLIP
_WORD_FLAGS = pymupdf.TEXTFLAGS_WORDS & ~pymupdf.TEXT_PRESERVE_LIGATURES


def survey(page: pymupdf.Page) -> Survey:
    glyphs = "".join(page.get_text(flags=_NO_GUESSES).split())
    sheet = page.rect * page.derotation_matrix
    marks = page.get_bboxlog()
    pictured = sum(abs(sheet & box) for kind, box in marks if kind.startswith("fill-im"))
    return Survey(
        page_text(page),
        unmapped_share=glyphs.count("\ufffd") / max(1, len(glyphs)),
        picture_share=min(1.0, pictured / max(1.0, abs(sheet))),
        shapes=sum(kind.endswith("-path") for kind, _ in marks),
        label=_label(page),
    )


def words(page: pymupdf.Page) -> list[Word]:
    turn, width, height = page.rotation_matrix, page.rect.width, page.rect.height
    return [
        Word(word[4], as_fractions(tuple(pymupdf.Rect(word[:4]) * turn), width, height))
        for word in page.get_text("words", flags=_WORD_FLAGS)
    ]


def _label(page: pymupdf.Page) -> str:
    try:
        return page.get_label()
    except Exception:  # a broken table of labels must not cost the page its text
        return ""
