"""What one user opens files with, and the names under which their files are cached."""

import hashlib
from collections.abc import Mapping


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
    return hashlib.sha256(ascii((owner, digest)).encode()).hexdigest() if owner else digest
