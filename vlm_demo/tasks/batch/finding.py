"""The dataset that a command names, or that a visitor's uploads make."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import unreadable
from vlm_demo.tasks.batch.datasets import Dataset, Locate, Subset, and_more
from vlm_demo.tasks.batch.labels import labelled, read_labels
from vlm_demo.tasks.batch.packed import Archive, is_inside
from vlm_demo.tasks.batch.rows import Columns
from vlm_demo.tasks.batch.tables import Table
from vlm_demo.tasks.extract.fields import Field

MOST_ROWS = 10_000  # of an upload, since the page keeps every result in memory
EXPORTED, SCHEMA = "dataset", "schema.json"  # in an export: its table's stem, and its fields
INFO = "dataset_info.json"
_TABLES = (
    *(".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson"),
    *(".xlsx", ".xlsm", ".xls", ".ods", ".parquet"),
)
_Uploads = Mapping[str, Callable[[], Path]]  # each function checks its file, and gives its path
_VIDEOS = "mp4|m4v|mov|webm|mkv|avi"
_MEDIA = re.compile(rf"(?i)\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|hei[cf]|avif|pdf|{_VIDEOS})$")


class _Entry(BaseModel):
    """Of LlamaFactory's dataset_info.json."""

    file_name: str | None = None
    formatting: Literal["alpaca", "sharegpt"] = "alpaca"
    columns: dict[str, str | None] = {}
    tags: dict[str, str | None] = {}
    num_samples: NonNegativeInt | None = None

    def source(self, files: Mapping[str, Path]) -> Subset:
        columns = {part: name for part, name in self.columns.items() if name}
        shape = Columns(self.formatting, columns, {tag: v for tag, v in self.tags.items() if v})
        return Subset([Table(path, name, shape) for name, path in files.items()], self.num_samples)


def open_dataset(
    given: str,
    folder: Path | None,
    question: str | None,
    fields: Sequence[Field] = (),
    labels: Path | None = None,
    limits: Limits | None = None,
) -> Dataset:
    """`folder` holds dataset_info.json. `question` is for files and rows that have none."""
    dataset = replace(_found(given, folder, question, limits or Limits()), fields=fields)
    if os.path.lexists(given) and not folder:
        dataset.origin = [str(Path(given).absolute())]
    else:
        dataset.origin = [given, str((folder or Path("data")).absolute())]
    if labels:
        names = (name for row in dataset.rows() for name in row.files)
        by_file = read_labels(labels, fields, names, dataset.notes)
        dataset.relabel = partial(labelled, by_file)
    return dataset


def _found(given: str, folder: Path | None, question: str | None, limits: Limits) -> Dataset:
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
        return _documents(str(path), _files_in(path), path.joinpath, question)
    if is_archive(path.name):
        return _zipped(Archive(path, str(path), limits), question)
    if _MEDIA.search(path.name):
        return _documents(str(path), [path.name], path.with_name, question)
    beside = _entries(info) if (info := path.with_name(INFO)).is_file() else {}
    own = {name: entry for name, entry in beside.items() if _file_of(entry) == path.name}
    if len(own) == 1:
        return _described(path.parent, own, question)
    return Dataset(given, _under([path.parent]), question, [Subset([Table(path, str(path))])])


def _entries(path: Path, name: str = "") -> dict[str, Any]:
    found = list(Table(path, name or str(path)).records())
    if len(found) != 1 or not isinstance(found[0], dict):
        raise InputError(f"{name or path} must hold one object, with an entry for each dataset.")
    return found[0]


def _file_of(entry: object) -> str:
    return str(entry.get("file_name")) if isinstance(entry, dict) else ""


def _described(home: Path, entries: dict[str, Any], question: str | None) -> Dataset:
    sources, folders = [], [home, Path()]
    for name, described in entries.items():
        entry = _checked(described, f"{home / INFO}: {name}")
        path = home / str(entry.file_name)
        paths = [path / file for file in _files_in(path)] if path.is_dir() else [path]
        sources.append(entry.source({str(each): each for each in paths}))
        folders += [each.parent for each in paths]
    locate = _under(dict.fromkeys(folders))
    return Dataset(",".join(entries), locate, question, sources, is_llamafactory=True)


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


