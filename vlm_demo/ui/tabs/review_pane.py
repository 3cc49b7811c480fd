"""The chosen cell: where its value stands on the page, and the form that accepts or corrects it."""

from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.tasks.batch.lines import own
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.values import normalise
from vlm_demo.ui.tabs.batch_session import BatchSession
from vlm_demo.ui.tabs.review import UNLABELLED, Cell, Review, review_of
from vlm_demo.ui.tabs.review_table import brief, items_of, typed
from vlm_demo.ui.widgets.controls import (
    Click,
    action_button,
    actions_html,
    letter,
    notes_html,
    notice_html,
    pager_html,
    read_click,
)
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.pane import Pane, entries_html, read_form, text_input, whole_form
from vlm_demo.ui.widgets.sheets import crop_html, placed, sheet_html

_MOST_OFFERS = 8
_FRAME = (
    '<section class="pane" aria-label="The chosen value"><div data-part="source"></div><div>'
    '<div data-part="form"></div><div data-part="problem"></div>'
    '<p class="hint" role="status" data-part="said"></p></div></section>'
)
_KEYS = (
    '<p class="hint keys"><kbd>Enter</kbd> saves and moves on · <kbd>↓</kbd> <kbd>↑</kbd> skip'
    " · <kbd>Ctrl+Z</kbd> undoes · <kbd>Esc</kbd> goes to the table</p>"
)


class ReviewPane:
    def __init__(
        self,
        session: Callable[[gr.Request], BatchSession],
        table: gr.HTML,
        draw_table: Callable[[BatchSession], str],
    ) -> None:
        self._session, self._table, self._draw = session, table, draw_table
        self._pane = Pane("batch-cell", _FRAME)
        self._pane.listen(self._act, None, [table])

    def _act(self, request: gr.Request, event: gr.EventData) -> dict:
        session, click = self._session(request), read_click(event)
        if (review := review_of(session)) is None:
            return {self._pane.mailbox: letter(parts={"source": "", "form": ""})}
        with review.lock:
            try:
                parts = {"problem": "", **_apply(session, review.refresh(session.metric), click)}
            except VlmDemoError as error:
                parts = {"problem": notice_html(error)}
            if click.name == "hold":  # a letter could take the place of one that is not yet read
                return {self._table: self._draw(session)}
            news = letter(parts=parts, about=review.about, unasked=click.name == "show")
            return {self._pane.mailbox: news, self._table: self._draw(session)}


def _apply(session: BatchSession, review: Review, click: Click) -> dict[str, str]:
    """The parts to draw anew. A form names its run, since a newer one may be on view by now."""
    run, _, cell_id = click.id.partition("/")
    cell = review.find(cell_id) if run == review.run.id else None
    if click.name == "hold":
        if review.is_suggested:
            review.choose(cell)
        return {}
    if click.name == "page" and (cell := review.chosen):
        return {"source": _source_html(session, cell, click.number)}
    said = _change(review, click, cell, session.metric)
    if cell := review.refresh(session.metric).chosen:
        return {
            "source": _source_html(session, cell),
            "form": _form_html(review, cell),
            "said": said,
        }
    return {"source": "", "form": _done_html(review), "said": said}


def _change(review: Review, click: Click, cell: Cell | None, metric: str) -> str:
    """Gives what to tell the person."""
    match click.name:
        case "choose":
            review.choose(review.find(click.value))
        case "next" | "previous":
            review.step(1 if click.name == "next" else -1)
        case "undo":
            review.undo()
            return "Undone."
        case "uncheck" if cell:
            review.label(cell, UNLABELLED)
            return "The label is removed."
        case "save" if cell:
            # Or a table's label, which may be one of several, would be replaced by itself.
            if (label := _read(cell, click)) != cell.shown or not cell.is_checked:
                review.label(cell, label)
            review.choose(cell)
            review.choose(review.refresh(metric).next_unchecked())
            return f"Saved {_title(cell)}: {brief(label, cell.field)}"
        case "save":
            raise InputError("Another run is on view now, so nothing was saved.")
    return ""


def _read(cell: Cell, click: Click) -> Any:
    field = cell.field
    if cell.is_answer:
        if not click.value.strip():
            raise InputError("Type the right answer.")
        return click.value.strip()
    if field.type != "table":
        return _value(field, click.value, [cell.value, cell.shown])
    texts, width, rows = [text for _, text in read_form(click)], len(field.columns), []
    known = [*items_of(field, cell.value), *items_of(field, cell.shown)]
    for start in range(0, len(texts), width):
        pairs = zip(field.columns, texts[start : start + width], strict=False)
        row = {c.name: _value(c, text, [each.get(c.name) for each in known]) for c, text in pairs}
        if any(value is not None for value in row.values()):
            rows.append(row.get("", row))  # a plain list has one column, with no name
    return rows or None


def _value(field: Field, text: str, known: Sequence[Any]) -> Any:
    """What is left as it was shown is not read again: 1.125 could then be 1125."""
    if same := [value for value in known if text.strip() and typed(value, field) == text]:
        return same[0]
    value = normalise(field, text)
    return (text.strip() or None) if field.type == "any" else value


def _title(cell: Cell) -> str:
    return f"{plain(cell.field.name or 'Answer')} of {brief(cell.document)}"


