"""Files kept under the digest of their contents, so that a conversation never holds a path."""

import errno
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import IO, BinaryIO

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.media.disk import cause_of, delete_if_unused, file_version, open_binary, read_chunk

_DIGEST = re.compile(r"[0-9a-f]{64}")
_PARTIAL_PREFIX = ".partial-"
_LONGEST_COPY_S = 3600
_CHUNK_BYTES = 1 << 20


class FileStore:
    """Copies files into `folder`. Without a folder, it only remembers where they lie."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._originals: dict[str, Path] = {}

    def add(self, path: Path, name: str) -> str:
        """Keep the file and return its SHA-256 digest."""
        version = file_version(path, name)
        with open_binary(path, name) as source:
            if self._folder is None:
                digest = _hash(source, name)
                self._originals[digest] = version.path
                return digest
            try:
                return _copy_into(self._folder, source, name)
            except OSError as error:
                raise _not_stored(name, error) from error

    def path(self, digest: str, name: str) -> Path:
        """Where the file lies. Asking for it puts off its pruning."""
        if self._folder is None:
            original = self._originals.get(digest)
            if original and original.is_file():
                return original
        elif _DIGEST.fullmatch(digest) and _mark_used(self._folder / digest):
            return self._folder / digest
        raise InputError(f"{name} is no longer available; add the file again.")

    def copies(self) -> list[Path]:
        paths = self._folder.glob("*") if self._folder else ()
        return [path for path in paths if _DIGEST.fullmatch(path.name)]

    def prune(self, max_age_s: float, spared: Container[Path] = ()) -> None:
        """Delete copies unused for that long, and what a crash left half-written."""
        for path in self.copies():
            if path not in spared:
                delete_if_unused(path, max_age_s)
        for path in self._folder.glob(f"{_PARTIAL_PREFIX}*") if self._folder else ():
            delete_if_unused(path, _LONGEST_COPY_S)


def _hash(source: BinaryIO, name: str, copy: IO[bytes] | None = None) -> str:
    digest = hashlib.sha256()
    while chunk := read_chunk(source, _CHUNK_BYTES, name):
        digest.update(chunk)
        if copy is not None:
            copy.write(chunk)
    return digest.hexdigest()


def _copy_into(folder: Path, source: BinaryIO, name: str) -> str:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial_name = tempfile.mkstemp(prefix=_PARTIAL_PREFIX, dir=folder)  # mode 0600
    partial = Path(partial_name)
    try:
        with os.fdopen(descriptor, "wb") as copy:
            digest = _hash(source, name, copy)
            copy.flush()
            os.fsync(descriptor)  # or a power cut could leave the wrong bytes under this digest
        if not _mark_used(folder / digest):
            partial.replace(folder / digest)
    finally:
        partial.unlink(missing_ok=True)
    return digest


def _mark_used(path: Path) -> bool:
    """Set the access time, and say whether the file exists.

    The modification time stays, because the reader's caches take a new one for a new file.
    """
    try:
        modified_ns = path.stat().st_mtime_ns
    except OSError:
        return False
    with suppress(OSError):  # a read-only store can still be read
        os.utime(path, ns=(time.time_ns(), modified_ns))
    return True


def _not_stored(name: str, error: OSError) -> VlmDemoError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return VlmDemoError(
            f"{name} could not be stored because the disk is full; "
            "free some space or choose another data folder."
        )
    return VlmDemoError(
        f"{name} could not be stored ({cause_of(error)}); choose a data folder that is writable."
    )
