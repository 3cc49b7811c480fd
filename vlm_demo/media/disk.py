"""Opening a user's file, with a sentence for each way that fails, and deleting old copies."""

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from vlm_demo.core.errors import InputError, first_line

_BLOCK_BYTES = 4096  # what even an empty file takes


@dataclass(frozen=True)
class FileVersion:
    """A cache key that changes when the file is rewritten or replaced."""

    path: Path
    size: int
    inode: int
    modified_ns: int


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


def read_chunk(file: BinaryIO, size: int, name: str) -> bytes:
    try:
        return file.read(size)
    except OSError as error:
        raise unreadable(name, error) from error


def delete_if_unused(path: Path, max_age_s: float) -> None:
    with suppress(OSError):  # another process may be pruning too
        if time.time() - _last_used(path.lstat()) >= max_age_s:
            path.unlink()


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


def unreadable(name: str, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return InputError(f"{name} does not exist; check the path or add the file again.")
    return InputError(f"{name} cannot be read ({cause_of(error)}).")


def cause_of(error: Exception) -> str:
    """An error's reason without its number and path, which mean nothing to a visitor."""
    return getattr(error, "strerror", None) or first_line(error)
