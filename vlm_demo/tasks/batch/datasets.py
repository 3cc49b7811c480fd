"""A dataset as a stream of rows: tables, or files that share one question."""

import base64
import hashlib
import heapq
import random
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.core.text import text_chunks
from vlm_demo.media.disk import file_version, open_binary
from vlm_demo.prompt.verbatim import Said
from vlm_demo.tasks.batch.choices import as_choice
from vlm_demo.tasks.batch.rows import Media, Row
from vlm_demo.tasks.batch.shapes import Shape, column_key, listed
from vlm_demo.tasks.batch.tables import csv_records, json_lines, json_values
from vlm_demo.tasks.resumable import explained

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
Locate = Callable[[str], Path]  # from a name in the dataset to its file, or an InputError

# How JPEG, PNG, GIF, WebP, BMP and TIFF begin.
_PICTURE = re.compile(r"(?:/9j/|iVBOR|R0lGO|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/]{60,}={0,2}")


@dataclass(frozen=True)
class Table:
    path: Path
    name: str
    shape: Shape = field(default_factory=Shape)

    def __post_init__(self) -> None:
        file_version(self.path, self.name)
        for _ in self._text():  # so that damage far down is found before any row is run
            pass

    def _text(self) -> Iterator[str]:
        return text_chunks(self.path, self.name)

    def records(self) -> Iterator[Any]:
        head = next(self._text(), "").lstrip("\ufeff \t\n")
        suffix = Path(self.name).suffix.lower()
        is_whole_json = re.match(r"\[\s*[{\]]|\{\s*\n", head)
        is_object = re.match(r"""\{\s*(["'}]|\w+\s*:)""", head)  # not a title such as {Draft}
        if is_whole_json or suffix == ".json":
            yield from json_values(self._text(), self.name)
        elif is_object or suffix in (".jsonl", ".ndjson"):
            yield from json_lines(self._text(), self.name)
        elif head:
            yield from csv_records(self._text, self.name, self.shape.keys)


@dataclass(frozen=True)
class Source:
    """One table, or one entry of dataset_info.json, which may have a folder of them."""

    tables: Sequence[Table]
    num_samples: int | None = None

    def records(self) -> Iterator[tuple[Shape, Any]]:
        return ((table.shape, record) for table in self.tables for record in table.records())

    def picks(self, most: int | None) -> Collection[int] | None:
        """The rows to run, counted from 0; None for all. A larger draw holds each smaller one."""
        if self.num_samples is None:
            return None if most is None else range(most)
        draw, rows = random.Random(0), (place for place, _ in enumerate(self.records()))
        count = min(self.num_samples, most or self.num_samples)
        return set(heapq.nsmallest(count, rows, key=lambda _: draw.random()))


class Dataset(ABC):
    name: str
    locate: Locate
    notes: list[str]
    question: str | None  # for the rows that have none
    is_llamafactory = False

    @abstractmethod
    def rows(self, most: int | None = None) -> Iterator[Row]:
        """Up to `most` of each source. A row's place counts those passed over too."""

    @abstractmethod
    def digest(self) -> str:
        """Changes with the rows, but not with the contents of the files that they name."""


class Tables(Dataset):
    def __init__(
        self, name: str, sources: Sequence[Source], locate: Locate, question: str | None
    ) -> None:
        self.name, self.notes, self.question = name, [], question
        self._sources, self._pictures = sources, _EmbeddedPictures()
        self.locate = partial(self._pictures.locate, otherwise=locate)

    def rows(self, most: int | None = None) -> Iterator[Row]:
        number = 0
        for source in self._sources:
            picks, records = source.picks(most), source.records()
            if source is self._sources[-1] and isinstance(picks, range):
                records = islice(records, most)  # no later row needs them counted
            for index, (shape, record) in enumerate(records):
                number += 1
                if picks is None or index in picks:
                    row = shape.row(self._pictures.named(record, number), number, self.question)
                    yield replace(row, place=number)

    def digest(self) -> str:
        tables = (table for source in self._sources for table in source.tables)
        parts = [(file_digest(table.path, table.name), table.shape) for table in tables]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


class FileList(Dataset):
    question: str

    def __init__(self, name: str, files: Sequence[str], locate: Locate, question: str) -> None:
        self.name, self.locate, self.notes = name, locate, []
        self._files, self.question = files, question.strip()

    def rows(self, most: int | None = None) -> Iterator[Row]:
        for place, name in enumerate(self._files[:most], 1):
            yield Row(name, (Said("user", (Media((name,)), self.question)),), place=place)

    def digest(self) -> str:
        return hashlib.sha256(ascii(self._files).encode()).hexdigest()


