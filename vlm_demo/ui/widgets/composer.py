"""The message box and the files panel that follows it."""

import json
from collections.abc import Callable
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.ui.saved_work import NOT_OPEN, SavedWork
from vlm_demo.ui.widgets.controls import (
    EVERY_TIME,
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

Box = dict[str, Any] | None
_UNREACHABLE = "The server cannot be reached. Your question is kept: send it again once it is back."


class Composer:
    def __init__(self, tab: str, session: Callable[[gr.Request], SavedWork]) -> None:
        self._tab = tab
        self._session = session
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

    def add_files_panel(self) -> None:
        area = f"{self._tab}-files"
        self.files = html_area(EMPTY_FILES, elem_id=area, elem_classes="files-panel")
        # The box reports every keystroke; only a change of files should reach the server.
        file_list = gr.Textbox(visible="hidden")
        self.box.change(None, self.box, file_list, js="box => box.files.map(f => f.path).join()")
        self.uploaded = file_list.change(
            self._follow_box, self.box, self.files, trigger_mode="always_last", **QUIETLY
        )
        outputs = [self.files, self.notice]
        self.picked = action_relay(area).click(self._act, None, outputs, **EVERY_TIME)

    def on_send(self, handler: Callable, inputs: set, outputs: list) -> gr.events.Dependency:
        """The message moves to `sent` in the browser, so the next keystroke starts a new one.

        It returns to the box if it fails to arrive, until `handler` yields `taken` or `put_back`.
        """
        box, lost = json.dumps(self.box.elem_id), json.dumps(notice_html(_UNREACHABLE))
        move = f"message => vlmDemo.draft.send({box}, message)"
        moved = self.box.submit(None, self.box, [self.sent, self.box], js=move)
        sending = moved.then(handler, {self.sent, *inputs}, [*outputs, self._receipt], **EVERY_TIME)
        back = [self.box, self.notice]
        moved.then(None, None, back, js=f"() => vlmDemo.draft.backIfLost({box}, {lost})")
        sending.failure(None, None, back, js=f"() => vlmDemo.draft.backIfRefused({box}, {lost})")
        return sending

    def taken(self) -> dict:
        return {self._receipt: letter()}

    def put_back(self, box: Box, error: InputError) -> dict:
        """The question, with all but its broken files."""
        broken = error.uploads if isinstance(error, BrokenFilesError) else ()
        kept = [upload for upload in uploads(box) if upload not in broken]
        return {self.box: {"text": _typed(box), "files": kept}, **self.taken()}

    def refused(self, session: SavedWork, error: VlmDemoError) -> dict:
        return {self.notice: notice_html(error), **self.showing_files(session)}

    def showing_files(self, session: SavedWork) -> dict:
        return {self.files: files_html(session.tray)}

    def _follow_box(self, request: gr.Request, box: Box) -> str:
        tray = self._session(request).tray
        try:
            tray.sync(uploads(box))
        except InputError as error:
            return files_html(tray) + notice_html(error)
        return files_html(tray)

    def _act(self, request: gr.Request, event: gr.EventData) -> dict:
        session = self._session(request)
        if not (session.greeted or session.tray.cards):
            return {self.notice: notice_html(NOT_OPEN)}
        session.tray.act(read_click(event))
        if not session.busy:
            session.save()
        return {self.notice: notice_html(session.problem), **self.showing_files(session)}


def uploads(box: Box) -> list[str]:
    return list((box or {}).get("files") or [])


def question_in(box: Box) -> str:
    return _typed(box).strip() or ("Describe what you see." if uploads(box) else "")


def _typed(box: Box) -> str:
    return (box or {}).get("text") or ""
