"""Indexing long PDFs from the moment they arrive, and its line in a file's card."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.contents import Indexing
from vlm_demo.prompt.planning import page_shares
from vlm_demo.runtime import Runtime
from vlm_demo.ui.widgets.cards import FileCard
from vlm_demo.ui.widgets.controls import action_button
from vlm_demo.ui.widgets.markdown import plain


class Indexes:
    def __init__(self, runtime: Runtime, passwords: Mapping[str, str]) -> None:
        self._runtime = runtime
        self._passwords = passwords
        self._lock = threading.Lock()
        self._cards: list[FileCard] = []

    def searches(self, attachment: Attachment) -> bool:
        """Whether it has more pages than are read, even with no other file beside it."""
        planner, unpicked = self._runtime.chat.planner, replace(attachment, pages=None)
        (share,) = page_shares([unpicked], planner.auto_pages, planner.spares_pages())
        return share < attachment.page_count

    def _start(self, attachment: Attachment) -> Indexing:
        file = self._runtime.files.open(attachment, self._passwords)
        return self._runtime.documents.index(file.media, file.key)

    def follow(self, cards: Sequence[FileCard]) -> None:
        """Index these files and no others. One that comes back goes on from where it was."""
        with self._lock:
            for card in self._cards:
                if card not in cards and card.indexing and not card.indexing.finished:
                    card.indexing.cancel()
                    card.indexing = None
            self._cards = list(cards)
            for card in cards:
                if card.attachment and not card.indexing and self.searches(card.attachment):
                    with suppress(VlmDemoError):  # a question will meet it again, and say so
                        card.indexing = self._start(card.attachment)


def indexing_html(card: FileCard) -> str:
    """assets/documents.js asks for this again for as long as it is `data-live`."""
    indexing = card.indexing
    if indexing is None:
        return ""
    if not indexing.finished:
        cancel = action_button("cancel-index", card.id, "Cancel", hint=f"Stop indexing {card.name}")
        content, live = f'<p class="working">{plain(indexing.status)}</p>{cancel}', " data-live"
    else:
        resume = action_button("resume-index", card.id, "Resume") if card.index_cancelled else ""
        content, live = f'<p class="hint">{plain(indexing.status)}</p>{resume}', ""
    return f'<div class="indexing" data-card="{card.id}"{live}>{content}</div>'
