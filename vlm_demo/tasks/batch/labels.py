"""A table of labels that is kept apart from its documents, and joined to them by file name."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.batch.datasets import Dataset, Subset, and_more
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.batch.tables import Table
from vlm_demo.tasks.extract.fields import Field

_Parts = tuple[str, ...]
# A table may have been written in another folder, or without the endings of the names.
_LOOSER: tuple[Callable[[_Parts], _Parts], ...] = (
    lambda parts: parts,
    lambda parts: parts[-1:],
    lambda parts: (parts[-1].rpartition(".")[0] or parts[-1],),
)


def read_labels(
    path: Path, fields: Sequence[Field], documents: Iterable[str], notes: list[str]
) -> dict[str, Row]:
    """The table's row for each of the documents that it names."""
    table, rows = Table(path, str(path)), dict[str, Row]()
    for row in Dataset(str(path), Path, "", [Subset([table])], fields=fields).rows():
        if row.problem:
            raise InputError(f"Row {row.id} of {path} cannot be used. {row.problem}")
        for name in row.files:
            first = rows.setdefault(name, row)
            if (first.expected, first.labels) != (row.expected, row.labels):
                raise InputError(f"{path} has two rows for {name}, which differ; keep one.")
    if not rows:
        raise InputError(f'{path} needs a row for each document, named in a column "file".')
    names = list(dict.fromkeys(documents))
    pairs = next(filter(None, (_paired(rows, names, loosen) for loosen in _LOOSER)), None)
    if not pairs:
        raise InputError(f"{path} names none of the documents; its first is {next(iter(rows))}.")
    used = set(pairs.values())
    if unused := [name for name in rows if name not in used]:
        passed = and_more(unused[0], len(unused))
        notes.append(f"{path} names {passed}, which no one document matches.")
    notes += table.notes
    return {document: rows[name] for document, name in pairs.items()}


def labelled(by_file: Mapping[str, Row], row: Row) -> Row:
    if not (found := next(filter(None, map(by_file.get, row.files)), None)):
        return row
    expected, others = {**row.expected, **found.expected}, {**row.others, **found.others}
    return replace(row, labels=found.labels or row.labels, expected=expected, others=others)


def _paired(
    names: Iterable[str], documents: Iterable[str], loosen: Callable[[_Parts], _Parts]
) -> dict[str, str]:
    """Each document's name in the table: its own path, or one that ends alike and has no rival."""
    by_end = defaultdict(list)
    for document in documents:
        parts = loosen(_parts(document))
        by_end[parts[-1]].append((document, parts))
    exact, alike = {}, defaultdict(list)
    for name in names:
        own = loosen(whole := _parts(name))
        ends = [(d, p) for d, p in by_end[own[-1]] if p[-len(own) :] == own[-len(p) :]]
        if same := [document for document, _ in ends if _parts(document) == whole]:
            exact[name if name in same else same[0]] = name
        elif len(ends) == 1:
            alike[ends[0][0]].append(name)
    return {document: some[0] for document, some in alike.items() if len(some) == 1} | exact


def _parts(name: str) -> _Parts:
    return PureWindowsPath(unicodedata.normalize("NFC", name).casefold()).parts or (name,)
