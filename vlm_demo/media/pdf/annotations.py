"""What people have added to a page: a form's entries, ticks and comments.

Runs only in a worker. `matrix` leads from PyMuPDF's coordinates to the upright page.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import pymupdf
from pymupdf import mupdf

from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box, is_centred_in
from vlm_demo.media.pdf.lines import Line, tidy, typed_line
from vlm_demo.media.pdf.rows import TICKED, UNTICKED, gap, share_a_row

_TICK_BOXES = (pymupdf.PDF_WIDGET_TYPE_CHECKBOX, pymupdf.PDF_WIDGET_TYPE_RADIOBUTTON)
_TICK_SIGNS = frozenset("xX✓✔✕✖✗✘●■")
_SQUARE_SIDE = (6, 20)  # points
_MOST_DRAWINGS = 2000  # a page with more is a map or a plot
_LABEL_REACH = 2  # ems above or below a field
_UNSEEN = pymupdf.PDF_ANNOT_IS_HIDDEN | pymupdf.PDF_ANNOT_IS_NO_VIEW
_MARKUP = ("Highlight", "Underline", "Squiggly", "StrikeOut")
_NO_COMMENTS = ("FreeText", "Popup", "Redact")  # the first is on the page already
_LONGEST_QUOTE = 30  # words


def comments(page: pymupdf.Page, lines: Sequence[Line], matrix: pymupdf.Matrix) -> Iterator[str]:
    for note in page.annots():
        kind, text = note.type[1], tidy(note.info["content"].replace("\r", "\n"))
        if kind in _NO_COMMENTS or not _is_shown(page, note):
            continue
        if kind == "FileAttachment":
            name = tidy(page.parent.xref_get_key(note.xref, "FS/F")[1])
            yield f"Attached file, not read: {name}" + (f" ({text})" * (text not in ("", name)))
        elif text:
            author = tidy(note.info["title"])
            corners = (note.vertices or []) if kind in _MARKUP else []
            quote = _quote(corners, lines, matrix)
            yield f"Comment{f' by {author}' * bool(author)}{f' on “{quote}”' * bool(quote)}: {text}"


def with_fields(page: pymupdf.Page, lines: list[Line], matrix: pymupdf.Matrix) -> list[Line]:
    """Marks the lines that are entries, and spells out what a field shows only as a picture."""
    fields = []
    for widget in page.widgets():
        if not _is_shown(page, widget):
            continue
        is_tick = widget.field_type in _TICK_BOXES
        if is_tick or widget.field_value:
            box = tuple(widget.rect * matrix)
            lines, inside = _parted(lines, box, only_signs=is_tick)
            entries = [_tick(page, widget, box)] if is_tick else _entries(widget, box, inside)
            fields.append((tidy(widget.field_label or widget.field_name or ""), box, entries))
    for name, box, entries in fields:
        if entries and name and not any(_may_label(line, entries[0], box) for line in lines):
            entries[0] = entries[0].part([Word(f"{name}:", entries[0].box), *entries[0].words])
    return [*lines, *(entry for _, _, entries in fields for entry in entries)]


def with_drawn_ticks(
    drawings: list[dict[str, Any]], lines: list[Line], matrix: pymupdf.Matrix
) -> list[Line]:
    """A form that was printed to PDF has only small boxes or rings, with a mark in some."""
    small = [d for d in drawings if _SQUARE_SIDE[0] / 2 < _sides(d)[1] < _SQUARE_SIDE[1]]
    if len(drawings) > _MOST_DRAWINGS or not any("s" in d["type"] or _is_slanted(d) for d in small):
        return lines
    shapes = [(tuple(pymupdf.Rect(d["rect"]) * matrix), d) for d in small]
    boxes: list[tuple[Line, bool]] = []  # each with whether it is a plain square
    rest = lines
    for box, frame in sorted(shapes, key=lambda shape: -_sides(shape[1])[0]):
        if not _is_frame(frame) or any(is_centred_in(box, tick.box) for tick, _ in boxes):
            continue
        held = [d for other, d in shapes if is_centred_in(other, box)]
        outside, inside = _parted(rest, box, only_signs=False)
        is_outlined = any("s" in d["type"] and _is_frame(d) for d in held)
        has_dot = is_outlined and any(_is_dot(d, frame) for d in held)
        is_ticked = has_dot or any(map(_is_slanted, held)) or (is_outlined and inside)
        if (is_ticked or is_outlined) and all(line.text in _TICK_SIGNS for line in inside):
            tick = typed_line(TICKED if is_ticked else UNTICKED, box, is_field=True)
            boxes.append((tick, not has_dot and any(map(_is_plain_square, held))))
            rest = outside
    # Any other shape may be an icon or a chart's point, unless it is one of several choices.
    choices = [tick for tick, _ in boxes if any(_is_beside(tick, line) for line in rest)]
    choices *= len({tick.text for tick in choices}) > 1
    ticks = [
        tick
        for tick, is_plain in boxes
        if tick in choices or (is_plain and any(share_a_row(line, tick) for line in rest))
    ]
    return [*rest, *ticks] if any(tick.text == TICKED for tick in ticks) else lines


def _is_beside(tick: Line, label: Line) -> bool:
    return share_a_row(label, tick) and 0 < gap(tick, label) < label.size


def _sides(drawing: dict[str, Any]) -> list[float]:
    left, top, right, bottom = drawing["rect"]
    return sorted((right - left, bottom - top))


def _is_frame(drawing: dict[str, Any]) -> bool:
    short, long = _sides(drawing)
    return short >= max(_SQUARE_SIDE[0], 0.85 * long) and not _is_slanted(drawing)


def _is_plain_square(drawing: dict[str, Any]) -> bool:
    is_outline = "s" in drawing["type"] and [x[0] for x in drawing["items"]] in (["re"], ["qu"])
    return is_outline and _is_frame(drawing)


def _is_dot(drawing: dict[str, Any], frame: dict[str, Any]) -> bool:
    short, long = _sides(drawing)
    is_dark = min(drawing.get("fill") or [1]) < 0.5
    return is_dark and 0.85 * long <= short < 0.8 * _sides(frame)[0]


def _is_slanted(drawing: dict[str, Any]) -> bool:
    ends = (item[1:] for item in drawing["items"] if item[0] == "l")
    return any(min(abs(a[0] - b[0]), abs(a[1] - b[1])) > 2 for a, b in ends)


def _parted(lines: list[Line], box: Box, only_signs: bool) -> tuple[list[Line], list[Line]]:
    """What stands outside the box, and what stands inside."""
    outside, inside = [], []
    for line in lines:
        words = line.words if line.box[1] < box[3] and box[1] < line.box[3] else ()
        held = [w for w in words if is_centred_in(w.box, box) and not (only_signs and w.text[1:])]
        if not held:
            outside.append(line)
            continue
        inside.append(line.part(held))
        for is_held, stretch in groupby(words, held.__contains__):
            outside += [] if is_held else [line.part(list(stretch))]
    return outside, inside


def _tick(page: pymupdf.Page, widget: Any, box: Box) -> Line:
    """By the state that is drawn: a group of radio buttons shares one value."""
    kind, state = page.parent.xref_get_key(widget.xref, "AS")
    is_ticked = state != "/Off" if kind == "name" else widget.field_value == widget.on_state()
    return typed_line(TICKED if is_ticked else UNTICKED, box, is_field=True)


def _entries(widget: Any, box: Box, inside: list[Line]) -> list[Line]:
    value, is_text = widget.field_value, widget.field_type == pymupdf.PDF_WIDGET_TYPE_TEXT
    if not inside or (is_text and widget.field_flags & pymupdf.PDF_TX_FIELD_IS_PASSWORD):
        return []
    if widget.field_type == pymupdf.PDF_WIDGET_TYPE_LISTBOX:  # it shows the other choices too
        names = dict(x for x in widget.choice_values or () if not isinstance(x, str))
        chosen = (names.get(x, x) for x in ([value] if isinstance(value, str) else value))
        return [typed_line(", ".join(chosen), inside[0].box, is_field=True)]
    if is_text and widget.field_flags & pymupdf.PDF_TX_FIELD_IS_COMB:  # a square for each letter
        return [typed_line(value, box, is_field=True)]
    return [replace(line, is_field=True) for line in inside]


def _may_label(line: Line, entry: Line, field: Box) -> bool:
    reach = _LABEL_REACH * line.size
    is_near = line.box[1] < field[3] + reach and field[1] - reach < line.box[3]
    is_stacked = is_near and line.box[0] < field[2] and field[0] < line.box[2]
    return is_stacked or share_a_row(line, entry)


def _is_shown(page: pymupdf.Page, annotation: Any) -> bool:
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
