"""Messages, which name files by digest and never by path, and the passwords that open those."""

import hashlib
from collections.abc import Mapping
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


class Keyring(dict[str, str]):
    """One owner's passwords, by the digest of each file. A plain mapping is the operator's."""

    def __init__(self, owner: str = "") -> None:
        super().__init__()
        self.owner = owner


def owner_of(passwords: Mapping[str, str]) -> str:
    return passwords.owner if isinstance(passwords, Keyring) else ""


def cache_key(digest: str, passwords: Mapping[str, str]) -> str:
    """Each owner has their own: a quick answer would tell them that another had the same file."""
    owner = owner_of(passwords)
    return f"{digest}-{hashlib.sha256(ascii(owner).encode()).hexdigest()}" if owner else digest
