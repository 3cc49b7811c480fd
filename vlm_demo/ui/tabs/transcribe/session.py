"""One visitor's files on the Transcribe tab, and the pages of them that are done."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Attachment
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.conversation import SentFile
from vlm_demo.tasks.stored.transcriptions import StoredTranscription, wanted
from vlm_demo.tasks.transcribe.result import MethodChoice, PageResult
from vlm_demo.ui.job_tab import JobSession
from vlm_demo.ui.widgets.controls import Click

WINDOW = 5  # pages on the page at a time, however many there are


@dataclass(frozen=True)
class Transcript:
    file: Attachment
    pages: list[PageResult]  # those of the picked pages that are done

    @property
    def left(self) -> int:
        return len(wanted(self.file)) - sum(page.finished for page in self.pages)


class TranscribeSession(JobSession[StoredTranscription]):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.first_shown = 0

    @property
    def is_begun(self) -> bool:
        return bool(self.job and self.job.digests() & self.digests())

    @property
    def resume_label(self) -> str:
        is_locked = any(card.locked for card in self.tray.sent)  # its pages may well be done
        return "Continue" if any(each.left for each in self.transcripts()) and not is_locked else ""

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

    def act(self, click: Click) -> None:
        before = self.digests()
        self.tray.act(click)
        if self.job:
            for digest in (before - self.digests()) & self.job.digests():
                self.job.drop(digest)

    def start(self, method: MethodChoice, model: str, afresh: bool) -> None:
        if not self.tray.sent:
            raise InputError("Add a PDF or a picture first.")
        if problems := [card.problem for card in self.tray.sent if card.problem]:
            raise InputError(" ".join([*problems, "See the Files panel."]))
        files = [each.file for each in self.transcripts()]
        if self.job and not afresh:
            self.job.take_up(files, method, model, self.passwords)
        else:
            self.job = StoredTranscription.begin(self.shelf, files, method, model, self.passwords)
            self.first_shown = 0

    def open(self, entry_id: str) -> None:
        job = self.shelf.job(StoredTranscription, self.owner, entry_id)
        job.fetch_files()
        self.clear()
        self.job = job
        self.tray.restore([SentFile(file, 0) for file in job.files])

    def transcripts(self) -> list[Transcript]:
        """Other pages are kept for when they are picked again."""
        found = []
        for file in filter(None, (card.attachment for card in list(self.tray.sent))):
            read = self.job.pages(file, self.passwords) if self.job else {}
            found.append(Transcript(file, [read[page] for page in wanted(file) if page in read]))
        return found

    def rows(self) -> list[tuple[Attachment, PageResult]]:
        return [(each.file, page) for each in self.transcripts() for page in each.pages]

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

    def clear(self) -> None:
        super().clear()
        self.first_shown = 0
