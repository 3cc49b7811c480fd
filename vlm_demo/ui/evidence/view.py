"""An answer's evidence as HTML: its boxes, its pages and the numbers that are not on them."""

import re
from collections.abc import Sequence

from vlm_demo.backends.families.table import traits_named
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.boxes import Shape, on_picture
from vlm_demo.documents.evidence import claimed_numbers
from vlm_demo.documents.words import Box
from vlm_demo.tasks.evidence import picture_meant
from vlm_demo.tasks.reply import Annotations, SeenPicture
from vlm_demo.ui.evidence.state import Evidence
from vlm_demo.ui.widgets.markdown import plain

NOT_FOUND = "not found in the text"

_COLOURS = 6  # as many as documents.css has
_NOT_TEXT = re.compile(r'(<span class="formula">[^<]*|<[^>]*>|&#?\w+;)')


def evidence_html(evidence: Evidence) -> str:
    return _boxes(evidence) + _verdict(evidence) + _pages(evidence)


def findings(evidence: Evidence | None) -> Annotations:
    """The same evidence, for a download."""
    if evidence is None:
        return Annotations()
    remarks = []
    for document in evidence.documents:
        pages = [evidence.label(document, page) for page in evidence.pages_of(document)]
        remarks.append(f"{_pages_heading(document, len(pages))}: {', '.join(pages)}")
    if not (numbers := evidence.not_found):
        return Annotations(tuple(remarks))
    verdict = f"{', '.join(numbers)}: {NOT_FOUND} of the pages used."
    return Annotations((verdict, *remarks), {"not_found": numbers})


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
        heading = plain(_pages_heading(document, len(pages)))
        rows.append(f'<div class="pages-used"><span class="hint">{heading}</span>{buttons}</div>')
    return "".join(rows)


def _pages_heading(document: Attachment, count: int) -> str:
    return f"Page{'s' * (count > 1)} used from {document.name}"


def _verdict(evidence: Evidence) -> str:
    if evidence.not_found is None:
        return f'<p class="hint checking" data-check="{evidence.seen.id}">Checking the numbers</p>'
    numbers = ", ".join(f"<b>{plain(number)}</b>" for number in evidence.not_found)
    return numbers and f'<p class="verdict">{numbers}: {NOT_FOUND} of the pages used.</p>'


def _boxes(evidence: Evidence) -> str:
    """The markup never says which picture it means, so unless the words do, the reader chooses."""
    pictures = evidence.seen.pictures
    if not evidence.answer.shapes:
        return ""
    if len(pictures) == 1:
        return _figure(evidence, pictures[0], evidence.urls[0]) or _coordinates(evidence)
    names = {file.digest: file.name for file, _ in evidence.pages}
    meant = picture_meant(
        f"{evidence.question} {evidence.answer.prose}",
        [(names.get(picture.digest, ""), picture.page, picture.printed) for picture in pictures],
    )
    choices = "".join(
        f'<label><input type="radio" name="picture-{evidence.seen.id}" value="{n}"'
        f"{' checked' * (n == meant)}>"
        f'<img src="{url}" alt="" loading="lazy">{plain(picture.caption)}</label>'
        + _figure(evidence, picture, url)
        for n, (picture, url) in enumerate(zip(pictures, evidence.urls, strict=True))
        if url
    )
    ask = "The answer does not say which picture it means. Choose one to draw on."
    legend = f'<legend class="hint">{ask if meant is None else "Drawn on"}</legend>'
    chooser = choices and f'<fieldset class="which-picture">{legend}{choices}</fieldset>'
    return _coordinates(evidence) + chooser


def _coordinates(evidence: Evidence) -> str:
    places = "; ".join(
        f"[{number}] ({shape.left:g}, {shape.top:g})"
        + f" to ({shape.right:g}, {shape.bottom:g})" * (not shape.is_point)
        for number, shape in enumerate(evidence.answer.shapes, 1)
    )
    return f'<p class="hint coordinates">The model\'s coordinates: {places}</p>'


def _figure(evidence: Evidence, picture: SeenPicture, url: str | None) -> str:
    if url is None:
        return ""
    scaled, shapes = picture.scaled, evidence.answer.shapes
    extent = traits_named(evidence.seen.family).box_extent
    marks = [on_picture(s, extent, scaled.size, scaled.canvas) for s in shapes]
    colours = list(dict.fromkeys(shape.label for shape in shapes))
    drawn = "".join(
        _shape(mark, number, colours.index(mark.label) % _COLOURS)
        for number, mark in enumerate(marks, 1)
        if mark
    )
    notes = [picture.caption]
    if outside := [f"[{number}]" for number, mark in enumerate(marks, 1) if not mark]:
        notes.append(f"outside the picture: {' '.join(outside)}")
    width, height = scaled.size
    return (
        f'<figure class="grounding"><div class="sheet" style="--shape:{width / height:.4f}">'
        f'<img src="{url}" alt="{plain(picture.caption)}">{drawn}</div>'
        f'<figcaption class="hint">{plain(" · ".join(notes))}</figcaption></figure>'
    )


def _shape(shape: Shape, number: int, colour: int) -> str:
    kinds = ["point" if shape.is_point else "box", f"colour-{colour}"]
    kinds += ["high"] * (shape.top < 0.08) + ["far"] * (shape.left > 0.6)  # keeps labels inside
    label = plain(f"{number} {shape.label}".strip())
    place = placed((shape.left, shape.top, shape.right, shape.bottom))
    return f'<div class="shape {" ".join(kinds)}" style="{place}"><b>{label}</b></div>'
