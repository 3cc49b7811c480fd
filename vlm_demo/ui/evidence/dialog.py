"""The inside of the dialog that shows one page large. assets/documents.js opens and fills it."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlm_demo.core.messages import Attachment
from vlm_demo.documents.evidence import Highlight
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.ui.evidence.state import Evidence
from vlm_demo.ui.evidence.view import page_button, placed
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
