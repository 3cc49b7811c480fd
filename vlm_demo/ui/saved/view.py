"""The sidebar of saved work as HTML. assets/saved.js opens it and fills in its parts."""

from collections.abc import Collection, Mapping, Sequence

from vlm_demo.history.store import TITLE_CHARS, Entry
from vlm_demo.ui.controls import action_button
from vlm_demo.ui.markdown import plain

OPENER = (
    '<div id="saved-bar"><span id="saved-status" class="hint" role="status"></span>'
    '<button type="button" class="action" id="saved-opener" aria-controls="saved"'
    ' aria-expanded="false">Saved work</button></div>'
)


def sidebar_html() -> str:
    return (
        f'<dialog id="saved" aria-labelledby="saved-heading" data-longest="{TITLE_CHARS}"><header>'
        '<h2 id="saved-heading">Saved work</h2>'
        '<button type="button" class="action" data-close>Close</button></header>'
        '<div id="saved-problem"></div><div id="saved-list"></div></dialog>'
    )


def status_html(reason: str) -> str:
    """`reason` says why work is not being saved, if it is not."""
    if reason:
        return f'<span title="{plain(reason)}"><span class="dot"></span>Not saving</span>'
    return '<span class="dot on"></span>Saving conversations'


def unsaved_html(reason: str) -> str:
    return (
        f'<p class="hint">{plain(reason)} Your work goes when you close this page, so use'
        " Download to keep it.</p>"
    )


def list_html(
    entries: Sequence[Entry], labels: Mapping[str, str], on_view: Collection[str], whose: str
) -> str:
    """`labels` names the tabs that this server shows."""
    new = "".join(action_button("new", kind, label) for kind, label in labels.items())
    rows = "".join(_row(entry, labels, entry.id in on_view) for entry in entries)
    listing = f"<ul>{rows}</ul>" if rows else '<p class="empty">Nothing yet. Ask a question.</p>'
    return (
        f'<div class="actions" role="group" aria-label="Start new"><span>New</span>{new}</div>'
        f'{listing}<p class="hint">Kept on the server with its files, for {plain(whose)}.</p>'
    )


def _row(entry: Entry, labels: Mapping[str, str], on_view: bool) -> str:
    title = plain(entry.title)
    tab = labels.get(entry.kind) or f"{entry.kind.capitalize()} (tab hidden)"
    state = ' aria-current="true"' * on_view + " disabled" * (entry.kind not in labels)
    buttons = "".join(
        f'<button type="button" class="action" data-ask="{verb.lower()}"'
        f' aria-label="{verb} {title}">{verb}</button>'
        for verb in ("Rename", "Delete")
    )
    return (
        f'<li data-id="{plain(entry.id)}"><button type="button" class="saved-title" dir="auto"'
        f' data-action="open" data-id="{plain(entry.id)}" data-value="{plain(entry.kind)}"{state}>'
        f'{title}</button><div class="saved-facts"><span class="hint">{plain(tab)} · '
        f'<time data-seconds="{entry.updated:.0f}"></time></span>{buttons}</div></li>'
    )
