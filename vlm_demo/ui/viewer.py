"""The inside of the dialog that shows one page large. assets/documents.js opens and fills it."""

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
from vlm_demo.ui.evidence import Evidence, page_button, placed
from vlm_demo.ui.saved_work import NOT_OPEN, SavedWork
from vlm_demo.ui.widgets.controls import (
    QUIETLY,
    Click,
    action_relay,
    html_area,
    letter,
    mailbox,
    notice_html,
    read_click,
)
from vlm_demo.ui.widgets.indexing import indexing_html
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.tray import Tray

READING = '<p class="working">Reading the text of this page</p>'


def dialog_html(tab: str) -> str:
    return (
        f'<dialog class="viewer" id="{tab}-viewer" aria-labelledby="{tab}-viewer-title">'
        f'<header><h2 id="{tab}-viewer-title" data-part="title"></h2>'
        '<button type="button" class="action" data-zoom aria-pressed="false">Zoom</button>'
        '<button type="button" class="action" data-close autofocus>Close</button></header>'
        '<nav data-part="nav" aria-label="Pages"></nav>'
        '<div class="viewer-status" data-part="status" role="status"></div>'
        '<div class="viewer-page" data-part="sheet" tabindex="0" aria-label="The page"></div>'
        '<footer><div data-part="problem"></div><div data-part="form"></div></footer></dialog>'
    )


@dataclass(frozen=True)
class OpenPage:
    """Each method gives the HTML of the dialog's parts, by name."""

    evidence: Evidence
    file: int  # among the evidence's documents
    page: int
    tray: Tray

    @property
    def document(self) -> Attachment:
        return self.evidence.documents[self.file]

    def frame(self) -> dict[str, str]:
        document = self.document
        page = self.evidence.label(document, self.page)
        title = f"{document.name}, page {page} of {document.page_count:,}"
        return {"title": plain(title), "nav": self._nav(), "form": self._form(), "problem": ""}

    def sheet(self, marks: Sequence[Highlight] = ()) -> dict[str, str]:
        picture = self.tray.large_page(self.document, self.page)
        if picture is None:
            return {"sheet": '<p class="problem">This page cannot be shown.</p>'}
        url, shape = picture
        drawn = "".join(
            f'<mark class="{"number" if mark.is_number else "word"}" style="{placed(mark.box)}"'
            f' title="{plain(mark.text)}"></mark>'
            for mark in marks
        )
        return {
            "sheet": f'<div class="sheet" style="--shape:{shape:.4f}">'
            f'<img src="{url}" alt="Page {self.page}">{drawn}</div>'
        }

    def status(self, marks: Sequence[Highlight] | None, problem: str = "") -> dict[str, str]:
        if marks is None:
            text = problem or "No text could be read on this page, so nothing is highlighted."
        elif marks:
            ordered = sorted(marks, key=lambda mark: not mark.is_number)
            found = list(dict.fromkeys(mark.text.strip(".,;:()") for mark in ordered))
            text = f"Highlighted: {', '.join(found[:8])}{'…' * (len(found) > 8)}"
        else:
            text = "None of the answer's words or numbers are on this page."
        if self.page not in self.evidence.pages_of(self.document):
            text = f"The model did not see this page. {text}"
        return {"status": f'<p class="hint">{plain(text)}</p>'}

    def _nav(self) -> str:
        def step(page: int, label: str, name: str) -> str:
            off = "" if 1 <= page <= self.document.page_count else " disabled"
            return page_button(
                self.evidence, self.file, page, label, f' name="{name}"{off}', "turn"
            )

        used = "".join(
            page_button(
                self.evidence,
                self.file,
                page,
                str(page),
                f' name="page-{page}" aria-label="Page {page}, used"'
                + ' aria-current="page"' * (page == self.page),
            )
            for page in self.evidence.pages_of(self.document)
        )
        return (
            f'{step(self.page - 1, "‹ Previous", "previous")}<div class="pages-used">{used}</div>'
            f"{step(self.page + 1, 'Next ›', 'next')}"
        )

    def _form(self) -> str:
        if not any(card in self.tray.in_use for card in self.tray.cards_of(self.document.digest)):
            return '<p class="hint">This file has been removed.</p>'
        pages = format_pages(self.evidence.pages_of(self.document))
        return (
            f'<form class="action-form" data-again="{self.evidence.seen.id}.{self.file}">'
            f'<label>Pages<input type="text" value="{plain(pages)}" autocomplete="off"'
            ' placeholder="Such as 1, 3-5; empty to search"></label>'
            '<button type="submit" class="action main">Ask again</button></form>'
        )


