"""A dataset as a stream of rows: tables, or files that share one question."""

import hashlib
import heapq
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import open_binary
from vlm_demo.prompt.verbatim import Said
from vlm_demo.tasks.batch.cells import has_lost_digits
from vlm_demo.tasks.batch.metrics import as_choice
from vlm_demo.tasks.batch.packed import Embedded
from vlm_demo.tasks.batch.rows import Columns, Media, Row
from vlm_demo.tasks.batch.tables import Table
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.values import readings

Locate = Callable[[str], Path]  # from a name in the dataset to its file, or an InputError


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
    files: Sequence[str] = ()  # a row each, after those of the sources
    fields: Sequence[Field] = ()
    is_llamafactory: bool = False
    notes: list[str] = field(default_factory=list)
    system: str = ""  # for the rows that have none
    max_samples: int | None = None  # of each source
    shard: tuple[int, int] = (1, 1)  # the Ith of N, to which those rows are dealt in turn
    origin: Sequence[str] = ()  # what `open_dataset` needs to find its files again
    relabel: Callable[[Row], Row] | None = None  # for labels that are kept apart from it

    def __post_init__(self) -> None:
        self._embedded = Embedded()
        for table in self._tables:
            table.shape = replace(table.shape, fields=self.fields)

    @property
    def _tables(self) -> list[Table]:
        return [table for source in self.sources for table in source.tables]

    def locate(self, name: str) -> Path:
        return self._embedded.paths.get(name) or self.find(name)

    def rows(self) -> Iterator[Row]:
        for number, row in self._numbered_rows():
            if place := self._place_in_shard(number):
                yield replace(row, place=place, system=row.system or self.system)

    def digest(self) -> str:
        """Changes with the rows, but not with the contents of the files that they name."""
        parts = [(file_digest(table.path, table.name), table.shape) for table in self._tables]
        return hashlib.sha256(ascii([*parts, *self.files]).encode()).hexdigest()

    def survey(self) -> tuple[int, list[str]]:
        """How many rows will run, and what to tell the user first. Refuses what is of no use."""
        total, usable, fileless, problem, first_fileless = 0, 0, 0, "", None
        unread: set[tuple[str, str]] = set()
        unasked, stray = self.question, ""
        labelled: Counter[str] = Counter()
        others: dict[str, object] = {}
        for number, row in self._numbered_rows():
            total += bool(self._place_in_shard(number))
            problem = problem or row.problem
            usable += not row.problem
            unread.update(row.unread)
            labelled.update(
                [*row.expected, *[""] * bool(row.expected if self.fields else row.labels)]
            )
            others |= row.others
            stray = stray or _stray_label(row) or unreadable_label(row, self.fields)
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
        told = [note for table in self._tables for note in table.notes]
        unscored = self._unscored(labelled, usable, [] if unread else list(others))
        return total, self.notes + told + notes + unscored

    def _unscored(self, labelled: Counter[str], rows: int, others: list[str]) -> list[str]:
        """`labelled` counts the rows with a label for each field, and under "" those with any."""
        if not labelled[""] and others:
            names = "a field" if self.fields else '"answer"'
            return [f"Nothing is scored: no column is named {names}, only {', '.join(others)}."]
        if not (labelled[""] and self.fields):
            return []
        missing = ", ".join(each.name for each in self.fields if not labelled[each.name])
        notes = [f"The table has no column of labels for {missing}."] * bool(missing)
        if labelled[""] < rows:
            notes.append(f"The table has labels for {labelled['']:,} of the {rows:,} rows.")
        return notes

    def _place_in_shard(self, number: int) -> int | None:
        earlier, turn = divmod(number - 1, self.shard[1])
        return earlier + 1 if turn + 1 == self.shard[0] else None

    def _numbered_rows(self) -> Iterator[tuple[int, Row]]:
        """Of every shard. The numbers count the rows that are passed over too."""
        number, relabel = 0, self.relabel or (lambda row: row)
        for source in self.sources:
            picks, records = source.picks(self.max_samples), source.records()
            if source is self.sources[-1] and isinstance(picks, range):
                records = islice(records, self.max_samples)  # no later row needs them counted
            for index, (shape, record) in enumerate(records):
                number += 1
                if picks is None or index in picks:
                    named = self._embedded.named(record, number)
                    yield number, relabel(shape.row(named, number, self.question))
        question = (self.question or "").strip()
        for later, name in enumerate(self.files[: self.max_samples], number + 1):
            yield later, relabel(Row(name, (Said("user", (Media((name,)), question)),)))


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


def unreadable_label(row: Row, fields: Sequence[Field]) -> str:
    """Such as a spreadsheet's #VALUE!."""
    for each in fields:
        if (label := row.expected.get(each.name)) is None:
            continue
        where = f"The {each.name} of row {row.id}, {label!r:.40},"
        if has_lost_digits(label):
            return (
                f"{where} has lost digits in a spreadsheet, so such labels are not scored;"
                " format that column as text, and type them again."
            )
        if not (isinstance(label, list | float) or readings(each, str(label))):
            return (
                f"{where} is not of the type {each.type}, so no value can be right;"
                " mend such labels, or leave them blank if there is none."
            )
    return ""


def file_digest(path: Path, name: str) -> str:
    with open_binary(path, name) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
