"""One visitor's files on the Transcribe tab, and the pages of them that are done."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Attachment
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.transcribe.result import PageResult
from vlm_demo.ui.job_tab import JobSession
from vlm_demo.ui.widgets.controls import Click

WINDOW = 5  # pages on the page at a time, however many there are


@dataclass(frozen=True)
class Transcript:
    card_id: str
    file: Attachment
    pages: list[PageResult]  # those of the picked pages that are done
    notes: tuple[str, ...]  # the file's own

    @property
    def wanted(self) -> Sequence[int]:
        return self.file.pages or range(1, self.file.page_count + 1)

    @property
    def remaining(self) -> Attachment | None:
        """The file with those pages picked that are still to do, or worth another try."""
        done = {result.page for result in self.pages if result.finished}
        pages = tuple(page for page in self.wanted if page not in done)
        return replace(self.file, pages=pages) if pages else None


class TranscribeSession(JobSession):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._results: dict[str, dict[int, PageResult]] = {}  # by card, then by page
        self.notes: dict[str, tuple[str, ...]] = {}  # by card
        self.page_markers = False
        self.problems: list[str] = []
        self.status = ""
        self.first_shown = 0

    @property
    def is_begun(self) -> bool:
        return any(each.pages for each in self.transcripts())

    @property
    def resume_label(self) -> str:
        return "Continue" if any(each.remaining for each in self.transcripts()) else ""

    def add(self, uploads: Sequence[str], example: bool = False) -> None:
        problems = []
        for card in self.tray.add(uploads, example):
            if card.attachment and card.attachment.kind == "video":
                problems.append(f"{card.name} is a video: only PDFs and pictures are transcribed.")
            elif card.broken:
                problems.append(card.problem)
            else:
                continue
            self.tray.sent.remove(card)
        if problems:
            raise InputError(" ".join(problems))

    def take_up(self) -> None:
        if not self.tray.sent:
            raise InputError("Add a PDF or a picture first.")
        if problems := [card.problem for card in self.tray.sent if card.problem]:
            raise InputError(" ".join([*problems, "See the Files panel."]))

    def start_afresh(self) -> None:
        self.take_up()
        self._results, self.first_shown = {}, 0

    def holds(self, card_id: str) -> bool:
        return any(card.id == card_id for card in self.tray.sent)

    def remaining(self, card_id: str) -> Attachment | None:
        return next((t.remaining for t in self.transcripts() if t.card_id == card_id), None)

    def transcripts(self) -> list[Transcript]:
        return [
            Transcript(card.id, file, self._pages_of(card.id, file), self.notes.get(card.id, ()))
            for card in list(self.tray.sent)
            if (file := card.attachment)
        ]

    def _pages_of(self, card_id: str, file: Attachment) -> list[PageResult]:
        """The others are kept for when they are picked again."""
        done = self._results.get(card_id, {}).copy()
        return [done[page] for page in sorted(file.pages or done) if page in done]

    def rows(self) -> list[tuple[Attachment, PageResult]]:
        return [(each.file, page) for each in self.transcripts() for page in each.pages]

    def apply(self, card_id: str, event: Status | PageResult | VlmDemoError) -> None:
        match event:
            case Status():
                self.status = event.text
            case PageResult():
                self._results.setdefault(card_id, {})[event.page] = event
            case VlmDemoError():
                self.problems.append(str(event))

    def turn_to(self, click: Click) -> None:
        if click.name == "last":
            self.show_row(len(self.rows()) - 1)
        elif click.number is None:
            raise InputError("Type the number of a page.")
        else:
            (self.show_page if click.name == "jump" else self.show_row)(click.number)

    def show_row(self, row: int) -> None:
        self.first_shown = max(0, row - row % WINDOW)

    def show_page(self, page: int) -> None:
        """In the file now on view if it has that page, or else in the first that does."""
        rows = self.rows()
        on_view = [file for file, _ in rows[self.first_shown : self.first_shown + WINDOW]]
        found = [row for row, (_, result) in enumerate(rows) if result.page == page]
        if not found:
            raise InputError(f"Page {page} has not been transcribed.")
        self.show_row(next((row for row in found if rows[row][0] in on_view), found[0]))

    def settle(self) -> None:
        self.status = ""

    def clear(self) -> None:
        super().clear()
        self._results, self.notes, self.problems, self.first_shown = {}, {}, [], 0
