"""An answer's evidence as HTML: its boxes, its pages and the numbers that are not on them."""

import re
from collections.abc import Sequence

from vlm_demo.documents.boxes import Shape, on_picture
from vlm_demo.documents.evidence import claimed_numbers
from vlm_demo.documents.words import Box
from vlm_demo.tasks.evidence import picture_meant
from vlm_demo.ui.evidence.state import Evidence
from vlm_demo.ui.markdown import plain

NOT_FOUND = "not found in the text"

_COLOURS = 6  # as many as documents.css has
_NOT_TEXT = re.compile(r'(<span class="formula">[^<]*|<[^>]*>|&#?\w+;)')


def evidence_html(evidence: Evidence) -> str:
    return _boxes(evidence) + _verdict(evidence) + _pages(evidence)


def mark_not_found(html: str, numbers: Sequence[str]) -> str:
    """Underline these numbers in an answer that has been rendered."""

    def mark(text: str) -> str:
        for number in reversed(claimed_numbers(text)):
            if number.written in numbers:
                start, end = number.span
                tag = f'<span class="not-found" title="{NOT_FOUND}">{number.written}</span>'
                text = text[:start] + tag + text[end:]
        return text

    pieces = _NOT_TEXT.split(html) if numbers else [html]
    return "".join(mark(p) if numbers and i % 2 == 0 else p for i, p in enumerate(pieces))


def page_button(
    evidence: Evidence, file: int, page: int, label: str, extra: str = "", kind: str = "page-link"
) -> str:
    return (
        f'<button type="button" class="action {kind}" data-view="{evidence.seen.id}.{file}"'
        f' data-page="{page}"{extra}>{label}</button>'
    )


def placed(box: Box) -> str:
    left, top, right, bottom = box
    return f"left:{left:.2%};top:{top:.2%};width:{right - left:.2%};height:{bottom - top:.2%}"


def _pages(evidence: Evidence) -> str:
    rows = []
    for index, document in enumerate(evidence.documents):
        pages = evidence.pages_of(document)
        buttons = "".join(
            page_button(
                evidence,
                index,
                page,
                plain(evidence.label(document, page)),
                f' aria-label="Open page {page} of {plain(document.name)}" aria-haspopup="dialog"',
            )
            for page in pages
        )
        heading = f"Page{'s' * (len(pages) > 1)} used from {plain(document.name)}"
        rows.append(f'<div class="pages-used"><span class="hint">{heading}</span>{buttons}</div>')
    return "".join(rows)


def _verdict(evidence: Evidence) -> str:
    if evidence.not_found is None:
        return f'<p class="hint checking" data-check="{evidence.seen.id}">Checking the numbers</p>'
    numbers = ", ".join(f"<b>{plain(number)}</b>" for number in evidence.not_found)
    return numbers and f'<p class="verdict">{numbers}: {NOT_FOUND} of the pages used.</p>'


def _boxes(evidence: Evidence) -> str:
    pictures, shapes = evidence.seen.pictures, evidence.answer.shapes
    if not shapes:
        return ""
    newest = [picture for picture in pictures if picture.digest == pictures[-1].digest]
    meant = picture_meant(f"{evidence.question} {evidence.answer.prose}", [p.page for p in newest])
    picture = newest[-1 if meant is None else meant]
    if picture.url is None:
        return ""
    scaled = picture.scaled
    marks = [on_picture(s, evidence.seen.family, scaled.size, scaled.canvas) for s in shapes]
    colours = list(dict.fromkeys(shape.label for shape in shapes))
    drawn = "".join(
        _shape(mark, number, colours.index(mark.label) % _COLOURS)
        for number, mark in enumerate(marks, 1)
        if mark
    )
    notes = [picture.caption]
    if meant is None or len(newest) < len(pictures):
        notes.append("the model saw several pictures and may mean another")
    if outside := [f"[{number}]" for number, mark in enumerate(marks, 1) if not mark]:
        notes.append(f"outside the picture: {' '.join(outside)}")
    width, height = scaled.size
    return (
        f'<figure class="grounding"><div class="sheet" style="--shape:{width / height:.4f}">'
        f'<img src="{picture.url}" alt="{plain(picture.caption)}">{drawn}</div>'
        f'<figcaption class="hint">{plain(" · ".join(notes))}</figcaption></figure>'
    )


def _shape(shape: Shape, number: int, colour: int) -> str:
    kinds = ["point" if shape.is_point else "box", f"colour-{colour}"]
    kinds += ["high"] * (shape.top < 0.08) + ["far"] * (shape.left > 0.6)  # keeps labels inside
    label = plain(f"{number} {shape.label}".strip())
    place = placed((shape.left, shape.top, shape.right, shape.bottom))
    return f'<div class="shape {" ".join(kinds)}" style="{place}"><b>{label}</b></div>'
