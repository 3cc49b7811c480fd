"""Finding the dataset that a command names: a table, a folder or a LlamaFactory entry."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import unreadable
from vlm_demo.tasks.batch.datasets import (
    Dataset,
    FileList,
    Locate,
    Source,
    Table,
    Tables,
    spellings,
)
from vlm_demo.tasks.batch.shapes import Shape

INFO = "dataset_info.json"
_MEDIA = re.compile(
    r"(?i)\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|hei[cf]|avif|pdf|mp4|m4v|mov|webm|mkv|avi)$"
)


class _Entry(BaseModel):
    file_name: str | None = None
    formatting: Literal["alpaca", "sharegpt"] = "alpaca"
    columns: dict[str, str | None] = {}
    tags: dict[str, str | None] = {}
    num_samples: NonNegativeInt | None = None

    @property
    def shape(self) -> Shape:
        columns, tags = (
            {k: v for k, v in given.items() if v} for given in (self.columns, self.tags)
        )
        return Shape(self.formatting, columns, tags)


def open_dataset(given: str, folder: Path | None, question: str | None) -> Dataset:
    """`folder` holds dataset_info.json. `question` is for files and rows that have none."""
    home, path = folder or Path("data"), Path(given)
    names = [name.strip() for name in given.split(",")]
    if folder or not os.path.lexists(path):
        entries = _entries(home / INFO) if os.path.lexists(home / INFO) else {}
        if all(name in entries for name in names):
            return _described(home, {name: entries[name] for name in names}, question)
        if os.path.lexists(home / path):
            path = home / path
        elif not os.path.lexists(path):
            where = f"an entry of {home / INFO}" if entries else f"is there a {home / INFO}"
            raise InputError(f"{given} is not a file or a folder, nor {where}.")
    if path.name == INFO or (question is None and os.path.lexists(path / INFO)):
        home = path.parent if path.name == INFO else path
        raise InputError(f"{given}: give a dataset's name from {INFO}, and --dataset-dir {home}.")
    if path.is_dir():
        return _folder(path, question)
    if entries := _entries_for(path):
        return _described(path.parent, entries, question)
    locate = _under([path.parent])
    return Tables(given, [Source([Table(path, str(path))])], locate, question)


def described_by(info: Path, path: Path, table: str) -> Source:
    """For an uploaded dataset_info.json, whose paths are never followed."""
    for name, entry in _entries(info, INFO).items():
        if isinstance(entry, dict) and Path(str(entry.get("file_name"))).name == table:
            found = _checked(entry, f"{INFO}: {name}")
            return Source([Table(path, table, found.shape)], found.num_samples)
    raise InputError(f"{INFO} has no entry whose file_name is {table}.")


def _entries(path: Path, name: str = "") -> dict[str, Any]:
    found = list(Table(path, name or str(path)).records())
    if len(found) != 1 or not isinstance(found[0], dict):
        raise InputError(f"{name or path} must hold one object, with an entry for each dataset.")
    return found[0]


def _entries_for(path: Path) -> dict[str, Any]:
    """The entry that describes this file, if there is just one beside it."""
    info = path.with_name(INFO)
    entries = _entries(info) if info.is_file() else {}
    own = {
        n: e for n, e in entries.items() if isinstance(e, dict) and e.get("file_name") == path.name
    }
    return own if len(own) == 1 else {}


def _described(home: Path, entries: dict[str, Any], question: str | None) -> Dataset:
    sources = []
    for name, described in entries.items():
        entry = _checked(described, f"{home / INFO}: {name}")
        path = home / str(entry.file_name)
        paths = [path / file for file in _files_in(path)] if path.is_dir() else [path]
        sources.append(Source([Table(p, str(p), entry.shape) for p in paths], entry.num_samples))
    folders = [home, Path(), *(table.path.parent for each in sources for table in each.tables)]
    dataset = Tables(",".join(entries), sources, _under(list(dict.fromkeys(folders))), question)
    dataset.is_llamafactory = True
    return dataset


def _checked(described: object, where: str) -> _Entry:
    try:
        entry = _Entry.model_validate(described)
    except ValidationError as error:
        problem = error.errors()[0]
        what = ".".join(map(str, problem["loc"]))
        cause = f"{what}: {problem['msg'].lower()}" if what else "it must be an object"
        raise InputError(f"{where} cannot be used; {cause}.") from error
    if not entry.file_name:
        raise InputError(f"{where} has no file_name; download the data and name its file there.")
    return entry


def _folder(path: Path, question: str | None) -> Dataset:
    if question is None:
        raise InputError(f"{path} is a folder, so give a question with -q, or --fields.")
    names = list(_files_in(path))
    media = [name for name in names if _MEDIA.search(name)]
    if not media:
        raise InputError(f"{path} holds no pictures, PDFs or videos.")
    dataset = FileList(str(path), media, path.joinpath, question)
    if others := [name for name in names if not _MEDIA.search(name)]:
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        dataset.notes.append(f"Passed over {others[0]}{more}: not a picture, PDF or video.")
    return dataset


def _files_in(folder: Path) -> Iterator[str]:
    """At any depth and through links, in order of name, without hidden ones."""

    def refuse(error: OSError) -> None:
        raise unreadable(str(error.filename), error) from error

    seen = {folder.resolve()}

    def is_new(path: Path) -> bool:
        """A link back into the folder, or to one above it, would give files twice or for ever."""
        real = path.resolve()
        if path.is_symlink():
            if any(real.is_relative_to(known) or known.is_relative_to(real) for known in seen):
                return False
            seen.add(real)
        return True

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        shown = sorted(name for name in folders if not name.startswith("."))
        folders[:] = [name for name in shown if is_new(Path(parent, name))]
        for name in sorted(name for name in files if not name.startswith(".")):
            yield Path(parent, name).relative_to(folder).as_posix()


def _under(folders: Sequence[Path]) -> Locate:
    def locate(name: str) -> Path:
        paths = [folder / spelling for folder in folders for spelling in spellings(name)]
        return next((path for path in paths if os.path.lexists(path)), paths[0])

    return locate
