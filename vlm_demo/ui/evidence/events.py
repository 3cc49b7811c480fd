"""The page dialog's events, and the news that the page asks for while it waits for some.

Answers go to assets/documents.js, which puts each in its place. Redrawing a whole component
would wipe whatever is being typed in it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.prompt.files import pick_pages
from vlm_demo.ui.advice import for_visitor
from vlm_demo.ui.evidence.dialog import READING, OpenPage, dialog_html
from vlm_demo.ui.saved.work import NOT_OPEN, SavedWork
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