_WAIT_S = 0.5  # long enough for a text layer, so that its check takes one round trip


class DocumentEvents:
    def __init__(
        self,
        tab: str,
        visitor: Callable[[gr.Request], SavedWork],
        log: Any,
        draw: Callable[[SavedWork], Any],
    ) -> None:
        self._visitor = visitor
        self._draw = draw
        html_area(dialog_html(tab), elem_classes="afloat")
        options = {"trigger_mode": "multiple", **QUIETLY}
        action_relay(f"{tab}-viewer").click(self._view, None, _mailbox(tab, "view"), **options)
        action_relay(f"{tab}-news").click(self._news, None, [_mailbox(tab, "news"), log], **options)

    def _news(self, request: gr.Request, event: gr.EventData) -> tuple[str, Any]:
        visitor = self._visitor(request)
        ids = read_click(event).value.split()
        # The model has the processor while it answers.
        checked = not visitor.busy and visitor.evidence.check(ids, _WAIT_S)
        cards = {card.id: indexing_html(card) for card in visitor.tray.cards}
        log = self._draw(visitor) if checked and not visitor.busy else gr.skip()
        return letter(cards=cards), log

    def _view(self, request: gr.Request, event: gr.EventData) -> Iterator[str]:
        visitor, click = self._visitor(request), read_click(event)
        about = f"{click.id} {click.value}"
        shown = _find(visitor, click)
        if shown is None:
            yield letter(about=about, parts={"status": notice_html(NOT_OPEN)})
        elif click.name == "pick":
            yield letter(about=about, **_pick(shown, click.value))
        else:
            parts = shown.frame() | shown.sheet() | {"status": READING}
            yield letter(about=about, parts=parts)
            yield letter(about=about, parts=parts | _highlighted(visitor, shown))


def _find(visitor: SavedWork, click: Click) -> OpenPage | None:
    seen_id, _, file = click.id.partition(".")
    evidence = visitor.evidence.get(seen_id)
    document = evidence and Click("", file, "").among(evidence.documents)
    if not (evidence and document):
        return None
    page = int(click.value) if click.value.isdecimal() and len(click.value) < 10 else 1
    return OpenPage(evidence, int(file), min(max(page, 1), document.page_count), visitor.tray)


def _highlighted(visitor: SavedWork, shown: OpenPage) -> dict[str, str]:
    answer = shown.evidence.answer.prose
    try:
        marks = visitor.evidence.task.highlights(answer, shown.document, shown.page)
    except VlmDemoError as error:
        return shown.status(None, f"Nothing is highlighted. {for_visitor(str(error))}")
    return shown.sheet(marks or ()) | shown.status(marks)


def _pick(shown: OpenPage, pages: str) -> dict[str, Any]:
    """A range that cannot be used is refused in the dialog, and changes nothing."""
    try:
        if pages.strip():
            pick_pages(shown.document, pages)
    except InputError as error:
        return {"parts": {"problem": notice_html(str(error))}}
    for card in shown.tray.cards_of(shown.document.digest):
        card.pick(pages)
    return {"again": shown.evidence.seen.id}


def _mailbox(tab: str, kind: str) -> gr.Textbox:
    return mailbox(f"vlmDemo.receive('{tab}', '{kind}', letter)")
