"""The sidebar of saved work, and the Download buttons. assets/saved.js fills in its parts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import gradio as gr

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Keyring, cache_key
from vlm_demo.history.store import TITLE_CHARS, Entry, GoneError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.saved_files import SavedFiles, remove_copies
from vlm_demo.ui.identity import current_holder, owner_of
from vlm_demo.ui.previews import RECEIVED, remove_previews, uploads_root
from vlm_demo.ui.saved_work import SavedWork, Saving
from vlm_demo.ui.tab import Tab
from vlm_demo.ui.visitor import files_in_use, visitors_of
from vlm_demo.ui.widgets.controls import (
    QUIETLY,
    Click,
    action_button,
    action_relay,
    html_area,
    letter,
    mailbox,
    notice_html,
    read_click,
)
from vlm_demo.ui.widgets.markdown import plain

OPENER = (
    '<div id="saved-bar"><span id="saved-status" class="hint" role="status"></span>'
    '<button type="button" class="action" id="saved-opener" aria-controls="saved"'
    ' aria-expanded="false">Saved work</button></div>'
)
_EVERY_TIME = {"trigger_mode": "multiple", **QUIETLY}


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


class Sidebar:
    def __init__(
        self, runtime: Runtime, saving: Saving, strip: gr.Tabs, tabs: Mapping[str, Tab]
    ) -> None:
        self._runtime = runtime
        self._saving = saving
        self._strip = strip
        self._tabs = tabs
        html_area(sidebar_html(), elem_classes="afloat")
        self._news = mailbox("vlmDemo.showSaved(letter)")
        download = mailbox("vlmDemo.download(letter)")
        outputs = [self._news, strip, *(each for tab in tabs.values() for each in tab.everything)]
        action_relay("saved").click(self._act, None, outputs, **_EVERY_TIME)
        notices = [tab.composer.notice for tab in tabs.values()]
        self._download = download
        action_relay("export").click(self._export, None, [download, *notices], **_EVERY_TIME)
        for tab in tabs.values():
            tab.bookmark.change(self._describe, None, self._news, **_EVERY_TIME)
            for event in tab.changes:
                event.then(self._describe, None, self._news, **_EVERY_TIME)

    def _describe(self, request: gr.Request) -> str:
        return letter(**self._parts(request))

    def _parts(self, request: gr.Request) -> dict[str, Any]:
        saved_files, reason = self._saving.for_visitor(request)
        if saved_files is None:
            return {"status": status_html(reason), "list": unsaved_html(reason)}
        found = {kind: tab.sessions.find(request) for kind, tab in self._tabs.items()}
        sessions = {kind: each for kind, each in found.items() if each and each.greeted}
        on_view = {kind: each.entry.id if each.entry else "" for kind, each in sessions.items()}
        try:
            entries = saved_files.history.entries(owner_of(request))
        except VlmDemoError as error:
            return {"status": status_html(str(error)), "list": notice_html(str(error))}
        labels = {kind: kind.capitalize() for kind in self._tabs}
        whose = request.username or "this browser"
        return {
            "status": status_html(next((s.problem for s in sessions.values() if s.problem), "")),
            "list": list_html(entries, labels, on_view.values(), whose),
            "count": len(entries),
            "bookmarks": on_view,
        }

    def _act(self, request: gr.Request, event: gr.EventData) -> dict:
        click, updates, problem = read_click(event), {}, ""
        try:
            updates = self._apply(request, click)
        except VlmDemoError as error:
            problem = notice_html(str(error))
        news = letter(**self._parts(request), done=click.name, problem=problem)
        return {**updates, self._news: news}

    def _apply(self, request: gr.Request, click: Click) -> dict:
        saved_files, _ = self._saving.for_visitor(request)
        if saved_files is None:
            return {}
        match click.name:
            case "new":
                return self._show(request, click.id, None)
            case "open":
                return self._show(request, click.value, click.id)
            case "rename":
                saved_files.history.rename(owner_of(request), click.id, click.value)
            case "delete":
                showing = [tab for tab in self._tabs.values() if tab.shows(request, click.id)]
                delete_conversation(self._runtime, saved_files, owner_of(request), click.id)
                return {k: v for tab in showing for k, v in tab.start_new(request).items()}
        return {}

    def _show(self, request: gr.Request, kind: str, entry_id: str | None) -> dict:
        if (tab := self._tabs.get(kind)) is None:
            raise GoneError
        updates = tab.start_new(request) if entry_id is None else tab.open(request, entry_id)
        return {**updates, self._strip: gr.Tabs(selected=kind)}

    def _export(self, request: gr.Request, event: gr.EventData) -> dict:
        click = read_click(event)
        if (tab := self._tabs.get(click.id)) is None:
            return {self._download: ""}
        try:
            name, text = tab.download(request, click.value)
        except VlmDemoError as error:
            return {self._download: letter(), tab.composer.notice: notice_html(str(error))}
        return {self._download: letter(name=name, text=text)}


def delete_conversation(
    runtime: Runtime, saved_files: SavedFiles, owner: str, entry_id: str
) -> None:
    """Call it while handling one of the owner's events, which tells where their uploads are."""
    data_dir = runtime.settings.data_dir
    own = [visitor for visitor in visitors_of(runtime) if visitor.owner == owner]
    for visitor in own:  # first, or a tab that is still answering would save it anew
        if isinstance(visitor, SavedWork) and visitor.entry and visitor.entry.id == entry_id:
            visitor.clear()
            visitor.remark = "The conversation that was open here has been deleted."
            visitor.tray.follow_indexes()
    sizes = saved_files.history.delete_files(owner, entry_id)
    in_use = {digest for visitor in own for digest in visitor.digests()}
    sizes = {digest: size for digest, size in sizes.items() if digest not in in_use}
    needed, needed_uploads = files_in_use(runtime)
    remove_copies(uploads_root(data_dir) / RECEIVED / current_holder(), sizes, needed_uploads)
    remove_previews(data_dir, sizes)
    for digest in sizes:
        runtime.documents.forget(cache_key(digest, Keyring(owner)))
    _remove_shared(runtime, saved_files, {d: size for d, size in sizes.items() if d not in needed})
    saved_files.history.delete(owner, entry_id)  # last, since even this needs some free space


def _remove_shared(runtime: Runtime, saved_files: SavedFiles, sizes: Mapping[str, int]) -> None:
    """The copies that all owners share, unless anybody's saved work still uses them."""
    unused = {
        digest: size for digest, size in sizes.items() if not saved_files.history.holds(digest)
    }
    for digest in unused:
        saved_files.remove_working_copy(digest)
        runtime.documents.forget(digest)
    for folder in uploads_root(runtime.settings.data_dir).glob("[0-9a-f]" * 64):  # Gradio's copies
        remove_copies(folder, unused)
