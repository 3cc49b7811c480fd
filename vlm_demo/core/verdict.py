"""Where an answer stands on its pages, and how far to trust it."""

from dataclasses import dataclass
from typing import Any, Literal

Confidence = Literal["high", "low"]


@dataclass(frozen=True)
class Evidence:
    """A region of a page that bears on an answer."""

    file: str
    digest: str
    page: int
    box: tuple[float, float, float, float]  # left, top, right, bottom, in fractions of the page
    text: str
    locked: bool = False  # the file needs a password, so `text` is never saved

    def as_json(self) -> dict[str, Any]:
        box = [round(edge, 4) for edge in self.box]
        return {"file": self.file, "page": self.page, "box": box, "text": self.text}


@dataclass(frozen=True)
class Verdict:
    """The event that follows `Done`, for a whole answer about pages or pictures with writing."""

    confidence: Confidence
    reasons: tuple[str, ...]  # whole sentences
    evidence: tuple[Evidence, ...] = ()  # the best first; none if nothing bears on the question
    not_found: tuple[str, ...] = ()  # the answer's numbers that are on none of the pages
    second_opinion: str = ""  # the words that an extractive reader chose
