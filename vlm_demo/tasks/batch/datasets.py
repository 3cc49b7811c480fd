"""A dataset as a stream of rows: tables, or files that share one question."""

import hashlib
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.core.text import text_chunks
from vlm_demo.media.disk import file_version, open_binary
from vlm_demo.tasks.batch.csv_tables import csv_records
from vlm_demo.tasks.batch.json_tables import json_lines, json_values
from vlm_demo.tasks.batch.rows import Media, Row, Said
from vlm_demo.tasks.batch.shapes import Shape

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
Locate = Callable[[str], Path]  # from a name in the dataset to its file, or an InputError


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


class Dataset(ABC):
    name: str
    locate: Locate
    notes: list[str]
    question: str | None  # for the rows that have none

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @abstractmethod
    def digest(self) -> str:
        """Changes with the rows, but not with the contents of the files that they name."""


class Tables(Dataset):
    def __init__(
        self, name: str, tables: Sequence[Table], locate: Locate, question: str | None
    ) -> None:
        self.name, self.locate = name, locate
        self._tables, self.question = tables, question
        self.notes = []

    def rows(self) -> Iterator[Row]:
        records = ((table.shape, record) for table in self._tables for record in table.records())
        for number, (shape, record) in enumerate(records, 1):
            yield shape.row(record, number, self.question)

    def digest(self) -> str:
        parts = [(file_digest(table.path, table.name), table.shape) for table in self._tables]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


class FileList(Dataset):
    question: str

    def __init__(self, name: str, files: Sequence[str], locate: Locate, question: str) -> None:
        self.name, self.locate, self.notes = name, locate, []
        self._files, self.question = files, question.strip()

    def rows(self) -> Iterator[Row]:
        for name in self._files:
            yield Row(name, (Said("user", (Media((name,)), self.question)),))

    def digest(self) -> str:
        return hashlib.sha256(ascii(self._files).encode()).hexdigest()


@dataclass(frozen=True)
class Selection:
    """The first `max_samples` rows, dealt in turn to `shards`, of which this is one."""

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
        return islice(dataset.rows(), self.shard - 1, self.max_samples, self.shards)


def survey(dataset: Dataset, selection: Selection) -> tuple[int, list[str]]:
    """How many rows will run, and what to tell the user first. Refuses what is of no use."""
    total, usable, fileless, problem, first_fileless = 0, 0, 0, "", None
    unread: set[str] = set()
    unasked = dataset.question
    for number, row in enumerate(islice(dataset.rows(), selection.max_samples)):
        total += number % selection.shards == selection.shard - 1
        problem = problem or row.problem
        usable += not row.problem
        unread.update(row.unread)
        if unasked and unasked.strip() in row.question:
            unasked = None
        if not (row.problem or row.files):
            first_fileless, fileless = first_fileless if fileless else row.id, fileless + 1
    if not usable:
        raise InputError(f"{dataset.name} has no usable row. {problem}".strip())
    notes = dataset.notes + [
        f'Column "{name}" is not read where another names a file; list both files in one cell.'
        for name in sorted(unread)
    ]
    if unasked:
        notes.append("The rows have questions of their own, so yours is not asked.")
    if not fileless:
        return total, notes
    more = f" and {fileless - 1:,} more" if fileless > 1 else ""
    note = f"Asked without a picture, since no file is named: row {first_fileless}{more}."
    if fileless == usable:
        note = f"{dataset.name} has no image column, so its questions are asked without pictures."
    return total, [*notes, note]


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
