"""A session's work as a file. It goes straight to the browser, so nothing is left on disk."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.history.record import Figure, Record, WebPage
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.prompt.files import Files
from vlm_demo.tasks.reply import Reply
from vlm_demo.ui.saved_work import SavedWork
from vlm_demo.ui.widgets.controls import action_button
from vlm_demo.ui.widgets.markdown import LATEX_DELIMITERS, render_markdown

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


_PIXELS = 1_200_000
_PAGES_OF_A_FILE = 12
_FRAMES = 4
_PICTURES_IN_ALL = 100  # it should still go by mail


class Figures:
    """For one export. A document is shown by the pages picked, and those that answers used."""

    def __init__(
        self, files: Files, passwords: Mapping[str, str], replies: Iterable[Reply]
    ) -> None:
        self._files = files
        self._passwords = passwords
        self._used = {(used.file, used.page) for reply in replies for used in reply.pages}
        self._left = _PICTURES_IN_ALL

    def of(self, file: Attachment) -> list[Figure]:
        if self._left <= 0:
            return [Figure(f"{file.name} is not shown, to keep this file small.")]
        try:
            figures = self._draw(file)
        except VlmDemoError as error:
            return [Figure(f"Not shown: {error}")]
        self._left -= len(figures)
        return figures

    def _draw(self, file: Attachment) -> list[Figure]:
        media = self._files.open(file, self._passwords).media
        if file.kind == "video":
            frames = media.frames(_FRAMES, _PIXELS // _FRAMES)
            return [Figure(f"{file.name} at {each.time_s:.1f} s", each.image) for each in frames]
        if file.page_count == 1:
            return [Figure(file.name, media.picture(1, _PIXELS))]
        used = {page for name, page in self._used if name == file.name and page <= file.page_count}
        pages = sorted(used.union(file.pages or ())) or [1]
        figures = [
            Figure(f"{file.name}, page {page} of {file.page_count:,}", media.picture(page, _PIXELS))
            for page in pages[:_PAGES_OF_A_FILE]
        ]
        if rest := pages[_PAGES_OF_A_FILE:]:
            figures.append(Figure(f"Not shown: {file.name}, pages {format_pages(rest)}"))
        return figures
