"""Opening a user's file, with a sentence for each way in which that fails."""

import stat
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from vlm_demo.core.errors import InputError, first_line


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


def unreadable(name: str, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return InputError(f"{name} does not exist; check the path or add the file again.")
    return InputError(f"{name} cannot be read ({cause_of(error)}).")


def cause_of(error: Exception) -> str:
    """An error's reason without its number and path, which mean nothing to a visitor."""
    return getattr(error, "strerror", None) or first_line(error)
