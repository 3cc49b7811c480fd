"""The comments that people have left on a page. Runs only in a worker."""

from collections.abc import Iterator, Sequence
from typing import Any

import pymupdf
from pymupdf import mupdf

from vlm_demo.media.pdf.lines import Line, is_centred_in, tidy

_UNSEEN = pymupdf.PDF_ANNOT_IS_HIDDEN | pymupdf.PDF_ANNOT_IS_NO_VIEW
_MARKUP = ("Highlight", "Underline", "Squiggly", "StrikeOut")
_NO_COMMENTS = ("FreeText", "Popup", "Redact")  # the first is on the page already
_LONGEST_QUOTE = 30  # words


def comments(page: pymupdf.Page, lines: Sequence[Line], matrix: pymupdf.Matrix) -> Iterator[str]:
    for note in page.annots():
        kind, text = note.type[1], tidy(note.info["content"].replace("\r", "\n"))
        if kind in _NO_COMMENTS or not is_shown(page, note):
            continue
        if kind == "FileAttachment":
            name = tidy(page.parent.xref_get_key(note.xref, "FS/F")[1])
            yield f"Attached file, not read: {name}" + (f" ({text})" * (text not in ("", name)))
        elif text:
            author = tidy(note.info["title"])
            corners = (note.vertices or []) if kind in _MARKUP else []
            quote = _quote(corners, lines, matrix)
            yield f"Comment{f' by {author}' * bool(author)}{f' on “{quote}”' * bool(quote)}: {text}"


def is_shown(page: pymupdf.Page, annotation: Any) -> bool:
    """For a comment or a form's field."""
    flags = page.parent.xref_get_key(annotation.xref, "F")[1]
    left, top, right, bottom = annotation.rect * page.rotation_matrix
    is_on_page = left < page.rect.x1 and top < page.rect.y1 and min(right, bottom) >= 0
    pdf = mupdf.pdf_specifics(page.parent.this)
    layer = mupdf.pdf_load_object(pdf, annotation.xref).pdf_dict_gets("OC")
    is_off = mupdf.ll_pdf_is_ocg_hidden(pdf.m_internal, None, "View", layer.m_internal)
    return is_on_page and not is_off and not (flags.isdecimal() and int(flags) & _UNSEEN)


def _quote(corners: list[Any], lines: Sequence[Line], matrix: pymupdf.Matrix) -> str:
    quads = (pymupdf.Quad(corners[n : n + 4]) for n in range(0, len(corners) - 3, 4))
    areas = [tuple(quad.rect * matrix) for quad in quads]
    words = [w.text for x in lines for w in x.words if any(is_centred_in(w.box, a) for a in areas)]
    return " ".join(words[:_LONGEST_QUOTE]) + "…" * (len(words) > _LONGEST_QUOTE)