def _form_html(review: Review, cell: Cell) -> str:
    target, field = f"{review.run.id}/{cell.id}", cell.field
    name = 'aria-labelledby="batch-cell-title" aria-describedby="batch-cell-about"'
    buttons = [
        '<button class="action main">Save and next</button>',
        action_button("next", "", "Skip"),
        action_button("undo", "", "Undo", enabled=bool(review.earlier)),
        *[action_button("uncheck", target, "Remove label")] * (cell.own_label is not UNLABELLED),
    ]
    if field.type == "table":
        rows = [_item_html(field, item) for item in items_of(field, cell.shown) or [{}]]
        head = "".join(f"<span>{plain(column.name)}</span>" for column in field.columns)
        entries = f'<div class="entry hint" aria-hidden="true">{head}</div>'
        entries += entries_html("row", rows, _item_html(field, {}))
        group = f'<div class="items" role="group" {name}>{entries}</div>'
        form = whole_form("save", target, group + actions_html(buttons))
    else:
        hint = "The right answer" if cell.is_answer else "Empty: not in the document"
        offers = [action_button("save", target, text[:40], text) for text in _offers(cell)]
        form = (
            f'<form data-action="save" data-id="{target}"><textarea rows="1" {name}'
            f' spellcheck="false" placeholder="{hint}">{plain(typed(cell.shown, field))}</textarea>'
            f"{actions_html(['<span class=hint>Or save</span>', *offers] if offers else [])}"
            f"{actions_html(buttons)}</form>"
        )
    about = f'<div id="batch-cell-about">{_about_html(cell)}</div>'
    return f'<h3 id="batch-cell-title">{_title(cell)}</h3>{about}{form}{_KEYS}'


def _item_html(field: Field, item: dict[str, Any]) -> str:
    cells = ((column.name, typed(item.get(column.name), column)) for column in field.columns)
    return "".join(text_input("cell", name or field.name, text) for name, text in cells)


def _offers(cell: Cell) -> list[str]:
    """Other values that one click saves."""
    field, readings = cell.field, cell.detail.get("readings") or {}
    listed = (True, False) if field.type == "boolean" else field.choices
    values = [cell.value, *readings.values(), *(listed if len(listed) <= _MOST_OFFERS else ())]
    texts = dict.fromkeys(typed(value, field) for value in values)
    return [text for text in texts if text not in ("", typed(cell.shown, field))]


def _about_html(cell: Cell) -> str:
    row, detail, texts = cell.row, cell.detail, {}
    if cell.is_answer:
        texts = {"Question": row["question"], "Direct answer": row.get("direct")}
        texts |= {"Chain": row.get("chain"), "Summary": row.get("summary")}
        texts["Right answers"] = "\n".join(row.get("labels", ()))
    elif cell.field.type != "table" and detail.get("text") != typed(cell.shown, cell.field):
        texts["Printed as"] = detail.get("text")
    if not cell.failed and cell.shown != cell.value:
        texts["The model gave"] = typed(cell.value, cell.field) or "nothing"
    facts = "".join(
        f"<dt>{title}</dt><dd>{plain(str(text))}</dd>" for title, text in texts.items() if text
    )
    reasons = " ".join(detail.get("reasons") or ())
    doubt = f'<p class="verdict"><b>Doubtful.</b> {plain(reasons)}</p>' * cell.is_doubtful
    problem, notes = notice_html(row.get("error")), notes_html(row.get("notes", ()))
    return f"{problem}{doubt}{facts and f'<dl>{facts}</dl>'}{notes}"


def _done_html(review: Review) -> str:
    more = "More will follow as the run goes on." if review.run.running else ""
    buttons = [action_button("undo", "", "Undo")] * bool(review.earlier)
    return (
        '<h3 tabindex="-1">Nothing is left to check</h3><p class="hint">'
        f"{more} Choose any cell to see or change it, or go on to Compare.</p>"
        + actions_html(buttons)
    )


def _source_html(session: BatchSession, cell: Cell, turned_to: int | None = None) -> str:
    """The pages of all the row's files are counted through, from 0."""
    row = cell.row
    files = {name: file for name in row["files"] if (file := session.attachment(name))}
    sheets = [(name, n) for name, file in files.items() for n in range(1, file.page_count + 1)]
    if not sheets:
        return '<p class="hint">Its file cannot be shown.</p>' * bool(row["files"])
    sources = ((each.get("file"), each.get("page")) for each in (cell.detail, *_pages(cell)))
    home = next((sheets.index(source) for source in sources if source in sheets), 0)
    at = home if turned_to is None else min(turned_to, len(sheets) - 1)
    name, page = sheets[at]
    box = cell.detail.get("box") if at == home else None
    where = f"{name}, page {page} of {files[name].page_count:,}"
    back = action_button("page", "back", "‹", at - 1, enabled=at > 0, spoken="Previous page")
    on = action_button("page", "on", "›", at + 1, enabled=at + 1 < len(sheets), spoken="Next page")
    caption = plain(where)
    pager = pager_html("Pages", back, caption, on) if sheets[1:] else f"<p class=hint>{caption}</p>"
    if (picture := session.tray.large_page(files[name], page)) is None:
        return f'<p class="hint">This page cannot be shown.</p>{pager}'
    mark = f'<mark class="number" style="{placed(box)}"></mark>' if box else ""
    sheet = sheet_html(*picture, where, mark)
    alt = f"The part of the page that reads: {cell.detail.get('text')}"
    crop = crop_html(session.tray, files[name], page, tuple(box), alt) if box else None
    return (
        f'<button type="button" class="whole" popovertarget="batch-page">{sheet}Whole page</button>'
        f"<div>{crop or f'<div class=leaf tabindex=0>{sheet}</div>'}{pager}</div>"
        '<div id="batch-page" popover tabindex="-1"><button type="button" class="action"'
        f' popovertarget="batch-page">Close</button>{sheet}</div>'
    )


def _pages(cell: Cell) -> list[dict[str, Any]]:
    return own(cell.row, "pages") or []
