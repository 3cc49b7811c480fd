"""An owner's documents with what is asked of them, and the labels that reviews have given them."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.history.database import HistoryError
from vlm_demo.history.store import DamagedError, GoneError
from vlm_demo.tasks.batch.datasets import Dataset, and_more
from vlm_demo.tasks.batch.finding import is_archive, is_table, uploaded_dataset
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.schema import from_schema, to_schema
from vlm_demo.tasks.resumable import Record
from vlm_demo.tasks.stored.shelf import Shelf

ANSWER = ""  # the field of a plain question's label
DATASET = "dataset"
Labels = dict[str, Record]  # by `row_key`, then by field


def row_key(row: Record | Row) -> str:
    """Of a dataset's row, or of its answer. A table may give one id to several questions."""
    if isinstance(row, Row):
        return json.dumps([row.id, row.files, row.question])
    return json.dumps([row["id"], row["files"], row["question"]])


def id_for(owner: str, *what: object) -> str:
    """The same whenever this owner brings the same thing."""
    return hashlib.sha256(json.dumps([owner, *what]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Contents:
    """The uploads as they came, so that they are read just as the command would read them."""

    files: Mapping[str, str]  # digests by name, of tables and zips too
    question: str | None = None  # for the rows that have none
    fields: tuple[Field, ...] = ()
    locked: frozenset[str] = frozenset()  # the digests of those that need a password

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> Self:
        fields = from_schema(body["fields"], "The saved fields") if body["fields"] else ()
        return cls(dict(body["files"]), body["question"], fields, frozenset(body["locked"]))

    def as_json(self) -> Record:
        schema = to_schema(self.fields) if self.fields else None
        asked = {"question": self.question, "fields": schema}
        return {"files": dict(self.files), "locked": sorted(self.locked), **asked}

    @property
    def tables(self) -> dict[str, str]:
        return {name: digest for name, digest in self.files.items() if is_table(name)}

    @property
    def name(self) -> str:
        names = sorted(self.tables.keys() - {"dataset_info.json"} or self.files)
        return and_more(names[0], len(names))

    @property
    def shape(self) -> tuple[object, ...]:
        """What numbers and names its rows, and what their labels answer."""
        zips = list(filter(is_archive, self.files))  # in order: a shared name goes to the first
        return sorted(self.tables.items()), zips, self.question or "", bool(self.fields)

    def clashes(self, other: "Contents") -> bool:
        """Whether one name means two documents."""
        shared = (self.files.keys() & other.files.keys()) - self.tables.keys()
        return any(self.files[name] != other.files[name] for name in shared)

    def joined(self, other: "Contents") -> "Contents":
        """Its own tables stay, since marks may have added rows to them."""
        fields = tuple({field.name: field for field in (*self.fields, *other.fields)}.values())
        try:  # they may be too many, or one's name may be another's group
            fields = from_schema(to_schema(fields)) if fields else ()
        except (InputError, LookupError):
            fields = other.fields
        files, locked = {**self.files, **other.files, **self.tables}, self.locked | other.locked
        return replace(self, files=files, fields=fields, locked=locked)

    def open(self, path_of: Callable[[str], Path], limits: Limits) -> Dataset:
        """`path_of` finds a file by its digest."""
        tables = {name: path_of(digest) for name, digest in self.tables.items()}
        files = {name: partial(path_of, d) for name, d in self.files.items() if name not in tables}
        return uploaded_dataset(tables, files, self.question, self.fields, limits)


class StoredDataset:
    """It becomes an entry with its first label. Until then it is only an id that its runs share,
    so that deleting them leaves nothing behind."""

    def __init__(self, shelf: Shelf, owner: str, entry_id: str, contents: Contents) -> None:
        self._shelf, self._history, self._owner = shelf, shelf.history, owner
        self.id, self.contents = entry_id, contents

    @classmethod
    def open(cls, shelf: Shelf, owner: str, entry_id: str) -> Self:
        entry, body = shelf.history.load(owner, entry_id)
        if entry.kind != DATASET:
            raise GoneError
        try:
            return cls(shelf, owner, entry_id, Contents.read(body))
        except (LookupError, TypeError, ValueError) as error:
            raise DamagedError(entry) from error

    @property
    def title(self) -> str:
        entry = self._history.find(self._owner, self.id)
        return entry.title if entry else self.contents.name

    @property
    def question(self) -> str:
        return self.contents.question or ""

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.contents.fields

    def stored(self) -> Contents | None:
        """With what its other runs have added."""
        try:
            return self.open(self._shelf, self._owner, self.id).contents
        except GoneError:
            return None

    def labels(self) -> Labels:
        return self._history.labels(self._owner, self.id)

    def set_label(self, row: Record | Row, field: str, value: Any) -> None:
        most = self._shelf.host.settings.limits.message_chars
        if len(json.dumps(value, ensure_ascii=False)) > most:
            raise InputError(f"A label can have up to {most:,} characters.")
        self.add_labels({row_key(row): {field: value}}, self.contents)

    def add_labels(
        self, labels: Labels, contents: Contents, new: Mapping[str, Path] | None = None
    ) -> None:
        """`contents` has what they are about."""
        with self._shelf.lock:
            stored = self.stored()
            if (contents := stored.joined(contents) if stored else contents) != stored:
                self.save(contents, self._unlike_others(contents.name), new)
            try:
                self._history.add_labels(self._owner, self.id, labels)
            except HistoryError:
                if not stored:
                    self._history.delete(self._owner, self.id)
                raise

    def _unlike_others(self, name: str) -> str:
        """Or its owner might delete the wrong one."""
        taken = {entry.title for entry in self._shelf.entries(self._owner, DATASET)}
        return next(t for n in count(1) if (t := name + f" ({n})" * (n > 1)) not in taken)

    def remove_label(self, row: Record | Row, field: str) -> None:
        self._history.remove_label(self._owner, self.id, row_key(row), field)

    def save(self, contents: Contents, title: str, new: Mapping[str, Path] | None = None) -> None:
        """`new` says by digest where the files lie that no entry has yet."""
        files = dict.fromkeys(contents.files.values()) | dict(new or {})
        self._history.save(self._owner, DATASET, title, contents.as_json(), files, under=self.id)

    def labelled(self) -> Dataset:
        """All its rows with their current labels, for an export."""
        stored = self.stored()
        contents = stored.joined(self.contents) if stored else self.contents
        return self.with_labels(contents.open(self._history.path, self._shelf.host.settings.limits))

    def with_labels(self, rows: Dataset) -> Dataset:
        labels = self.labels()
        rows.relabel = lambda row: row.with_labels(labels.get(row_key(row), {}))
        return rows
