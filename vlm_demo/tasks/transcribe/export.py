"""Transcribed pages as Markdown, or as a document in olmOCR's Dolma JSONL."""

import hashlib
import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from vlm_demo.tasks.transcribe.result import PageResult

_OLMOCR_VERSION = "0.4.27"  # whose format this is
_OWN_ATTRIBUTES = ("method", "fallback", "blank", "no_text", "cut_short", "rotation", "error")
_DATES = re.compile(rb'"added": "[\d-]+", "created": "[\d-]+", ')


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
