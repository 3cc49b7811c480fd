"""The message box and the files panel that follows it."""

import json
from collections.abc import Callable
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError
from vlm_demo.ui.saved_work import NOT_OPEN, SavedWork
from vlm_demo.ui.visitor import Visitor
from vlm_demo.ui.widgets.controls import (
    QUIETLY,
    action_relay,
    html_area,
    letter,
    mailbox,
    notice_html,
    read_click,
)
from vlm_demo.ui.widgets.files_view import EMPTY_FILES, files_html
from vlm_demo.ui.widgets.tray import BrokenFilesError

QUESTION_FOR_FILES_ALONE = "Describe what you see."
_UNREACHABLE = "The server cannot be reached. Your question is kept: send it again once it is back."


class Composer:
    def __init__(self, tab: str, visitor: Callable[[gr.Request], SavedWork]) -> None:
        self._tab = tab
        self._visitor = visitor
        self.notice = html_area(elem_id=f"{tab}-notice", elem_classes="notice")
        # No file_types: a file's bytes decide its format, not its name.
        self.box = gr.MultimodalTextbox(
            elem_id=f"{tab}-input",
            elem_classes="composer",
            label="Your question",
            show_label=False,
            placeholder="Add a file and ask about it",
            file_count="multiple",
            max_lines=8,
            max_plain_text_length=2**31,  # a long paste stays text
        )
        self.sent = gr.MultimodalTextbox(file_count="multiple", visible=False)
        self._receipt = mailbox(f"vlmDemo.draft.taken('{tab}-input')")

    def on_send(self, handler: Callable, inputs: set, outputs: list) -> gr.events.Dependency:
        """The message moves to `sent` in the browser, so the next keystroke starts a new one.

        It returns to the box if it fails to arrive, until `handler` yields `taken` or `refused`.
        """
        box, lost = json.dumps(self.box.elem_id), json.dumps(notice_html(_UNREACHABLE))
        move = f"message => vlmDemo.draft.send({box}, message)"
        moved = self.box.submit(None, self.box, [self.sent, self.box], js=move)
        inputs, outputs = {self.sent, *inputs}, [*outputs, self._receipt]
        sending = moved.then(handler, inputs, outputs, trigger_mode="multiple", **QUIETLY)
        back = [self.box, self.notice]
        moved.then(None, None, back, js=f"() => vlmDemo.draft.backIfLost({box}, {lost})")
        sending.failure(None, None, back, js=f"() => vlmDemo.draft.backIfRefused({box}, {lost})")
        return sending

    def taken(self) -> dict:
        return {self._receipt: letter()}

    def add_files_panel(self) -> None:
        area = f"{self._tab}-files"
        self.files = html_area(EMPTY_FILES, elem_id=area, elem_classes="files-panel")
        # The box reports every keystroke; only a change of files should reach the server.
        file_list = gr.Textbox(visible="hidden")
        self.box.change(None, self.box, file_list, js="box => box.files.map(f => f.path).join()")
        uploaded = file_list.change(
            self._follow_box, self.box, self.files, trigger_mode="always_last", **QUIETLY
        )
        self.picked = action_relay(area).click(
            self._act, None, [self.files, self.notice], trigger_mode="multiple", **QUIETLY
        )
        self.file_events = [uploaded, self.picked]

    def _follow_box(self, request: gr.Request, box: dict[str, Any] | None) -> str:
        tray = self._visitor(request).tray
        try:
            tray.sync(uploads(box))
        except InputError as error:
            return files_html(tray) + notice_html(str(error))
        return files_html(tray)

    def _act(self, request: gr.Request, event: gr.EventData) -> tuple[str | dict, str]:
        visitor = self._visitor(request)
        if not (visitor.greeted or visitor.tray.cards):
            return gr.skip(), notice_html(NOT_OPEN)
        visitor.tray.act(read_click(event))
        return files_html(visitor.tray), ""

    def opening(self, box: dict[str, Any] | None) -> dict:
        """The first sign of life, since checking a large file takes a moment."""
        status = '<p class="working" role="status">Opening files</p>' if uploads(box) else ""
        return {self.notice: status}

    def refused(self, visitor: Visitor, box: dict[str, Any] | None, error: Exception) -> dict:
        """Say why, and put the question back in the box with all but its broken files."""
        updates: dict = {self.notice: notice_html(str(error)), self.files: files_html(visitor.tray)}
        if box is not None:
            broken = error.uploads if isinstance(error, BrokenFilesError) else ()
            kept = [upload for upload in uploads(box) if upload not in broken]
            updates |= {self.box: {"text": typed(box), "files": kept}, **self.taken()}
        return updates

    def buttons(self, busy: bool) -> dict:
        return {self.box: gr.update(submit_btn=not busy, stop_btn=busy)}


def uploads(box: dict[str, Any] | None) -> list[str]:
    return list((box or {}).get("files") or [])


def typed(box: dict[str, Any] | None) -> str:
    return (box or {}).get("text") or ""


def question_in(box: dict[str, Any] | None) -> str:
    return typed(box).strip() or (QUESTION_FOR_FILES_ALONE if uploads(box) else "")
