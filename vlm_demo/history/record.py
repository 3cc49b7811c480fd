"""A piece of finished work, and its export as Markdown or JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from vlm_demo.core.messages import Attachment

# What would run, fetch, or pass for one of our own headings in a Markdown viewer.
_ACTIVE = re.compile(r"<|!\[|^ {0,3}(?:#|```|~~~|[=-]+\s*$)", re.MULTILINE)
_PUNCTUATION = re.compile(r"([\\`*_\[\]<>#])")


@dataclass(frozen=True)
class Section:
    heading: str
    text: str = ""  # a user's or a model's, exported unchanged
    remarks: tuple[str, ...] = ()
    children: tuple["Section", ...] = ()
    files: tuple[Attachment, ...] = ()
    role: Literal["", "turn", "question"] = ""  # a turn is a question and its answers
    html: str = ""  # escaped, and shown in place of `text` on a web page


@dataclass(frozen=True)
class Record:
    outline: Section
    data: dict[str, Any]

    def as_json(self) -> str:
        return json.dumps(self.data, ensure_ascii=False, indent=2) + "\n"

    def as_markdown(self) -> str:
        return "\n\n".join(_blocks(self.outline, depth=1)) + "\n"


def _blocks(section: Section, depth: int) -> Iterator[str]:
    yield f"{'#' * depth} {_literal(section.heading)}"
    if section.text:
        yield _fenced(section.text) if _ACTIVE.search(section.text) else section.text
    if remarks := [*(f"File: {file.name}" for file in section.files), *section.remarks]:
        yield "\n".join(f"> - {_literal(remark)}" for remark in remarks)
    for child in section.children:
        yield from _blocks(child, depth + 1)


def _literal(text: str) -> str:
    return _PUNCTUATION.sub(r"\\\1", " ".join(text.split()))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
