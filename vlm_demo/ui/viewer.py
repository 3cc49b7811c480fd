"""The dialog that shows one page large, and the news that the page asks for while it waits.

Answers go to assets/documents.js, which puts each part in its place. Redrawing a whole component
would wipe whatever is being typed in it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.evidence import Highlight
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.prompt.files import pick_pages
from vlm_demo.tasks.evidence import is_document
from vlm_demo.ui.advice import for_visitor
from vlm_demo.ui.evidence import Sources
from vlm_demo.ui.saved_work import NOT_OPEN, SavedWork
from vlm_demo.ui.widgets.controls import (
    EVERY_TIME,
    Click,
    action_relay,
    html_area,
    letter,
    mailbox,
    notice_html,
    read_click,
)
from vlm_demo.ui.widgets.files_view import indexing_html
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.sheets import placed, sheet_html

_DIALOG = (
    '<dialog class="viewer" id="{tab}-viewer" aria-labelledby="{tab}-viewer-title">'
    '<header><h2 id="{tab}-viewer-title" data-part="title"></h2>'
    '<button type="button" class="action" data-zoom aria-pressed="false">Zoom</button>'
    '<button type="button" class="action" data-close autofocus>Close</button></header>'
    '<nav data-part="nav" aria-label="Pages"></nav>'
    '<div class="viewer-status" data-part="status" role="status"></div>'
    '<div class="viewer-page" data-part="sheet" tabindex="0" aria-label="The page"></div>'
    '<footer><div data-part="problem"></div><div data-part="form"></div></footer></dialog>'
)


class Viewer:
    def __init__(self, tab: str, session: Callable[[gr.Request], SavedWork]) -> None:
        self._session = session
        html_area(_DIALOG.format(tab=tab), elem_classes="afloat")
        view = mailbox(f"vlmDemo.receive('{tab}', 'view', letter)")
        news = mailbox(f"vlmDemo.receive('{tab}', 'news', letter)")
        action_relay(f"{tab}-viewer").click(self._view, None, view, **EVERY_TIME)
        action_relay(f"{tab}-news").click(self._news, None, news, **EVERY_TIME)

    def _news(self, request: gr.Request) -> str:
        cards = self._session(request).tray.cards
        return letter(cards={card.id: indexing_html(card) for card in cards})

    def _view(self, request: gr.Request, event: gr.EventData) -> Iterator[str]:
        session, click = self._session(request), read_click(event)
        about, (seen_id, _, file) = f"{click.id} {click.value}", click.id.partition(".")
        sources = session.evidence.get(seen_id)
        document = sources and Click("", file, "").among(sources.documents)
        if not (sources and document):
            yield letter(about=about, parts={"status": notice_html(NOT_OPEN)})
            return
        shown = OpenPage(session, sources, document, min(click.number or 1, document.page_count))
        if click.name == "pick":
            yield letter(about=about, **shown.pick(click.value))
        else:
            parts = shown.parts()
            yield letter(about=about, parts=parts)
            yield letter(about=about, parts=parts | shown.highlighted())


@dataclass(frozen=True)
class OpenPage:
    session: SavedWork
    sources: Sources
    document: Attachment
    page: int

    def parts(self) -> dict[str, str]:
        """The HTML of the dialog's parts, by name."""
        file, paged = self.document, is_document(self.document)
        place = f", page {self.sources.label(file, self.page)} of {file.page_count:,}"
        return {
            "title": plain(file.name + place * paged),
            "nav": self._nav() * paged,
            "status": '<p class="working">Reading the text of this page</p>',
            "sheet": self._sheet(),
            "problem": "",
            "form": self._form() * paged,
        }

    def highlighted(self) -> dict[str, str]:
        """The parts that change once the page's text has been read."""
        task, answer = self.session.evidence.task, self.sources.answer.prose
        try:
            marks = task.highlights(answer, self.document, self.page)
            status = _found(marks)
        except VlmDemoError as error:
            marks, status = None, f"Nothing is highlighted. {for_visitor(str(error))}"
        if self.page not in self.sources.pages_of(self.document):
            status = f"The model did not see this page. {status}"
        return {"sheet": self._sheet(marks or ()), "status": f'<p class="hint">{plain(status)}</p>'}

    def pick(self, pages: str) -> dict[str, Any]:
        """A range that cannot be used is refused in the dialog, and changes nothing."""
        try:
            if pages.strip():
                pick_pages(self.document, pages)
        except InputError as error:
            return {"parts": {"problem": notice_html(error)}}
        for card in self.session.tray.cards_of(self.document.digest):
            card.pick(pages)
        return {"again": self.sources.id}

    def _sheet(self, marks: Sequence[Highlight] = ()) -> str:
        if (picture := self.session.tray.large_page(self.document, self.page)) is None:
            return '<p class="problem">This page cannot be shown.</p>'
        drawn = "".join(
            f'<div class="region-mark" style="{placed(region.box)}" title="The evidence"></div>'
            for region in self.sources.regions
            if (region.digest, region.page) == (self.document.digest, self.page)
        )
        drawn += "".join(
            f'<mark class="{"number" if mark.is_number else "word"}" style="{placed(mark.box)}"'
            f' title="{plain(mark.text)}"></mark>'
            for mark in marks
        )
        return sheet_html(*picture, f"Page {self.page}", drawn)

    def _nav(self) -> str:
        sources, document = self.sources, self.document

        def turn(page: int, label: str, name: str) -> str:
            off = "" if 1 <= page <= document.page_count else " disabled"
            return sources.button(document, page, label, f'name="{name}"{off}', "turn")

        used = sources.page_links(document, self.page)
        back = turn(self.page - 1, "‹ Previous", "previous")
        return f'{back}<div class="pages-used">{used}</div>{turn(self.page + 1, "Next ›", "next")}'

    def _form(self) -> str:
        tray = self.session.tray
        if not any(card in tray.in_use for card in tray.cards_of(self.document.digest)):
            return '<p class="hint">This file has been removed.</p>'
        pages = format_pages(self.sources.pages_of(self.document))
        return (
            f'<form class="action-form" data-again="{self.sources.name_of(self.document)}">'
            f'<label>Pages<input type="text" value="{plain(pages)}" autocomplete="off"'
            ' placeholder="Such as 1, 3-5; empty to search"></label>'
            '<button type="submit" class="action main">Ask again</button></form>'
        )


def _found(marks: Sequence[Highlight] | None) -> str:
    if marks is None:
        return "No text could be read on this page, so nothing is highlighted."
    if not marks:
        return "None of the answer's words or numbers are on this page."
    ordered = sorted(marks, key=lambda mark: not mark.is_number)
    found = list(dict.fromkeys(mark.text.strip(".,;:()") for mark in ordered))
    return f"Highlighted: {', '.join(found[:8])}{'…' * (len(found) > 8)}"
