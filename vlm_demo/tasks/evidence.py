"""Holding a finished answer against the pages that it was given."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.evidence import Highlight, claimed_numbers, highlights, numbers_not_found
from vlm_demo.documents.shelf import Documents
from vlm_demo.documents.words import Word
from vlm_demo.tasks.files import Files
from vlm_demo.tasks.streams import Cancellation

Page = tuple[Attachment, int]


def is_document(attachment: Attachment) -> bool:
    return attachment.kind == "pdf" or (attachment.kind == "image" and attachment.page_count > 1)


def picture_meant(answer: str, pages: Sequence[int]) -> int | None:
    """Which of a prompt's pictures, given by their page numbers, an answer's boxes are on."""
    named = {int(page) for page in re.findall(r"(?i)\bpage (\d{1,6})\b", answer)}
    matches = [index for index, page in enumerate(pages) if len(pages) == 1 or page in named]
    return matches[0] if len(matches) == 1 else None


@dataclass(frozen=True)
class EvidenceTask:
    """Either method may wait for OCR."""

    files: Files
    documents: Documents
    passwords: Mapping[str, str]

    def not_found(
        self, answer: str, pages: Sequence[Page], cancellation: Cancellation
    ) -> list[str] | None:
        """The answer's numbers that no page holds, or None if cancelled first."""
        if not claimed_numbers(answer) or any(file.kind == "video" for file, _ in pages):
            return []
        read: list[list[Word]] = []
        for page in pages:
            if cancellation.cancelled:
                return None
            try:
                read.append(self._words(*page))
            except VlmDemoError:
                return []  # any number may be on the page that cannot be read
            if any(read) and not numbers_not_found(answer, read):
                break
        return numbers_not_found(answer, read)

    def highlights(self, answer: str, attachment: Attachment, page: int) -> list[Highlight] | None:
        """None for a page with no text."""
        words = self._words(attachment, page)
        return highlights(answer, words) if words else None

    def _words(self, attachment: Attachment, page: int) -> list[Word]:
        media = self.files.open(attachment, self.passwords).media
        return self.documents.words(media, attachment.digest, page)
