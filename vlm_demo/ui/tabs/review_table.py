"""A run's values as a table, a window of rows at a time."""

from typing import Any

from vlm_demo.tasks.batch.cells import listed, text_of
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.resumable import Record
from vlm_demo.ui.tabs.review import WINDOW, Cell, Review
from vlm_demo.ui.widgets.controls import action_button, pager_html
from vlm_demo.ui.widgets.markdown import plain

_CELL_CHARS = 140


def typed(value: Any, field: Field | None = None) -> str:
    """As a person would type it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if field and field.type == "money" and isinstance(value, float) and value == round(value, 2):
        return f"{value:.2f}"
    return text_of(value)


def brief(value: Any, field: Field | None = None) -> str:
    if isinstance(value, list):
        return f"{len(value):,} row{'s' * (len(value) != 1)}"
    text = " ".join(typed(value, field).split())
    return plain(text if len(text) <= _CELL_CHARS else f"{text[:_CELL_CHARS]}…") or "<i>empty</i>"


def items_of(field: Field, value: Any) -> list[dict[str, Any]]:
    """The rows of a table's value or label, each by column."""
    first = field.columns[0].name
    return [each if isinstance(each, dict) else {first: each} for each in listed(value)]


def tally_html(review: Review) -> str:
    cells = [cell for row in review.rows for cell in row if not cell.failed]
    checked = [cell for cell in cells if cell.is_checked]
    doubtful = sum(cell.is_doubtful and not cell.is_checked for cell in cells)
    failed = len(review.rows) - len(cells) // len(review.fields)
    parts = [f'<span class="badge caution">{doubtful:,} doubtful</span>'] * bool(doubtful)
    parts += [f'<span class="badge bad">{failed:,} failed</span>'] * bool(failed)
    right = f", the model right on {sum(cell.is_right for cell in checked):,}" * bool(checked)
    return (
        f'<p class="hint">{" ".join(parts)} {len(checked):,} of {len(cells):,} checked{right}</p>'
    )


def table_html(review: Review) -> str:
    run, chosen = review.run, review.chosen
    shown = review.rows[review.first_shown : review.first_shown + WINDOW]
    before = {"question": "Question"} if run.has_table and not run.options.fields else {}
    before |= {"direct_answer": "Direct"} if run.options.mode == "reason" else {}
    titles = ["Document", *before.values()]
    titles += [field.name for field in run.options.fields] or ["Answer", "Result"]
    # Tab stops once in the table, and the arrow keys do the rest.
    stop = next((c for row in shown for c in row if chosen and c.id == chosen.id), shown[0][0])
    body = []
    for cells in shown:
        row = cells[0].row
        texts = [brief(row[key]) if row.get(key) else "" for key in before]
        texts += [_cell_html(cell, cell is stop, cell is chosen) for cell in cells]
        texts += [_outcome(row)] if cells[0].is_answer else []
        own = "".join(f"<td>{text}</td>" for text in texts)
        body.append(f'<tr class="result"><th scope="row">{brief(cells[0].document)}</th>{own}</tr>')
    head = "".join(f'<th scope="col">{plain(title)}</th>' for title in titles)
    return (
        f'<div class="scroller" data-shows="{review.about}">'
        '<table aria-label="Results, the doubtful first">'
        f"<thead><tr>{head}</tr></thead><tbody>{''.join(body)}</tbody></table></div>{_pager(review)}"
    )


def _cell_html(cell: Cell, is_stop: bool, is_chosen: bool) -> str:
    def short(value: Any) -> str:
        return brief(
            items_of(cell.field, value) or None if cell.field.columns else value, cell.field
        )

    text, state = short(cell.shown), "doubtful" if cell.is_doubtful else ""
    if cell.failed:
        cause = "<i>failed</i>" if cell.column else brief(cell.row["error"])
        text, state = text if cell.is_checked else cause, "failed"
    elif cell.is_right:
        state = "right"
    elif cell.is_checked:
        text, state = f"{text} <del>{short(cell.value)}</del>", "corrected"
    return (
        f'<button type="button" class="cell {state}" data-review="choose" value="{cell.id}"'
        f' tabindex="{is_stop - 1}"{" aria-current=true" * is_chosen}><span>{text}</span>'
        f'<span class="sr-only">{state and f", {state}"}</span></button>'
    )


def _outcome(row: Record) -> str:
    score, direct = row.get("score"), row.get("direct_score")
    if row.get("error"):
        text, kind = "Failed", "bad"
    elif score is None:
        return ""
    elif direct not in (None, score):
        text, kind = ("Fixed", "good") if score > direct else ("Broken", "bad")
    else:
        text, kind = {100: ("Right", "good"), 0: ("Wrong", "caution")}.get(
            score, (f"{score:.0f}", "")
        )
    return f'<span class="badge {kind}">{text}</span>'


def _pager(review: Review) -> str:
    first, count = review.first_shown, len(review.rows)
    if count <= WINDOW:
        return ""
    end = min(first + WINDOW, count)
    back = action_button("rows", "earlier", "‹ Earlier", first - 1, enabled=first > 0)
    on = action_button("rows", "later", "Later ›", end, enabled=end < count)
    return pager_html("Rows", back, f"{first + 1:,}–{end:,} of {count:,}", on)
