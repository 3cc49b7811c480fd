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
from vlm_demo.ui.advice import for_visitor
from vlm_demo.ui.evidence import Evidence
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

_WAIT_S = 0.5  # long enough for a text layer, so that its check takes one round trip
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
    def __init__(
        self,
        tab: str,
        session: Callable[[gr.Request], SavedWork],
        log: Any,
        draw: Callable[[SavedWork], Any],
    ) -> None:
        self._session = session
        self._draw = draw
        html_area(_DIALOG.format(tab=tab), elem_classes="afloat")
        view = mailbox(f"vlmDemo.receive('{tab}', 'view', letter)")
        news = mailbox(f"vlmDemo.receive('{tab}', 'news', letter)")
        action_relay(f"{tab}-viewer").click(self._view, None, view, **EVERY_TIME)
        action_relay(f"{tab}-news").click(self._news, None, [news, log], **EVERY_TIME)

    def _news(self, request: gr.Request, event: gr.EventData) -> tuple[str, Any]:
        session, ids = self._session(request), read_click(event).value.split()
        # The model has the processor while it answers.
        checked = not session.busy and session.evidence.check(ids, _WAIT_S)
        cards = {card.id: indexing_html(card) for card in session.tray.cards}
        log = self._draw(session) if checked and not session.busy else gr.skip()
        return letter(cards=cards), log

    def _view(self, request: gr.Request, event: gr.EventData) -> Iterator[str]:
        session, click = self._session(request), read_click(event)
        about, (seen_id, _, file) = f"{click.id} {click.value}", click.id.partition(".")
        evidence = session.evidence.get(seen_id)
        document = evidence and Click("", file, "").among(evidence.documents)
        if not (evidence and document):
            yield letter(about=about, parts={"status": notice_html(NOT_OPEN)})
            return
        shown = OpenPage(session, evidence, document, min(click.number or 1, document.page_count))
        if click.name == "pick":
            yield letter(about=about, **shown.pick(click.value))
        else:
            parts = shown.parts()
            yield letter(about=about, parts=parts)
            yield letter(about=about, parts=parts | shown.highlighted())


@dataclass(frozen=True)
class OpenPage:
    session: SavedWork
    evidence: Evidence
    document: Attachment
    page: int

    def parts(self) -> dict[str, str]:
        """The HTML of the dialog's parts, by name."""
        name, label = self.document.name, self.evidence.label(self.document, self.page)
        return {
            "title": plain(f"{name}, page {label} of {self.document.page_count:,}"),
            "nav": self._nav(),
            "status": '<p class="working">Reading the text of this page</p>',
            "sheet": self._sheet(),
            "problem": "",
            "form": self._form(),
        }

    def highlighted(self) -> dict[str, str]:
        """The parts that change once the page's text has been read."""
        task, answer = self.session.evidence.task, self.evidence.answer.prose
        try:
            marks = task.highlights(answer, self.document, self.page)
            status = _found(marks)
        except VlmDemoError as error:
            marks, status = None, f"Nothing is highlighted. {for_visitor(str(error))}"
        if self.page not in self.evidence.pages_of(self.document):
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
        return {"again": self.evidence.seen.id}

    def _sheet(self, marks: Sequence[Highlight] = ()) -> str:
        if (picture := self.session.tray.large_page(self.document, self.page)) is None:
            return '<p class="problem">This page cannot be shown.</p>'
        drawn = "".join(
            f'<mark class="{"number" if mark.is_number else "word"}" style="{placed(mark.box)}"'
            f' title="{plain(mark.text)}"></mark>'
            for mark in marks
        )
        return sheet_html(*picture, f"Page {self.page}", drawn)

    def _nav(self) -> str:
        evidence, document = self.evidence, self.document

        def turn(page: int, label: str, name: str) -> str:
            off = "" if 1 <= page <= document.page_count else " disabled"
            return evidence.button(document, page, label, f'name="{name}"{off}', "turn")

        used = ""
        for page in evidence.pages_of(document):
            extra = f'name="page-{page}" aria-label="Page {page}, used"'
            extra += ' aria-current="page"' * (page == self.page)
            used += evidence.button(document, page, str(page), extra)
        back = turn(self.page - 1, "‹ Previous", "previous")
        return f'{back}<div class="pages-used">{used}</div>{turn(self.page + 1, "Next ›", "next")}'

    def _form(self) -> str:
        tray = self.session.tray
        if not any(card in tray.in_use for card in tray.cards_of(self.document.digest)):
            return '<p class="hint">This file has been removed.</p>'
        pages = format_pages(self.evidence.pages_of(self.document))
        return (
            f'<form class="action-form" data-again="{self.evidence.name_of(self.document)}">'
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
