"""A session's work as a file. It goes straight to the browser, so nothing is left on disk."""

import re
from dataclasses import replace
from datetime import date

from vlm_demo.core.errors import InputError
from vlm_demo.history.record import Record
from vlm_demo.history.web_page import WebPage
from vlm_demo.tasks.saving.figures import Figures
from vlm_demo.ui.saved.work import SavedWork
from vlm_demo.ui.widgets.controls import action_button
from vlm_demo.ui.widgets.formulas import LATEX_DELIMITERS
from vlm_demo.ui.widgets.markdown import render_markdown

_FORMATS = {"html": "HTML", "md": "Markdown", "json": "JSON"}
# Typesetting needs a script, so a formula stays TeX between the usual dollar signs.
_DOLLARS = {
    ord(str(marks[end])): "$$" if marks["display"] else "$"
    for marks in LATEX_DELIMITERS
    for end in ("left", "right")
}


def export_buttons(kind: str) -> list[str]:
    buttons = "".join(
        action_button("export", kind, label, suffix, spoken=f"Download {label}")
        for suffix, label in _FORMATS.items()
    )
    return [f'<div class="downloads"><span aria-hidden="true">Download</span>{buttons}</div>']


def export(session: SavedWork, record: Record, title: str, suffix: str) -> tuple[str, str]:
    """The file's name and its text."""
    if suffix not in _FORMATS:
        raise InputError("Choose HTML, Markdown or JSON.")
    name = "-".join(re.findall(r"[^\W_]+", title.lower()))[:60] or session.kind
    if suffix == "md":
        text = record.as_markdown()
    elif suffix == "json":
        text = replace(record, data={"kind": session.kind, "title": title, **record.data}).as_json()
    else:
        session.fetch_files()
        replies = [reply for turn in session.conversation.path for reply in turn.replies]
        figures = Figures(session.runtime.files, session.passwords, replies)
        page = WebPage(lambda text: render_markdown(text).translate(_DOLLARS), figures.of)
        text = page.of(record, title, f"{session.runtime.settings.title} · {date.today()}")
    return f"{name}.{suffix}", text
