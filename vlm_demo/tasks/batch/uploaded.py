"""A dataset made of a visitor's uploads. No name in it ever leads to any other file."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path, PureWindowsPath

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.batch.datasets import (
    TABLE_SUFFIXES,
    Dataset,
    FileList,
    Source,
    Table,
    Tables,
    refuse_address,
)
from vlm_demo.tasks.batch.on_disk import INFO, described_by

MOST_ROWS = 10_000  # the page keeps every result in memory


def is_table(name: str) -> bool:
    return name.lower().endswith((*TABLE_SUFFIXES, ".xlsx", ".xls", ".parquet"))


def uploaded_dataset(
    tables: Mapping[str, Path], files: Mapping[str, Callable[[], Path]], question: str | None
) -> Dataset:
    """Both go by the name of the upload. A file's function checks it, and gives its path."""
    names = [name for name in tables if name != INFO]
    if len(names) > 1:
        raise InputError(f"Use one table at a time: remove {names[0]} or {names[1]}.")
    if not names:
        if not files:
            raise InputError("Add a table with its files, or some pictures or PDFs, first.")
        if question is None:
            raise InputError("Type a question or some fields for these files, or add a table.")
        return FileList("The files", sorted(files), lambda name: files[name](), question)
    name, path = names[0], tables[names[0]]
    source = (
        described_by(tables[INFO], path, name) if INFO in tables else Source([Table(path, name)])
    )
    dataset = _with_uploads(name, source, files, question)
    dataset.is_llamafactory = INFO in tables
    return dataset


def unnamed(dataset: Dataset, uploads: Iterable[str]) -> list[str]:
    """The uploads that no row asks about."""
    named = {_key(name) for row in dataset.rows() for name in row.files}
    return [name for name in uploads if _key(name) not in named]


def _with_uploads(
    table: str, source: Source, files: Mapping[str, Callable[[], Path]], question: str | None
) -> Dataset:
    """A browser sends no folders, so a path in the table is matched by its last part."""
    paths: defaultdict[str, set[PureWindowsPath]] = defaultdict(set)
    uploads: defaultdict[str, list[str]] = defaultdict(list)
    for name in files:
        uploads[_key(name)].append(name)

    def locate(name: str) -> Path:
        _refuse_outside(name)
        found = uploads.get(_key(name), [])
        if not found:
            raise InputError(f"{name} was not uploaded; add it beside the table.")
        if len(paths[_key(name)]) > 1 or len(found) > 1:
            raise InputError(f"{name} has the name of another file; rename one of them.")
        return files[found[0]]()

    dataset = Tables(table, [source], locate, question)
    for number, row in enumerate(islice(dataset.rows(), MOST_ROWS + 1)):
        if number == MOST_ROWS:
            raise InputError(
                f"{table} is over the page's limit of {MOST_ROWS:,} rows; use vlm-demo batch."
            )
        for name in filter(_is_inside, row.files):
            paths[_key(name)].add(PureWindowsPath(name))
    return dataset


def _is_inside(name: str) -> bool:
    path = PureWindowsPath(name)  # which knows both kinds of slash
    return not (path.anchor or ".." in path.parts or "://" in name)


def _refuse_outside(name: str) -> None:
    refuse_address(name)
    if not _is_inside(name):
        raise InputError(f"{name} points outside the upload; give the name of an uploaded file.")


def _key(name: str) -> str:
    """Without case, and without the punctuation that is dropped from an upload's name."""
    last = unicodedata.normalize("NFC", PureWindowsPath(name).name).casefold()
    return "".join(character for character in last if character.isalnum() or character in "._-")
