"""The sidebar of saved work, and the Download buttons. assets/saved.js fills in its parts."""

import hashlib
import shutil
from collections.abc import Collection, Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Keyring, cache_key
from vlm_demo.core.settings import TabName
from vlm_demo.history.store import TITLE_CHARS, Entry, GoneError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.resumable import Journal
from vlm_demo.tasks.stored.datasets import DATASET
from vlm_demo.tasks.stored.job import UNPACKED
from vlm_demo.tasks.stored.shelf import Shelf
from vlm_demo.ui.identity import (
    GRADIOS_COPIES,
    PREVIEWS,
    RECEIVED,
    own_folder,
    owner_of,
    uploads_root,
)
from vlm_demo.ui.job_tab import JobTab
from vlm_demo.ui.saved_tab import SavedTab
from vlm_demo.ui.saved_work import SavedWork, Saving
from vlm_demo.ui.visitor import files_in_use, visitors_of
from vlm_demo.ui.widgets.controls import (
    EVERY_TIME,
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
_TAB_OF = {kind: kind for kind in get_args(TabName)} | {
    DATASET: "batch"
}  # field sets are not listed
_DIALOG = (
    f'<dialog id="saved" aria-labelledby="saved-heading" data-longest="{TITLE_CHARS}"><header>'
    '<h2 id="saved-heading">Saved work</h2>'
    '<button type="button" class="action" data-close>Close</button></header>'
    '<div id="saved-problem"></div><div id="saved-list"></div></dialog>'
)


class Sidebar:
    def __init__(
        self,
        runtime: Runtime,
        saving: Saving,
        strip: gr.Tabs,
        tabs: Mapping[str, SavedTab | JobTab],
    ) -> None:
        self._runtime, self._saving, self._strip, self._tabs = runtime, saving, strip, tabs
        html_area(_DIALOG, elem_classes="afloat")
        self._news = mailbox("vlmDemo.showSaved(letter)")
        # Its own, or news that came in the same frame would replace it unread.
        self._reply = mailbox("vlmDemo.showSaved(letter)")
        self._file = mailbox("vlmDemo.download(letter)")
        outputs = [self._reply, strip, *(each for tab in tabs.values() for each in tab.everything)]
        acted = action_relay("saved").click(self._act, None, outputs, **EVERY_TIME)
        notices = [tab.composer.notice for tab in tabs.values() if isinstance(tab, SavedTab)]
        action_relay("export").click(self._export, None, [self._file, *notices], **EVERY_TIME)
        for tab in tabs.values():
            own = tab.bookmark.change if isinstance(tab, SavedTab) else tab.follow_after(acted).then
            for after in (own, *(event.then for event in tab.changes)):
                after(self._describe, None, self._news, **EVERY_TIME)

    def _describe(self, request: gr.Request) -> str:
        return letter(**self._parts(request))

    def _act(self, request: gr.Request, event: gr.EventData) -> dict:
        click, updates, problem = read_click(event), {}, ""
        try:
            updates = self._apply(self._saving.shelf(request), request, click)
        except VlmDemoError as error:
            problem = notice_html(error)
        news = letter(**self._parts(request), done=click.name, problem=problem)
        return {**updates, self._reply: news}

    def _apply(self, shelf: Shelf, request: gr.Request, click: Click) -> dict:
        match click.name:
            case "new" | "open":
                is_new = click.name == "new"
                if (tab := self._tabs.get(click.id if is_new else click.value)) is None:
                    raise GoneError
                updates = tab.start_new(request) if is_new else tab.open(request, click.id)
                return {**updates, self._strip: gr.Tabs(selected=tab.name)}
            case "rename":
                shelf.history.rename(owner_of(request), click.id, click.value)
            case "delete":
                showing = [tab for tab in self._tabs.values() if tab.shows(request, click.id)]
                delete_entry(self._runtime, shelf, owner_of(request), click.id)
                return {k: v for tab in showing for k, v in tab.start_new(request).items()}
        return {}

    def _export(self, request: gr.Request, event: gr.EventData) -> dict:
        click = read_click(event)
        if not isinstance(tab := self._tabs.get(click.id), SavedTab):
            return {self._file: ""}
        try:
            name, text = tab.download(request, click.value)
        except VlmDemoError as error:
            return {self._file: letter(), tab.composer.notice: notice_html(error)}
        return {self._file: letter(name=name, text=text)}

    def _parts(self, request: gr.Request) -> dict[str, Any]:
        shelf, reason = self._saving.shelf(request), self._saving.for_visitor(request)[1]
        found = {name: tab.sessions.find(request) for name, tab in self._tabs.items()}
        sessions = {name: each for name, each in found.items() if each and each.greeted}
        try:
            entries = shelf.entries(owner_of(request), *_TAB_OF)
        except VlmDemoError as error:
            return {"status": _status(str(error)), "list": notice_html(error)}
        on_view = {name: session.entry_id for name, session in sessions.items()}
        running = {job.id for job in shelf.running(owner_of(request))}
        rows = "".join(
            _row(each, _TAB_OF[each.kind] in self._tabs, on_view.values(), each.id in running)
            for each in entries
        )
        rows = rows and f"<ul>{rows}</ul>"
        if reason:
            advice = "Your work goes when you close this page, so use Download to keep it."
            listing = f'<p class="hint">{plain(reason)} {advice}</p>{rows}'
            return {"status": _status(reason), "list": listing}
        new = "".join(action_button("new", kind, kind.capitalize()) for kind in self._tabs)
        rows = rows or '<p class="empty">Nothing yet. Ask a question.</p>'
        whose = plain(request.username or "this browser")
        listing = (
            f'<div class="actions" role="group" aria-label="Start new"><span>New</span>{new}</div>'
            f'{rows}<p class="hint">Kept on the server with its files, for {whose}.</p>'
        )
        problems = (each.problem for each in sessions.values() if isinstance(each, SavedWork))
        status = _status(next(filter(None, problems), ""))
        return {"status": status, "list": listing, "count": len(entries), "bookmarks": on_view}


def _status(reason: str) -> str:
    """`reason` says why work is not being saved, if it is not."""
    if reason:
        return f'<span title="{plain(reason)}"><span class="dot"></span>Not saving</span>'
    return '<span class="dot on"></span>Saving your work'


def _row(entry: Entry, has_tab: bool, on_view: Collection[str], is_running: bool) -> str:
    title, tab = plain(entry.title), entry.kind.capitalize() + ("" if has_tab else " (tab hidden)")
    state = f' data-value="{_TAB_OF[entry.kind]}"'
    state += ' aria-current="true"' * (entry.id in on_view) + ("" if has_tab else " disabled")
    when = "running" if is_running else f'<time data-seconds="{entry.updated:.0f}"></time>'
    buttons = "".join(
        f'<button type="button" class="action" data-ask="{verb.lower()}"'
        f' aria-label="{verb} {title}">{verb}</button>'
        for verb in ("Rename", "Delete")
    )
    return (
        f'<li data-id="{plain(entry.id)}"><button type="button" class="saved-title" dir="auto"'
        f' data-action="open" data-id="{plain(entry.id)}"{state}>'
        f'{title}</button><div class="saved-facts"><span class="hint">{plain(tab)} · '
        f"{when}</span>{buttons}</div></li>"
    )


def delete_entry(runtime: Runtime, shelf: Shelf, owner: str, entry_id: str) -> None:
    """From everywhere that it has been. Call it while handling one of the owner's events."""
    data_dir, history = runtime.settings.data_dir, shelf.history
    if not history.find(owner, entry_id):
        raise GoneError
    shelf.abandon(owner, entry_id)
    own = [visitor for visitor in visitors_of(runtime) if visitor.owner == owner]
    for visitor in own:  # first, or a tab that is still answering would save it anew
        if visitor.uses(entry_id):
            visitor.clear()
            visitor.tray.follow_indexes()
            if isinstance(visitor, SavedWork):
                visitor.remark = "The conversation that was open here has been deleted."
    in_use = {digest for visitor in own for digest in visitor.digests()}
    sizes = {digest: -1 for digest, _ in Journal(history.folder(entry_id) / UNPACKED)}
    sizes |= history.delete_files(owner, entry_id)
    sizes = {digest: size for digest, size in sizes.items() if digest not in in_use}
    needed, needed_uploads = files_in_use(runtime)
    _remove_copies(own_folder(data_dir, RECEIVED), sizes, needed_uploads)
    for digest in sizes:
        runtime.documents.forget(cache_key(digest, Keyring(owner)))
    _remove_previews(own_folder(data_dir, PREVIEWS), entry_id, sizes)
    # All owners share the other copies, so these go only if nobody's work uses them.
    unused = {d: size for d, size in sizes.items() if not (d in needed or history.holds(d))}
    for digest in unused:
        runtime.documents.forget(digest)
        with suppress(InputError, OSError):
            if (copy := runtime.files.store.path(digest, digest)) not in needed_uploads:
                copy.unlink()
    for folder in uploads_root(data_dir).glob(GRADIOS_COPIES):
        _remove_copies(folder, unused)
    history.delete(owner, entry_id)  # last, since even this needs some free space


def _remove_previews(folder: Path, entry_id: str, digests: Container[str]) -> None:
    """Downloads are named after their entry, and pictures after their file."""
    for path in list(folder.glob("*/*")):
        if (named_after := path.name.partition("-")[0]) == entry_id:
            shutil.rmtree(path, ignore_errors=True)
        elif named_after in digests:
            with suppress(OSError):
                path.unlink()


def _remove_copies(folder: Path, sizes: Mapping[str, int], spared: Container[Path] = ()) -> None:
    """Of the files whose sizes are given by digest, whatever the copies are called."""
    lengths = set(sizes.values())
    for path in list(folder.rglob("*")) if sizes else ():
        with suppress(OSError):
            if path not in spared and path.stat().st_size in lengths:
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                if digest in sizes:
                    path.unlink()
                    path.parent.rmdir()
