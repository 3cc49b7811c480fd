"""Users' files on disk: opening them, keeping them by digest, and deleting old copies."""

import errno
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

from vlm_demo.core.errors import InputError, VlmDemoError, first_line

_DIGEST = re.compile(r"[0-9a-f]{64}")
_PARTIAL_PREFIX = ".partial-"
_LONGEST_COPY_S = 3600
_CHUNK_BYTES = 1 << 20
_BLOCK_BYTES = 4096  # what even an empty file takes


class FileVersion(NamedTuple):
    """A cache key that changes when the file is rewritten or replaced."""

    path: Path
    size: int
    inode: int
    modified_ns: int


class FileStore:
    """Copies files into `folder`. Without a folder, it only remembers where they lie."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._originals: dict[str, Path] = {}

    def add(self, path: Path, name: str) -> str:
        """Keep the file and return its SHA-256 digest, by which a conversation names it."""
        original = file_version(path, name).path
        if self._folder is None:
            digest = _hash(path, name)
            self._originals[digest] = original
            return digest
        try:
            with partial_file(self._folder) as copy:
                digest = _hash(path, name, copy)
                if not _mark_used(self._folder / digest):
                    finish(copy, self._folder / digest)
        except OSError as error:
            raise _not_stored(name, error) from error
        return digest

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


def file_version(path: Path, name: str) -> FileVersion:
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise unreadable(name, error) from error
    if stat.S_ISDIR(status.st_mode):
        raise InputError(f"{name} is a folder; choose the files inside it.")
    if not stat.S_ISREG(status.st_mode):  # opening a pipe could wait for ever
        raise InputError(f"{name} is a pipe or device; save its contents as a file first.")
    return FileVersion(path.absolute(), status.st_size, status.st_ino, status.st_mtime_ns)


def open_binary(path: Path, name: str) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise unreadable(name, error) from error


def read_head(path: Path, name: str, size: int) -> bytes:
    return next(_chunks(path, name, size), b"")


def unreadable(name: str, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return InputError(f"{name} does not exist; check the path or add the file again.")
    return InputError(f"{name} cannot be read ({cause_of(error)}).")


def cause_of(error: Exception) -> str:
    """An error's reason without its number and path, which mean nothing to a visitor."""
    return getattr(error, "strerror", None) or first_line(error)


@contextmanager
def partial_file(folder: Path) -> Iterator[IO[bytes]]:
    """A new file that only this user can read. It is deleted unless `finish` names it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=_PARTIAL_PREFIX, dir=folder, delete=False) as file:
        try:
            yield file
        finally:
            with suppress(OSError):  # closing writes to a disk that may be full
                file.close()
            Path(file.name).unlink(missing_ok=True)


def finish(partial: IO[bytes], path: Path) -> None:
    partial.flush()
    os.fsync(partial.fileno())  # or a power cut could leave the wrong bytes under this name
    partial.close()
    Path(partial.name).replace(path)


def delete_if_unused(path: Path, max_age_s: float) -> None:
    with suppress(OSError):  # another process may be pruning too
        if time.time() - _last_used(path.lstat()) >= max_age_s:
            path.unlink()


def size_of(path: Path) -> int:
    """Nothing, for one that has just gone."""
    with suppress(OSError):
        return path.stat().st_size
    return 0


def trim(files: Iterable[Path], most_bytes: int) -> int:
    """Delete the least recently used files until the rest fit. Returns the size of the rest."""
    found = []
    for path in files:
        with suppress(OSError):
            status = path.lstat()
            found.append((_last_used(status), max(status.st_size, _BLOCK_BYTES), path))
    total = sum(size for _, size, _ in found)
    for _, size, path in sorted(found):
        if total <= most_bytes:
            break
        with suppress(OSError):
            path.unlink(missing_ok=True)
            total -= size
    return total


def _last_used(status: os.stat_result) -> float:
    return max(status.st_atime, status.st_mtime)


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


def _hash(path: Path, name: str, copy: IO[bytes] | None = None) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks(path, name, _CHUNK_BYTES):
        digest.update(chunk)
        if copy is not None:
            copy.write(chunk)
    return digest.hexdigest()


def _chunks(path: Path, name: str, size: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(size), b"")
    except OSError as error:
        raise unreadable(name, error) from error
