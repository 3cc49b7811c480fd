"""A new dataset begins with the labels that its owner has already given to the same documents."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path, PureWindowsPath

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.tasks.batch.datasets import Dataset, file_digest
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.extract.values import squeezed
from vlm_demo.tasks.resumable import Record
from vlm_demo.tasks.stored.datasets import ANSWER, DATASET, Labels, StoredDataset, row_key
from vlm_demo.tasks.stored.shelf import Shelf


def inherit_labels(
    shelf: Shelf, owner: str, dataset: StoredDataset, rows: Dataset, paths: Mapping[str, Path]
) -> list[str]:
    """They are copies, so either dataset may be deleted. Gives a note if there were any."""
    if dataset.stored():  # or a label that was removed would come back
        return []
    found: Labels = {}
    contents, names = dataset.contents, {_names(row.files) for row in rows.rows()}
    for entry in shelf.entries(owner, DATASET):  # the most recently changed first
        with suppress(VlmDemoError):
            other = StoredDataset.open(shelf, owner, entry.id)
            labels = other.labels()
            if names.isdisjoint(_names(json.loads(key)[1]) for key in labels):
                continue
            theirs = other.contents.open(shelf.history.path, shelf.host.settings.limits)
            for key, own in _fitting(labels, theirs, rows):
                found[key] = own | found.get(key, {})
            if found:  # with the fields that this run leaves out, for a later one
                contents = replace(contents, fields=other.contents.joined(contents).fields)
    if not found:
        return []
    dataset.add_labels(found, contents, paths)
    count = sum(map(len, found.values()))
    return [f"It starts with {count:,} label{'s' * (count > 1)} that you gave these documents."]


def _fitting(labels: Labels, theirs: Dataset, ours: Dataset) -> Iterator[tuple[str, Record]]:
    """Where our table says something new about a value, that counts."""
    digest = cache(lambda path: file_digest(path, path.name))
    labelled: dict[Hashable, list[Row]] = {}
    for old in (row for row in theirs.rows() if row_key(row) in labels):
        labelled.setdefault(_asked(theirs, old), []).append(old)
    for new in ours.rows():
        for old in labelled.get(_asked(ours, new), ()):
            before = _tabled(old)
            revised = {name for name, label in _tabled(new).items() if label != before.get(name)}
            own = {name: v for name, v in labels[row_key(old)].items() if name not in revised}
            pairs = zip(map(theirs.locate, old.files), map(ours.locate, new.files), strict=True)
            with suppress(VlmDemoError):  # its file may be missing
                if own and all(digest(a) == digest(b) for a, b in pairs):
                    yield row_key(new), own


def _asked(dataset: Dataset, row: Row) -> Hashable:
    """All that decides the right answer, except what its files hold."""
    is_advice = dataset.fields and row.question == dataset.question
    said = () if is_advice else tuple(turn.text for turn in row.turns)
    return _names(row.files), said, tuple(row.pages.values()), bool(dataset.fields)


def _names(files: Iterable[str]) -> tuple[str, ...]:
    """An upload loses its folder and some punctuation, which a zip or a table keeps."""
    return tuple(squeezed(PureWindowsPath(name).name) for name in files)


def _tabled(row: Row) -> Record:
    return {**row.expected, **({ANSWER: row.labels} if row.labels else {})}
