"""What people have added to a page: a form's entries, and comments. Runs only in a worker."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import pymupdf

from vlm_demo.media.pdf.lines import Box, Line, Word, is_centred_in, tidy, typed_line
from vlm_demo.media.pdf.rows import TICKED, UNTICKED, share_a_row

_UNSEEN = pymupdf.PDF_ANNOT_IS_HIDDEN | pymupdf.PDF_ANNOT_IS_NO_VIEW
_TICK_BOXES = (pymupdf.PDF_WIDGET_TYPE_CHECKBOX, pymupdf.PDF_WIDGET_TYPE_RADIOBUTTON)
_MARKUP = ("Highlight", "Underline", "Squiggly", "StrikeOut")
_NO_COMMENTS = ("FreeText", "Popup", "Redact")  # the first is on the page already
_LABEL_REACH = 2  # ems above or below a field
_LONGEST_QUOTE = 30  # words


def with_fields(page: pymupdf.Page, lines: list[Line], upright: pymupdf.Matrix) -> list[Line]:
    """Marks the lines that are entries, and spells out what a field shows only as a picture."""
    fields = []
    for widget in page.widgets():
        flags = page.parent.xref_get_key(widget.xref, "F")[1]
        if (flags.isdecimal() and int(flags) & _UNSEEN) or not _is_on(page, widget.rect):
            continue
        is_tick = widget.field_type in _TICK_BOXES
        if is_tick or widget.field_value:
            box = tuple(widget.rect * page.rotation_matrix * upright)
            lines, inside = _parted(lines, box, only_signs=is_tick)
            entries = [_tick(page, widget, box)] if is_tick else _entries(widget, box, inside)
            fields.append((tidy(widget.field_label or widget.field_name or ""), box, entries))
    for name, box, entries in fields:
        if entries and name and not any(_may_label(line, entries[0], box) for line in lines):
            entries[0] = entries[0].part([Word(f"{name}:", entries[0].box), *entries[0].words])
    return [*lines, *(entry for _, _, entries in fields for entry in entries)]


def comments(page: pymupdf.Page, lines: Sequence[Line], upright: pymupdf.Matrix) -> Iterator[str]:
    for note in page.annots():
        kind, text = note.type[1], tidy(note.info["content"].replace("\r", "\n"))
        if note.flags & _UNSEEN or kind in _NO_COMMENTS or not _is_on(page, note.rect):
            continue
        if kind == "FileAttachment":
            name = tidy(page.parent.xref_get_key(note.xref, "FS/F")[1])
            yield f"Attached file, not read: {name}" + (f" ({text})" * (text not in ("", name)))
        elif text:
            author = tidy(note.info["title"])
            corners = (note.vertices or []) if kind in _MARKUP else []
            quote = _quote(corners, lines, page.rotation_matrix * upright)
            yield f"Comment{f' by {author}' * bool(author)}{f' on “{quote}”' * bool(quote)}: {text}"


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


def _quote(corners: list[Any], lines: Sequence[Line], matrix: pymupdf.Matrix) -> str:
    quads = (pymupdf.Quad(corners[n : n + 4]) for n in range(0, len(corners) - 3, 4))
    areas = [tuple(quad.rect * matrix) for quad in quads]
    words = [w.text for x in lines for w in x.words if any(is_centred_in(w.box, a) for a in areas)]
    return " ".join(words[:_LONGEST_QUOTE]) + "…" * (len(words) > _LONGEST_QUOTE)


def _is_on(page: pymupdf.Page, rect: pymupdf.Rect) -> bool:
    return page.rect.intersects((rect + (-1, -1, 1, 1)) * page.rotation_matrix)  # noqa: RUF005
