"""Long runs that can be killed: each finished item is on disk before the next begins."""

import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.media.disk import cause_of

Record = dict[str, Any]


class Journal:
    """Records by key, in a file that only grows. A line that a crash cut off is passed over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: dict[str, Record] | None = None

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        """Each key and record, oldest first, with only one in memory at a time."""
        with explained(self._path), suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                try:
                    entry = json.loads(line)
                    found = entry["key"], dict(entry["record"])
                except (ValueError, KeyError, TypeError):
                    continue
                yield found

    @property
    def records(self) -> dict[str, Record]:
        """All of them at once, for a journal that stays small."""
        if self._records is None:
            self._records = dict(iter(self))
        return self._records

    def add(self, key: str, record: Record) -> None:
        with explained(self._path), self._path.open("ab") as file:
            file.write(self.line(key, record))
            file.flush()
            os.fsync(file.fileno())
        if self._records is not None:
            self._records[key] = record

    @staticmethod
    def line(key: str, record: Record) -> bytes:
        """The newline comes first, to end whatever was cut off."""
        return b"\n" + json.dumps({"key": key, "record": record}).encode()

    def delete(self) -> None:
        with explained(self._path):
            self._path.unlink(missing_ok=True)
        self._records = None


def write_whole(path: Path, content: str | Iterable[bytes]) -> None:
    with replacing(path) as file:
        file.writelines([content.encode(errors="replace")] if isinstance(content, str) else content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A reader finds the old file or the new one, never a part."""
    partial = path.with_name(f".{os.getpid()}-{threading.get_native_id()}.partial")
    with explained(path):
        try:
            with partial.open("w+b") as file:
                with suppress(OSError):  # a private file stays private
                    shutil.copymode(path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VlmDemoError(
            f"{path} cannot be written ({cause_of(error)}); free some space or write elsewhere."
        ) from error
