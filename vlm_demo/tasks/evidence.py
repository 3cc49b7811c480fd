"""Marking a finished answer's words and boxes on the pages that it was given."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vlm_demo.core.messages import Attachment
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.evidence import Highlight, highlights
from vlm_demo.prompt.files import Files

Page = tuple[Attachment, int]

_PAGE = re.compile(r"\bpage (\w+)", re.I)
# With one of these, the picture that is named may not be the only one meant.
_ANOTHER = re.compile(
    r"\b(?:(?:an)?others?|both|each|every|all|next|previous|before|after|not|except|same"
    r"|pages|images|pictures|photos|files|frames|page \w+(?:,| and| or| to| ?[-–]) ?\d+"
    r"|(?:first|second|third|last|new|this|that|left|right|top|bottom)"
    r" (?:page|image|picture|photo|file|one))\b",
    re.I,
)


def is_document(attachment: Attachment) -> bool:
    return attachment.kind == "pdf" or (attachment.kind == "image" and attachment.page_count > 1)


def picture_meant(words: str, pictures: Sequence[tuple[str, int, str]]) -> int | None:
    """Which picture an answer's boxes are on, if it is the only one or the only one named.

    Each is given as its file's name, its page, and the number printed on that page.
    """
    if len(pictures) == 1:
        return 0
    files = set()
    for name in sorted({name for name, _, _ in pictures if name}, key=len, reverse=True):
        words, count = re.subn(rf"(?<![\w.-]){re.escape(name)}(?!\w)", "", words, flags=re.I)
        files |= {name} if count else set()
    pages = set(_PAGE.findall(words))
    if len(files) > 1 or len(pages) > 1 or _ANOTHER.search(words):
        return None
    named = [
        index
        for index, (name, page, printed) in enumerate(pictures)
        if files <= {name} and pages <= {str(page), printed}
    ]
    return named[0] if len(named) == 1 else None


@dataclass(frozen=True)
class EvidenceTask:
    """It may wait for OCR."""

    files: Files
    documents: Documents
    passwords: Mapping[str, str]

    def highlights(self, answer: str, attachment: Attachment, page: int) -> list[Highlight] | None:
        """None for a page with no text."""
        file = self.files.open(attachment, self.passwords)
        words = self.documents.words(file.media, file.key, page)
        return highlights(answer, words) if words else None
