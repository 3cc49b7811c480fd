"""A conversation: one list of messages, which name files by digest and never by path."""

from dataclasses import dataclass
from typing import Literal

FileKind = Literal["image", "pdf", "video"]


@dataclass(frozen=True)
class Attachment:
    digest: str
    name: str
    kind: FileKind
    page_count: int
    pages: tuple[int, ...] | None = None  # picked by the user, from 1; None leaves it to us


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant"]
    text: str
    attachments: tuple[Attachment, ...] = ()
