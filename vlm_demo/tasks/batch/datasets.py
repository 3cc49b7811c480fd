"""A dataset as a stream of rows: tables, or files that share one question."""

import base64
import hashlib
import heapq
import random
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import open_binary
from vlm_demo.prompt.verbatim import Said
from vlm_demo.tasks.batch.metrics import as_choice
from vlm_demo.tasks.batch.rows import Columns, Media, Row, column_key, listed
from vlm_demo.tasks.batch.tables import Table
from vlm_demo.tasks.resumable import explained

Locate = Callable[[str], Path]  # from a name in the dataset to its file, or an InputError

# How JPEG, PNG, GIF, WebP, BMP and TIFF begin.
_PICTURE = re.compile(r"(?:/9j/|iVBOR|R0lGO|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/]{60,}={0,2}")


@dataclass(frozen=True)
class Subset:
    """One table, or one entry of dataset_info.json, which may have a folder of them."""

    tables: Sequence[Table]
    num_samples: int | None = None

    def records(self) -> Iterator[tuple[Columns, Any]]:
        return ((table.shape, record) for table in self.tables for record in table.records())

    def picks(self, most: int | None) -> Collection[int] | None:
        """The rows to run, counted from 0; None for all. A larger draw holds each smaller one."""
        if self.num_samples is None:
            return None if most is None else range(most)
        draw, rows = random.Random(0), (place for place, _ in enumerate(self.records()))
        count = min(self.num_samples, most or self.num_samples)
        return set(heapq.nsmallest(count, rows, key=lambda _: draw.random()))


@dataclass
class Dataset:
    name: str
    find: Locate
    question: str | None  # for the rows that have none
    sources: Sequence[Subset] = ()
    files: Sequence[str] = ()  # in place of sources
    is_llamafactory: bool = False
    notes: list[str] = field(default_factory=list)
    system: str = ""  # for the rows that have none
    max_samples: int | None = None  # of each source
    shard: tuple[int, int] = (1, 1)  # the Ith of N, to which those rows are dealt in turn

    def __post_init__(self) -> None:
        self._pictures: dict[str, Path] = {}  # those that the tables hold in base64
        self._pictures_by_index: dict[str, list[str]] = {}

    def locate(self, name: str) -> Path:
        return self._pictures.get(name) or self.find(name)

    def rows(self) -> Iterator[Row]:
        for number, row in self._numbered_rows():
            if place := self._place_in_shard(number):
                yield replace(row, place=place, system=row.system or self.system)

    def digest(self) -> str:
        """Changes with the rows, but not with the contents of the files that they name."""
        tables = (table for source in self.sources for table in source.tables)
        parts = [(file_digest(table.path, table.name), table.shape) for table in tables]
        return hashlib.sha256(ascii(self.files or parts).encode()).hexdigest()

    def survey(self) -> tuple[int, list[str]]:
        """How many rows will run, and what to tell the user first. Refuses what is of no use."""
        total, usable, fileless, problem, first_fileless = 0, 0, 0, "", None
        unread: set[tuple[str, str]] = set()
        unasked, stray = self.question, ""
        for number, row in self._numbered_rows():
            total += bool(self._place_in_shard(number))
            problem = problem or row.problem
            usable += not row.problem
            unread.update(row.unread)
            stray = stray or _stray_label(row)
            if unasked and unasked.strip() in row.question:
                unasked = None
            if not (row.problem or row.files):
                first_fileless, fileless = first_fileless if fileless else row.id, fileless + 1
        if not usable:
            raise InputError(f"{self.name} has no usable row. {problem}".strip())
        advice = "rename one, or put both in one cell"
        notes = [f'Column "{a}" is not read, since "{b}" is; {advice}.' for a, b in sorted(unread)]
        if stray:
            notes.append(stray)
        if unasked:
            notes.append("The rows have questions of their own, so yours is not asked.")
        if fileless == usable:
            result = "so its questions are asked without pictures"
            notes.append(f"{self.name} has no image column, {result}.")
        elif fileless:
            rows = and_more(f"row {first_fileless}", fileless)
            notes.append(f"Asked without a picture, since no file is named: {rows}.")
        return total, self.notes + notes

    def _place_in_shard(self, number: int) -> int | None:
        earlier, turn = divmod(number - 1, self.shard[1])
        return earlier + 1 if turn + 1 == self.shard[0] else None

    def _numbered_rows(self) -> Iterator[tuple[int, Row]]:
        """Of every shard. The numbers count the rows that are passed over too."""
        number = 0
        for number, name in enumerate(self.files[: self.max_samples], 1):
            question = (self.question or "").strip()
            yield number, Row(name, (Said("user", (Media((name,)), question)),))
        for source in self.sources:
            picks, records = source.picks(self.max_samples), source.records()
            if source is self.sources[-1] and isinstance(picks, range):
                records = islice(records, self.max_samples)  # no later row needs them counted
            for index, (shape, record) in enumerate(records):
                number += 1
                if picks is None or index in picks:
                    yield number, shape.row(self._unpacked(record, number), number, self.question)

    def _unpacked(self, record: Any, number: int) -> Any:
        """With files for its base64 pictures. Its cell may give the index of a row with them."""
        if not isinstance(record, dict) or not record.get("image"):
            return record
        names, items = self._pictures_by_index.get(str(record["image"])), listed(record["image"])
        if items and all(isinstance(item, str) and _PICTURE.fullmatch(item) for item in items):
            # A question may point to its pictures as <image 1>, <image 2>.
            names = [f"row {number}/image {place}" for place in range(1, len(items) + 1)]
            self._pictures_by_index[str(record.get("index", ""))] = names
            for name, item in zip(names, items, strict=True):
                if name not in self._pictures:
                    path = Path(self._folder.name, str(len(self._pictures)))
                    with explained(path), path.open("wb") as file, suppress(ValueError):
                        file.write(base64.b64decode(item + "=="))  # if damaged, its row fails
                    self._pictures[name] = path
        if not names:
            return record
        # Beside a picture, image_path only says where VLMEvalKit would unpack it.
        rest = {key: value for key, value in record.items() if column_key(key) != "imagepath"}
        return {"id": record.get("index"), **rest, "image": names}

    @cached_property
    def _folder(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="vlm-demo-")


def and_more(first: str, count: int) -> str:
    return f"{first} and {count - 1:,} more" if count > 1 else first


def _stray_label(row: Row) -> str:
    """Such as an option's position, which some datasets count from 0 and others from 1."""
    picks = {as_choice(label, {"options": row.options}) for label in row.labels if row.options}
    if not picks or picks & row.options.keys():
        return ""
    return (
        f"The label of row {row.id}, {row.labels[0]!r:.40}, is none of its options, so no choice"
        " can be right; give each label as a letter or in the option's words."
    )


def file_digest(path: Path, name: str) -> str:
    with open_binary(path, name) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
