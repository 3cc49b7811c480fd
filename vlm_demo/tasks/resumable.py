"""Long runs that can be killed: each finished item is on disk before the next begins."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.media.disk import cause_of

Item = TypeVar("Item")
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


def resume(
    journal: Journal,
    items: Mapping[str, Item],
    work: Callable[[dict[str, Item]], Iterable[tuple[str, Record]]],
    is_finished: Callable[[Record], bool] = lambda _: True,
) -> Iterator[tuple[Record, bool]]:
    """Each item's record in the items' order, and whether an earlier run made it.

    An item's key must change with anything that would change its record. `work` is given the
    items that remain, and may finish them in any order. An unfinished record is passed on but not
    kept, so the next run tries it again, as it does a kept one that no longer counts as finished.
    If `work` ends early, so does this.
    """
    done = {key for key, record in journal.records.items() if key in items and is_finished(record)}
    remaining = {key: item for key, item in items.items() if key not in done}
    arrivals = iter(work(remaining) if remaining else ())
    early: dict[str, Record] = {}
    for key in items:
        while key in remaining and key not in early:
            if (arrival := next(arrivals, None)) is None:
                return
            early[arrival[0]] = arrival[1]
            if is_finished(arrival[1]):
                journal.add(*arrival)
        yield (early.pop(key), False) if key in remaining else (journal.records[key], True)


def write_whole(path: Path, content: str | Iterable[bytes]) -> None:
    """A reader finds the old file or the new one, never a part."""
    partial = path.with_name(f".{os.getpid()}.partial")
    pieces = [content.encode(errors="replace")] if isinstance(content, str) else content
    with explained(path):
        try:
            with partial.open("wb") as file:
                with suppress(OSError):  # a private file stays private
                    shutil.copymode(path, partial)
                file.writelines(pieces)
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
