"""Putting a tab's work away, back on the page, or in a download."""

import json
import re
from abc import abstractmethod
from contextlib import suppress
from datetime import date

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.history.record import Figure, Record
from vlm_demo.history.store import title_from
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.runtime import Runtime
from vlm_demo.ui.saved_work import NOT_OPEN, SavedWork, Saving
from vlm_demo.ui.tab import Tab
from vlm_demo.ui.widgets.controls import QUIETLY, notice_html
from vlm_demo.ui.widgets.markdown import render_with_dollars
from vlm_demo.ui.widgets.model_picker import ModelPicker

_PIXELS = 1_200_000
_PAGES_OF_A_FILE = 12
_FRAMES = 4
_PICTURES_IN_ALL = 100  # it should still go by mail


class SavedTab(Tab):
    def __init__(self, page: gr.Blocks, runtime: Runtime, saving: Saving) -> None:
        super().__init__(page, runtime, saving)
        self.everything = [*self.outputs, *self.inputs]
        remembered = [gr.Textbox(visible=False), gr.Textbox(visible=False)]
        recall = f"() => [vlmDemo.secret(), vlmDemo.bookmark('{self.name}')]"
        self.opened = page.load(self.resume, remembered, self.everything, js=recall, **QUIETLY)
        cleared = self.clear.click(self._clear, None, self.outputs, **QUIETLY)
        self.changes = [*self.asked, self.opened, self.composer.picked, cleared]
        for picker in self.pickers():
            for event in (*self.asked, self.opened):
                picker.refresh_after(event)

    @abstractmethod
    def record(self, session: SavedWork) -> Record:
        """What `draw` shows, for a download."""

    def pickers(self) -> list[ModelPicker]:
        return [picker for picker, _ in self.sides]

    def own_controls(self, session: SavedWork) -> dict:
        """Values for the tab's other inputs, as they were for this work."""
        return {}

    def resume(self, request: gr.Request, secret: str, bookmark: str) -> dict:
        self.sessions.resume(request, secret).reloaded()
        session = self.session(request, bookmark)
        session.catch_up()
        updates = self._restored(session)
        del updates[self.composer.box]  # someone may be typing already
        return updates

    def shows(self, request: gr.Request, entry_id: str) -> bool:
        session = self.sessions.find(request)
        return bool(session and session.uses(entry_id))

    def open(self, request: gr.Request, entry_id: str) -> dict:
        session = self.session(request)
        if not self.shows(request, entry_id):
            session.put_away()
            session.open(entry_id)
        elif not session.busy:
            session.catch_up()
        return self._restored(session)

    def start_new(self, request: gr.Request) -> dict:
        session = self.session(request)
        session.put_away()
        session.clear()
        return self.redraw(session, files=True)

    def _clear(self, request: gr.Request) -> dict:
        try:
            return self.start_new(request)
        except InputError as error:
            return {self.composer.notice: notice_html(error)}

    def _restored(self, session: SavedWork) -> dict:
        """With the models and settings of the last answer, so that a follow-up is like it."""
        updates, withdrawn = {}, []
        if last := session.conversation.leaf:
            updates = self.own_controls(session)
            for (picker, panel), (options, reply) in zip(self.sides, last.sides, strict=True):
                updates |= panel.showing(options)
                if picker.offers(reply.model):
                    updates[picker.dropdown] = reply.model
                else:
                    withdrawn.append(reply.model)
        for model in dict.fromkeys(withdrawn):
            session.remark += f" {model} is no longer offered: the model now chosen will go on."
        return updates | self.redraw(session, files=True)

    def download(self, request: gr.Request, suffix: str) -> tuple[str, str]:
        """The file's name and text. It goes straight to the browser, and never to the disk."""
        session = self.sessions.get(request)
        if not (path := session.conversation.path):
            raise VlmDemoError(NOT_OPEN)
        if session.busy:
            raise InputError("Wait for the answer, or press Stop, and then download.")
        title, record = title_from(path[0].text), self.record(session)
        if session.history:
            with suppress(VlmDemoError):  # a download is the way out when the history fails
                title = session.history.load(session.owner, session.entry_id)[0].title
        if suffix == "md":
            text = record.as_markdown()
        elif suffix == "json":
            data = {"kind": self.name, "title": title, **record.data}
            text = json.dumps(data, ensure_ascii=False, indent=2) + "\n"
        elif suffix == "html":
            session.fetch_files()
            byline = f"{self.runtime.settings.title} · {date.today()}"
            text = record.as_html(title, byline, render_with_dollars, _Figures(session).of)
        else:
            raise InputError("Choose HTML, Markdown or JSON.")
        name = "-".join(re.findall(r"[^\W_]+", title.lower()))[:60] or self.name
        return f"{name}.{suffix}", text


class _Figures:
    """For one HTML download. A document is shown by the pages picked, and those that were used."""

    def __init__(self, session: SavedWork) -> None:
        self._session = session
        replies = [reply for turn in session.conversation.path for reply in turn.replies]
        self._used = {(used.file, used.page) for reply in replies for used in reply.pages}
        self._left = _PICTURES_IN_ALL

    def of(self, file: Attachment) -> list[Figure]:
        if self._left <= 0:
            return [(f"{file.name} is not shown, to keep this file small.", None)]
        try:
            figures = self._draw(file)
        except VlmDemoError as error:
            return [(f"Not shown: {error}", None)]
        self._left -= len(figures)
        return figures

    def _draw(self, file: Attachment) -> list[Figure]:
        media = self._session.runtime.files.open(file, self._session.passwords).media
        if file.kind == "video":
            frames = media.frames(_FRAMES, _PIXELS // _FRAMES)
            return [(f"{file.name} at {each.time_s:.1f} s", each.image) for each in frames]
        if file.page_count == 1:
            return [(file.name, media.picture(1, _PIXELS))]
        used = {page for name, page in self._used if name == file.name and page <= file.page_count}
        pages = sorted(used.union(file.pages or ())) or [1]
        figures: list[Figure] = [
            (f"{file.name}, page {page} of {file.page_count:,}", media.picture(page, _PIXELS))
            for page in pages[:_PAGES_OF_A_FILE]
        ]
        if rest := pages[_PAGES_OF_A_FILE:]:
            figures.append((f"Not shown: {file.name}, pages {format_pages(rest)}", None))
        return figures
