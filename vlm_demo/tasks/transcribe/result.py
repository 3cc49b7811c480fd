"""What a transcription is asked for; and its pages, as Markdown or as olmOCR's Dolma JSONL."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from vlm_demo.core.options import ChatOptions

Method = Literal["model", "docling", "layout", "layout+docling"]
MethodChoice = Literal["auto", "model", "docling", "layout"]

_OLMOCR_VERSION = "0.4.27"  # whose format this is
_OWN_ATTRIBUTES = (
    "method",
    "fallback",
    "blank",
    "no_text",
    "cut_short",
    "rotation",
    "error",
    "left_out",
)
_DATES = re.compile(rb'"added": "[\d-]+", "created": "[\d-]+", ')


@dataclass(frozen=True)
class TranscribeOptions:
    method: MethodChoice = "auto"
    model: str | None = None  # None: the default for the hardware
    chat_options: ChatOptions = field(default_factory=ChatOptions)
    # A chat's answer length is far too short for a page, so that one is not used.
    max_tokens: int | None = None  # None: what suits the model's prompt


@dataclass(frozen=True)
class PageResult:
    page: int
    markdown: str = ""
    method: Method = "layout"  # what made the text
    fallback: bool = False  # the model was tried first, and failed
    blank: bool = False
    no_text: bool = False  # it has ink, such as a photo, but nothing that could be read
    cut_short: bool = False  # a reply was stopped, in a loop or at the token cap, and none passed
    rotation: int = 0  # degrees anticlockwise by which the page was turned upright
    notes: tuple[str, ...] = ()
    error: str | None = None  # `markdown` may still hold a part of the page
    model_failed: bool = False  # it raised an error, which may not happen next time
    language: str | None = None
    is_table: bool = False
    is_diagram: bool = False
    prompt_tokens: int = 0  # over all attempts
    completion_tokens: int = 0
    left_out: tuple[str, ...] = ()  # headers, footers and page numbers
    edition: str = ""  # of the layout method, unless the page would come out better next time

    @property
    def finished(self) -> bool:
        """Whether another try would be wasted."""
        return self.error is None and not self.model_failed


def as_markdown(results: Iterable[PageResult], page_markers: bool = False) -> str:
    marked = ((f"<!-- page {each.page} -->" * page_markers, each.markdown) for each in results)
    text = "\n\n".join(part for page in marked for part in page if part)
    return text and text + "\n"


def as_dolma(name: str, results: Iterable[PageResult]) -> str:
    """One line. olmOCR's own attributes come first, and each has an item for every page."""
    pages = list(results)
    text, spans = _join(pages)
    today = datetime.now(UTC).date().isoformat()
    document = {
        "id": hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest(),
        "text": text,
        "source": "olmocr",
        "added": today,
        "created": today,
        "metadata": {
            "Source-File": name.encode(errors="replace").decode(),
            "olmocr-version": _OLMOCR_VERSION,
            "pdf-total-pages": len(pages),
            "total-input-tokens": sum(page.prompt_tokens for page in pages),
            "total-output-tokens": sum(page.completion_tokens for page in pages),
            "total-fallback-pages": sum(page.fallback for page in pages),
        },
        "attributes": {
            "pdf_page_numbers": spans,
            "primary_language": [page.language for page in pages],
            # As in olmOCR, these two describe the page as it was finally read.
            "is_rotation_valid": [True] * len(pages),
            "rotation_correction": [0] * len(pages),
            "is_table": [page.is_table for page in pages],
            "is_diagram": [page.is_diagram for page in pages],
            **{field: [getattr(page, field) for page in pages] for field in _OWN_ATTRIBUTES},
        },
    }
    return json.dumps(document) + "\n"


def undated(dolma: bytes) -> bytes:
    """The same for the same pages, on whichever day they were exported."""
    return _DATES.sub(b"", dolma)


def _join(pages: list[PageResult]) -> tuple[str, list[list[int]]]:
    text, spans = "", []
    for page in pages:
        start = len(text)
        if page.markdown:
            text += page.markdown + ("" if page is pages[-1] else "\n")
        spans.append([start, len(text), page.page])
    return text, spans
