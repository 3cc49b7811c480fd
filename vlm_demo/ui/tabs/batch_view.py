"""The Batch tab's files, progress, results and downloads, as HTML."""

from collections.abc import Mapping, Sequence

from vlm_demo.tasks.batch.exports import FORMS
from vlm_demo.tasks.batch.finding import is_table
from vlm_demo.ui.tabs.batch_session import BatchSession
from vlm_demo.ui.tabs.review import review_of
from vlm_demo.ui.tabs.review_table import table_html, tally_html
from vlm_demo.ui.tabs.run_comparison import RunComparison, setup_of
from vlm_demo.ui.widgets.controls import (
    action_button,
    action_form,
    actions_html,
    notes_html,
    notice_html,
    progress_line,
)
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.tray import FileCard

RESULT_FORMATS = {"csv": "CSV", "xlsx": "Excel", "jsonl": "JSONL", "parquet": "Parquet"}
_FILES_LISTED = 12
_ABOUT_TABLES = (
    "A table is CSV, Excel, JSONL or Parquet. For labels, give it a file column and one for each"
    " field. For questions, the columns are file, question and answer."
)


def uploads_html(uploads: Sequence[FileCard]) -> str:
    cards = sorted(uploads, key=lambda card: (not is_table(card.name), not card.problem, card.name))
    if not cards:
        return f'<h2>Files</h2><p class="hint">{_ABOUT_TABLES}</p>'
    items = "".join(map(_upload, cards[:_FILES_LISTED]))
    more = len(cards) - _FILES_LISTED
    rest = f'<p class="hint">and {more:,} more</p>' if more > 0 else ""
    return f'<h2>Files</h2><ul class="uploads">{items}</ul>{rest}'


def _upload(card: FileCard) -> str:
    remove = action_button("remove", card.id, "Remove", hint=f"Remove {card.name}")
    problem = f'<p class="problem">{plain(card.problem)}</p>' if card.problem else ""
    unlock = action_form("unlock", card.id, "Password", "Unlock", kind="password") * card.locked
    return f"<li><span>{plain(card.name)}</span>{remove}{problem}{unlock}</li>"


def progress_html(session: BatchSession) -> str:
    if (run := session.job) is None:
        tables = [name for name in session.uploads if is_table(name)]
        count = len(session.uploads) - len(tables)
        held = " and ".join([*tables, *[f"{count:,} file{'s' * (count != 1)}"] * bool(count)])
        return held and f'<p class="hint">Ready to run: {plain(held)}</p>'
    pace = run.pace
    doing = " · ".join(filter(None, [pace.time_left, run.status or "Starting"]))
    after = f'<p class="working">{plain(doing)}</p>' * run.running
    done = f'<b>{pace.count} done</b> <span class="hint">{plain(setup_of(run))}</span>'
    line = progress_line(done, after, pace.done, pace.total, "Rows done")
    return line + notice_html(run.problem) + notes_html(run.notes)


def results_html(session: BatchSession) -> str:
    if (review := review_of(session)) is None:
        return ""
    with review.lock:
        if not review.refresh(session.metric).rows:
            return ""
        chosen = review.choices["step"]
        steps = "".join(
            f'<button type="button" data-action="choose" data-id="step" data-value="{step}"'
            f' aria-pressed="{str(step == chosen).lower()}">{step.title()}</button>'
            for step in ("review", "compare")
        )
        body = table_html(review) if chosen == "review" else RunComparison(session, review).html()
        head = f'<header><div class="steps">{steps}</div>{tally_html(review)}</header>'
    return f'<section class="pane results" aria-label="Results">{head}{body}</section>'


def downloads_html(session: BatchSession) -> str:
    forms = {form: title for form, (title, _) in FORMS.items()}
    groups = [_downloads("results", RESULT_FORMATS)] * bool(session.job and session.job.pace.done)
    return actions_html(groups + [_downloads("dataset", forms)] * bool(session.dataset))


def _downloads(what: str, titles: Mapping[str, str]) -> str:
    buttons = "".join(
        action_button("download", f"{what}.{form}", title, spoken=f"Download {what} as {title}")
        for form, title in titles.items()
    )
    return f'<div class="downloads"><span aria-hidden="true">Download {what}</span>{buttons}</div>'