def _documents(title: str, held: Iterable[str], locate: Locate, question: str | None) -> Dataset:
    if question is None:
        raise InputError(f"{title} is not a table, so give a question with -q, or --fields.")
    names = list(held)
    media = [name for name in names if _MEDIA.search(name)]
    if not media:
        raise InputError(f"{title} holds no pictures, PDFs or videos.")
    return Dataset(title, locate, question, files=media, notes=_passed_over(names))


def _passed_over(names: Iterable[str], outside: Sequence[str] = ()) -> list[str]:
    others = [name for name in names if not _MEDIA.search(name)]
    causes = ((others, "not a picture, PDF or video"), (outside, "its path leads out of the zip"))
    return [f"Passed over {and_more(some[0], len(some))}: {why}." for some, why in causes if some]


def _zipped(archive: Archive, question: str | None) -> Dataset:
    if tables := _tables_in(archive, question):
        [table] = tables.keys() - {INFO}
        home, source = PurePosixPath(table).parent, _uploaded_source(table, tables)
        dataset = Dataset(archive.name, lambda name: archive.locate(f"{home / name}"), question)
        dataset.sources, dataset.is_llamafactory = [source], INFO in tables
    else:  # in the order of a folder: its own files, then each folder in it
        names = sorted(archive.members, key=lambda name: (name.split("/")[:-1], name))
        dataset = _documents(archive.name, names, archive.locate, question)
    dataset.notes += _passed_over((), archive.outside)
    return dataset


def _tables_in(
    archive: Archive, asked: str | None, fields: Sequence[Field] = ()
) -> dict[str, Path]:
    """Its only table, if nothing else is asked, or it is an export or has labels for `fields`."""
    paths = [PurePosixPath(name) for name in archive.members if is_table(name)]
    own = [path for path in paths if path.name not in (INFO, SCHEMA) and path.suffix != ".txt"]
    if len(own) != 1:
        return {}
    if not (asked is None or own[0].stem == EXPORTED or _has_labels(archive, own[0], fields)):
        return {}
    info = {INFO: beside} if (beside := own[0].with_name(INFO)) in paths else {}
    return {name: archive.locate(str(path)) for name, path in {str(own[0]): own[0], **info}.items()}


def _has_labels(archive: Archive, name: PurePosixPath, fields: Sequence[Field]) -> bool:
    with suppress(InputError):
        tables = [Table(archive.locate(str(name)), str(name))] if fields else []
        rows = Dataset("", archive.locate, "", [Subset(tables)], fields=fields).rows()
        return any(row.files and row.expected for row in rows)
    return False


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