@dataclass(frozen=True)
class Selection:
    """The first `max_samples` rows of each source, dealt in turn to `shards`."""

    max_samples: int | None = None
    shard: int = 1
    shards: int = 1

    @classmethod
    def parse(cls, max_samples: int | None, shard: str | None) -> "Selection":
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "1/1" if shard is None else shard)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise InputError(f"{shard!r} is not a shard: write I/N with I from 1 to N, as in 1/4.")
        return cls(max_samples, int(found[1]), int(found[2]))

    def rows(self, dataset: Dataset) -> Iterator[Row]:
        for row in filter(self.holds, dataset.rows(self.max_samples)):
            yield replace(row, place=(row.place - 1) // self.shards + 1)

    def holds(self, row: Row) -> bool:
        return (row.place - self.shard) % self.shards == 0


def survey(dataset: Dataset, selection: Selection) -> tuple[int, list[str]]:
    """How many rows will run, and what to tell the user first. Refuses what is of no use."""
    total, usable, fileless, problem, first_fileless = 0, 0, 0, "", None
    unread: set[tuple[str, str]] = set()
    unasked, stray = dataset.question, ""
    for row in dataset.rows(selection.max_samples):
        total += selection.holds(row)
        problem = problem or row.problem
        usable += not row.problem
        unread.update(row.unread)
        stray = stray or _stray_label(row)
        if unasked and unasked.strip() in row.question:
            unasked = None
        if not (row.problem or row.files):
            first_fileless, fileless = first_fileless if fileless else row.id, fileless + 1
    if not usable:
        raise InputError(f"{dataset.name} has no usable row. {problem}".strip())
    notes = dataset.notes + [
        f'Column "{name}" is not read, since "{other}" is; rename one, or put both in one cell.'
        for name, other in sorted(unread)
    ]
    if stray:
        notes.append(stray)
    if unasked:
        notes.append("The rows have questions of their own, so yours is not asked.")
    if not fileless:
        return total, notes
    more = f" and {fileless - 1:,} more" if fileless > 1 else ""
    note = f"Asked without a picture, since no file is named: row {first_fileless}{more}."
    if fileless == usable:
        note = f"{dataset.name} has no image column, so its questions are asked without pictures."
    return total, [*notes, note]


def _stray_label(row: Row) -> str:
    """Such as an option's position, which some datasets count from 0 and others from 1."""
    picks = {as_choice(label, {"options": row.options}) for label in row.labels if row.options}
    if not picks or picks & row.options.keys():
        return ""
    return (
        f"The label of row {row.id}, {row.labels[0]!r:.40}, is none of its options, so no choice"
        " can be right; give each label as a letter or in the option's words."
    )


def refuse_address(name: str) -> None:
    if re.match(r"[a-z][a-z0-9+.-]+://|data:", name, re.IGNORECASE):
        raise InputError(f"{name[:80]} is an address, not a file; download it and give its path.")


def spellings(name: str) -> list[str]:
    """A path as written, then as another system would store it."""
    refuse_address(name)
    slashed = name.replace("\\", "/")
    forms = (unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    return list(dict.fromkeys([name, slashed, *forms]))


def file_digest(path: Path, name: str) -> str:
    with open_binary(path, name) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


class _EmbeddedPictures:
    """Keeps them as temporary files, so that a row names them as it would any other."""

    def __init__(self) -> None:
        self._paths: dict[str, Path] = {}
        self._by_index: dict[str, list[str]] = {}

    @cached_property
    def _folder(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="vlm-demo-")

    def locate(self, name: str, otherwise: Callable[[str], Path]) -> Path:
        return self._paths.get(name) or otherwise(name)

    def named(self, record: Any, number: int) -> Any:
        """With names for its pictures. Its cell may give the index of a row that has the same."""
        if not isinstance(record, dict) or not record.get("image"):
            return record
        cell = record["image"]
        names = self._by_index.get(str(cell))
        items = listed(cell)
        if items and all(isinstance(item, str) and _PICTURE.fullmatch(item) for item in items):
            # A question may point to its pictures as <image 1>, <image 2>.
            names = [f"row {number}/image {place}" for place in range(1, len(items) + 1)]
            for name, item in zip(names, items, strict=True):
                self._keep(name, item)
            self._by_index[str(record.get("index", ""))] = names
        if not names:
            return record
        # Beside a picture, image_path only says where VLMEvalKit would unpack it.
        rest = {key: value for key, value in record.items() if column_key(key) != "imagepath"}
        return {"id": record.get("index"), **rest, "image": names}

    def _keep(self, name: str, text: str) -> None:
        if name not in self._paths:
            path = Path(self._folder.name, str(len(self._paths)))
            with explained(path), path.open("wb") as file, suppress(ValueError):
                file.write(base64.b64decode(text + "=="))  # a damaged one fails with its row
            self._paths[name] = path
