"""A form's entries and ticks, as lines of text. Runs only in a worker.

`matrix` leads from PyMuPDF's coordinates to the upright page.
"""

from dataclasses import replace
from itertools import groupby
from typing import Any

import pymupdf

from vlm_demo.media.pdf.annotations import is_shown
from vlm_demo.media.pdf.lines import Box, Line, Word, is_centred_in, tidy, typed_line
from vlm_demo.media.pdf.rows import TICKED, UNTICKED, share_a_row

_TICK_BOXES = (pymupdf.PDF_WIDGET_TYPE_CHECKBOX, pymupdf.PDF_WIDGET_TYPE_RADIOBUTTON)
_TICK_SIGNS = frozenset("xX✓✔✕✖✗✘●■")
_SQUARE_SIDE = (6, 20)  # points
_MOST_DRAWINGS = 2000  # a page with more is a map or a plot
_LABEL_REACH = 2  # ems above or below a field


def with_fields(page: pymupdf.Page, lines: list[Line], matrix: pymupdf.Matrix) -> list[Line]:
    """Marks the lines that are entries, and spells out what a field shows only as a picture."""
    fields = []
    for widget in page.widgets():
        if not is_shown(page, widget):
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
    """A form that was printed to PDF has only small squares, with a stroke or a sign in some."""
    if len(drawings) > _MOST_DRAWINGS:
        return lines
    small = [d for d in drawings if _SQUARE_SIDE[0] / 2 < _sides(d)[1] < _SQUARE_SIDE[1]]
    marks = [tuple(pymupdf.Rect(d["rect"]) * matrix) for d in small if _is_slanted(d)]
    ticks, rest = [], lines
    for rect in dict.fromkeys(tuple(d["rect"]) for d in small if _is_square(d)):
        box = tuple(pymupdf.Rect(rect) * matrix)
        outside, inside = _parted(rest, box, only_signs=False)
        if all(line.text in _TICK_SIGNS for line in inside):
            is_ticked = inside or any(is_centred_in(mark, box) for mark in marks)
            ticks.append(typed_line(TICKED if is_ticked else UNTICKED, box, is_field=True))
            rest = outside
    ticks = [tick for tick in ticks if any(share_a_row(line, tick) for line in rest)]
    return [*rest, *ticks] if any(tick.text == TICKED for tick in ticks) else lines


def _sides(drawing: dict[str, Any]) -> list[float]:
    left, top, right, bottom = drawing["rect"]
    return sorted((right - left, bottom - top))


def _is_square(drawing: dict[str, Any]) -> bool:
    short, long = _sides(drawing)
    is_outline = "s" in drawing["type"] and [x[0] for x in drawing["items"]] in (["re"], ["qu"])
    return is_outline and short >= max(_SQUARE_SIDE[0], 0.85 * long)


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