def _under(folders: Iterable[Path]) -> Locate:
    def locate(name: str) -> Path:
        """As written, then as another system would store it."""
        _refuse_address(name)
        slashed = name.replace("\\", "/")
        forms = (unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
        paths = [folder / form for folder, form in product(folders, [name, slashed, *forms])]
        return next(filter(os.path.lexists, paths), paths[0])

    return locate


def _refuse_address(name: str) -> None:
    if re.match(r"[a-z][a-z0-9+.-]+://|data:", name, re.IGNORECASE):
        raise InputError(f"{name[:80]} is an address, not a file; download it and give its path.")


def is_table(name: str) -> bool:
    """Or a zip: anything that gives rows and is not itself asked about."""
    return name.lower().endswith(_TABLES) or is_archive(name)


def is_picture(name: str) -> bool:
    """One that was embedded in a table may have no ending."""
    return not (is_video(name) or name.lower().endswith(".pdf"))


def is_video(name: str) -> bool:
    return bool(re.search(rf"(?i)\.({_VIDEOS})$", name))


def is_archive(name: str) -> bool:
    return name.lower().endswith(".zip")


def uploaded_dataset(
    tables: Mapping[str, Path],
    files: _Uploads,
    question: str | None,
    fields: Sequence[Field] = (),
    limits: Limits | None = None,
) -> Dataset:
    """Both go by the name of the upload. No name in a table ever leads to any other file."""
    zips = [Archive(tables[name], name, limits or Limits()) for name in tables if is_archive(name)]
    tables = {name: path for name, path in tables.items() if not is_archive(name)}
    files, notes = dict(files), []
    for archive in zips:
        inner = {} if tables else _tables_in(archive, question, fields)
        tables |= inner
        notes += _passed_over(() if inner else archive.members, archive.outside)
        for name in filter(_MEDIA.search, archive.members):
            own = f"{archive.name}/{name}" if name in files else name
            files[own] = partial(archive.locate, name)
    names = [name for name in tables if name != INFO]
    if len(names) > 1:
        raise InputError(f"Use one table at a time: remove {names[0]} or {names[1]}.")
    if names:
        source = _uploaded_source(names[0], tables)
        dataset = _with_uploads(names[0], source, files, question, fields)
        dataset.is_llamafactory, dataset.notes = INFO in tables, notes
        if fields and all(row.question == question for row in dataset.rows()):  # only labels
            dataset.files = sorted(unnamed(dataset, files))
        return dataset
    if not files:
        raise InputError("Add a table with its files, or some pictures or PDFs, first.")
    if question is None:
        raise InputError("Type a question or some fields for these files, or add a table.")
    if len(files) > MOST_ROWS:
        raise InputError(f"The page takes at most {MOST_ROWS:,} files; use vlm-demo batch.")
    title = zips[0].name if len(zips) == 1 else "The files"
    return Dataset(title, lambda n: files[n](), question, (), sorted(files), fields, notes=notes)


def _with_uploads(
    table: str, source: Subset, files: _Uploads, question: str | None, fields: Sequence[Field]
) -> Dataset:
    """A browser sends no folders, so a path in the table is matched by its last part."""
    paths: defaultdict[str, set[PureWindowsPath]] = defaultdict(set)
    uploads = defaultdict(list)
    for name in files:
        uploads[_key(name)].append(name)

    def locate(name: str) -> Path:
        _refuse_address(name)
        if not is_inside(name):
            advice = "give the name of an uploaded file"
            raise InputError(f"{name} points outside the upload; {advice}.")
        if not (found := uploads.get(_key(name))):
            raise InputError(f"{name} was not uploaded; add it beside the table.")
        if (len(found) > 1 or "/" in name) and (zipped := _with_path(name, found, table)):
            return files[zipped]()
        if len(paths[_key(name)]) > 1 or len(found) > 1:
            raise InputError(f"{name} has the name of another file; rename one of them.")
        return files[found[0]]()

    dataset = Dataset(table, locate, question, [source], fields=fields)
    for number, row in enumerate(dataset.rows()):
        if number == MOST_ROWS:
            limit = f"the page's limit of {MOST_ROWS:,} rows"
            raise InputError(f"{table} is over {limit}; use vlm-demo batch.")
        for name in filter(is_inside, row.files):
            paths[_key(name)].add(PureWindowsPath(name))
    return dataset


def _with_path(name: str, uploads: Sequence[str], table: str) -> str | None:
    """A zip keeps its folders, so the whole path can tell its files apart."""
    own = PureWindowsPath(name).as_posix()
    exact = [each for each in uploads if each in (own, f"{PurePosixPath(table).parent / own}")]
    found = exact[-1:] or [each for each in uploads if each.endswith(f"/{own}")]
    return found[0] if len(found) == 1 else None


def _uploaded_source(table: str, tables: Mapping[str, Path]) -> Subset:
    if INFO not in tables:
        return Subset([Table(tables[table], table)])
    for name, entry in _entries(tables[INFO], INFO).items():
        if Path(_file_of(entry)).name == Path(table).name:
            return _checked(entry, f"{INFO}: {name}").source({table: tables[table]})
    raise InputError(f"{INFO} has no entry whose file_name is {table}.")


def unnamed(dataset: Dataset, uploads: Iterable[str]) -> list[str]:
    """The uploads that no row asks about."""
    named = {_key(name) for row in dataset.rows() for name in row.files}
    return [name for name in uploads if _key(name) not in named]


def _key(name: str) -> str:
    """Without case, and without the punctuation that is dropped from an upload's name."""
    last = unicodedata.normalize("NFC", PureWindowsPath(name).name).casefold()
    return "".join(character for character in last if character.isalnum() or character in "._-")
