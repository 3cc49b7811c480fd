"""What the sidebar's buttons and the Download buttons do."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.history.store import GoneError
from vlm_demo.runtime import Runtime
from vlm_demo.ui.controls import (
    QUIETLY,
    Action,
    action_relay,
    html_area,
    letter,
    mailbox,
    notice_html,
    read_action,
)
from vlm_demo.ui.identity import owner_of
from vlm_demo.ui.saved.deleting import delete_conversation
from vlm_demo.ui.saved.saving import Saving
from vlm_demo.ui.saved.view import list_html, sidebar_html, status_html, unsaved_html
from vlm_demo.ui.tab import Tab

_EVERY_TIME = {"trigger_mode": "multiple", **QUIETLY}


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
        keeper, reason = self._saving.for_visitor(request)
        if keeper is None:
            return {"status": status_html(reason), "list": unsaved_html(reason)}
        found = {kind: tab.sessions.find(request) for kind, tab in self._tabs.items()}
        sessions = {kind: each for kind, each in found.items() if each and each.greeted}
        on_view = {kind: each.entry.id if each.entry else "" for kind, each in sessions.items()}
        try:
            entries = keeper.history.entries(owner_of(request))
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
        action, updates, problem = read_action(event), {}, ""
        try:
            updates = self._apply(request, action)
        except VlmDemoError as error:
            problem = notice_html(str(error))
        news = letter(**self._parts(request), done=action.name, problem=problem)
        return {**updates, self._news: news}

    def _apply(self, request: gr.Request, action: Action) -> dict:
        keeper, _ = self._saving.for_visitor(request)
        if keeper is None:
            return {}
        match action.name:
            case "new":
                return self._show(request, action.id, None)
            case "open":
                return self._show(request, action.value, action.id)
            case "rename":
                keeper.history.rename(owner_of(request), action.id, action.value)
            case "delete":
                showing = [tab for tab in self._tabs.values() if tab.shows(request, action.id)]
                delete_conversation(self._runtime, keeper, owner_of(request), action.id)
                return {k: v for tab in showing for k, v in tab.start_new(request).items()}
        return {}

    def _show(self, request: gr.Request, kind: str, entry_id: str | None) -> dict:
        if (tab := self._tabs.get(kind)) is None:
            raise GoneError
        updates = tab.start_new(request) if entry_id is None else tab.open(request, entry_id)
        return {**updates, self._strip: gr.Tabs(selected=kind)}

    def _export(self, request: gr.Request, event: gr.EventData) -> dict:
        action = read_action(event)
        if (tab := self._tabs.get(action.id)) is None:
            return {self._download: ""}
        try:
            name, text = tab.download(request, action.value)
        except VlmDemoError as error:
            return {self._download: letter(), tab.composer.notice: notice_html(str(error))}
        return {self._download: letter(name=name, text=text)}
