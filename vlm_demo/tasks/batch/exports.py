"""A dataset with its files and labels, as one file that `batch` reads or LlamaFactory trains on."""

import io
import json
import re
import string
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import file_version
from vlm_demo.prompt.files import OpenFile, pick_pages
from vlm_demo.prompt.page_search import PageSearch
from vlm_demo.prompt.planning import Planner
from vlm_demo.prompt.verbatim import Said
from vlm_demo.tasks.batch.cells import ABSENT, UNLABELLED, column_key, listed, text_of
from vlm_demo.tasks.batch.datasets import Dataset, file_digest
from vlm_demo.tasks.batch.finding import EXPORTED, INFO, SCHEMA, is_picture, is_video
from vlm_demo.tasks.batch.parquet import IMAGE, write_parquet
from vlm_demo.tasks.batch.results import Format
from vlm_demo.tasks.batch.rows import Columns, Media, Row
from vlm_demo.tasks.batch.scores import labelled_pages
from vlm_demo.tasks.extract.schema import to_schema
from vlm_demo.tasks.resumable import Record, replacing
from vlm_demo.tasks.streams import result_of

FORMS = {  # each with its title, and the ending of its file
    "csv": ("CSV", ".zip"),
    "xlsx": ("Excel", ".zip"),
    "jsonl": ("JSONL", ".zip"),
    "parquet": ("Parquet", ".parquet"),
    "llamafactory": ("LlamaFactory", ".zip"),
}
_MOST_PAGES = 8  # of a document that is trained on whole
_PAGE_PIXELS = 4_000_000
_READ = Columns().keys


def export_dataset(
    dataset: Dataset, form: str, path: Path, planner: Planner, passwords: Mapping[str, str] = {}
) -> list[str]:
    """Gives a note of any rows that had to be left out. `passwords` go by digest."""
    export = _Export(dataset, planner, passwords)
    with replacing(path) as file:
        if form == "parquet":
            export.write_parquet(file)
        else:
            with zipfile.ZipFile(file, "w", strict_timestamps=False) as export.archive:
                export.write_training() if form == "llamafactory" else export.write_table(form)
    count = len(export.left_out)
    return [f"Left out {count:,} of the rows. {first}" for first in export.left_out[:1]]


class _Export:
    archive: zipfile.ZipFile

    def __init__(self, dataset: Dataset, planner: Planner, passwords: Mapping[str, str]) -> None:
        self._dataset, self._planner, self._passwords = dataset, planner, passwords
        self._names: dict[tuple[str, int], str] = {}  # in the zip, by file and page
        self._taken: set[str] = set()
        self.left_out: list[str] = []

    def write_table(self, form: str) -> None:
        records = self._records(lambda row: self._record(row, self._add, form != "jsonl"))
        name, table = f"{EXPORTED}.{form}", io.BytesIO()
        Format(name, _columns(records), is_flat=True).write(table, lambda: records)
        self.archive.writestr(name, table.getvalue())
        if self._dataset.fields:
            self._add_json(SCHEMA, to_schema(self._dataset.fields))

    def write_parquet(self, file: BinaryIO) -> None:
        def record_of(row: Row) -> Record:
            if any(media.is_frames for turn in row.turns for media in turn.files):
                raise InputError("Parquet cannot hold a video that is given as frames.")
            paths = {name: self._path(name) for name in row.files}
            record = self._record(row, str, is_flat=True)
            held = {key: listed(record.get(key)) for key in ("file", "video")}
            return record | {key: {n: paths[n] for n in names} for key, names in held.items()}

        records, features = self._records(record_of), dict[str, object]()
        for key in ("file", "video"):
            most = max(len(record[key]) for record in records)
            is_images = key == "file" and all(is_picture(n) for each in records for n in each[key])
            column = ("image" if is_images else key) + "s" * (most > 1)
            for record in records:
                paths = record.pop(key)
                record |= {column: paths} if most else {}
            feature = IMAGE if is_images else None
            features |= {column: [feature] if most > 1 else feature} if most else {}
        write_parquet(file, _columns(records), lambda: records, features)

    def write_training(self) -> None:
        records = self._records(self._conversation)
        used = [key for key in ("system", "images", "videos") if any(r[key] for r in records)]
        kept = [{key: record[key] for key in ("id", "conversations", *used)} for record in records]
        columns = {"messages": "conversations"} | {key: key for key in used}
        entry = {"file_name": f"{EXPORTED}.json", "formatting": "sharegpt", "columns": columns}
        self._add_json(f"{EXPORTED}.json", kept)
        self._add_json(INFO, {EXPORTED: entry})

    def _records(self, make: Callable[[Row], Record]) -> list[Record]:
        records = []
        for row in self._dataset.rows():
            try:
                if row.problem:
                    raise InputError(row.problem)
                records.append(make(row))
            except InputError as error:
                self.left_out.append(f"Row {row.id}: {error}")
        if not records:
            raise InputError(f"No row can be exported. {''.join(self.left_out[:1])}".strip())
        return records

    def _record(self, row: Row, add: Callable[[str], str], is_flat: bool) -> Record:
        held: dict[str, list] = {"image": [], "video": []}

        def mark(media: Media) -> str:
            names, kind = [add(name) for name in media.names], _kind(media)
            held[kind if row.is_placed or media.is_frames else "image"] += (
                [names] if media.is_frames else names
            )
            return f"<{kind}>" * row.is_placed

        *earlier, question = (_text(turn, mark) for turn in row.turns)
        letters = string.ascii_uppercase[: ord(max(row.options, default="@")) - ord("@")]
        optional = {
            "file": held["image"][0] if len(held["image"]) == 1 else held["image"],
            "video": held["video"],
            "question": question.rsplit("\n", len(row.options))[0],
            "options": [row.options.get(letter, "") for letter in letters],
            "answers": list(row.labels) * (len(row.labels) > 1),
            "history": [earlier[place : place + 2] for place in range(0, len(earlier), 2)],
            "system": row.system,
            "pages": [row.pages.get(name) for name in row.files] if len(row.files) > 1 else None,
        }
        optional["pages"] = row.pages and (optional["pages"] or row.pages[row.files[0]])
        record = {"id": row.id} | {key: value for key, value in optional.items() if value}
        record |= {"answer": row.labels[0]} if len(row.labels) == 1 else {}
        others = {name: v for name, v in row.others.items() if column_key(name) not in _READ}
        labels = dict(row.expected)
        if is_flat:  # where a blank cell could mean either
            cells = {each.name: labels.get(each.name, UNLABELLED) for each in self._dataset.fields}
            labels = {name: ABSENT if label is None else label for name, label in cells.items()}
        return record | labels | {name: v for name, v in others.items() if name not in record}

    def _conversation(self, row: Row) -> Record:
        if not (row.labels or row.expected):
            raise InputError("It has no label to train on.")
        held: dict[str, list] = {"image": [], "video": []}

        def mark(media: Media) -> str:
            kind, first = _kind(media), media.names[0]
            names = self._pictures(row, first) if kind == "image" else map(self._add, media.names)
            shown = [list(names)] if media.is_frames else list(names)
            held[kind] += shown
            return f"<{kind}>" * len(shown)

        texts = [_text(turn, mark) for turn in row.turns]
        if row.expected:
            wanted = ", ".join(json.dumps(name, ensure_ascii=False) for name in row.expected)
            texts[-1] += "\n" * bool(row.question)
            texts[-1] += f"Read these from the document, and answer in JSON: {wanted}."
        texts.append(text_of(dict(row.expected)) if row.expected else row.labels[0])
        turns = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]
        files = {f"{kind}s": names for kind, names in held.items()}
        return {"id": str(row.id), "conversations": turns, "system": row.system, **files}

    def _pictures(self, row: Row, name: str) -> list[str]:
        """LlamaFactory reads no PDFs, and would leave a photo on its side."""
        path, files = self._path(name), self._planner.files.apart()
        attachment = files.attach_unread(path, name, self._passwords.get(file_digest(path, name)))
        labelled = ",".join(map(str, labelled_pages(row.others))) * (len(row.files) == 1)
        if attachment.page_count > 1 and (pages := row.pages.get(name) or labelled):
            attachment = pick_pages(attachment, pages)
        elif attachment.page_count > _MOST_PAGES:
            whole = files.open(attachment, self._passwords)
            attachment = replace(attachment, pages=self._found_pages(row, whole))
        file = files.open(attachment, self._passwords)
        is_photo = re.search(r"(?i)\.(jpe?g|hei[cf])$", name)
        for page in (page for page in file.pages if (name, page) not in self._names):
            picture = file.media.picture(page, _PAGE_PIXELS)
            ending = f"-{page}" * (attachment.page_count > 1) + (".jpg" if is_photo else ".png")
            own = self._new_name(name, page, ending)
            with self.archive.open(own, "w") as entry:
                picture.save(entry, "JPEG" if is_photo else "PNG", quality=95)
        return [self._names[name, page] for page in file.pages]

    def _found_pages(self, row: Row, file: OpenFile) -> tuple[int, ...]:
        """The best page for each label, which is searched for together with what it answers."""
        given = row.expected or {row.question: row.labels[0]}
        texts = (f"{asked} {text_of(label)}" for asked, label in given.items() if label is not None)
        found = map(result_of, map(PageSearch(self._planner.documents, file, 1).find, texts))
        pages = {each.pages[0] for each in found if each.method in ("search", "named")}
        if not 0 < len(pages) <= _MOST_PAGES:
            name = file.attachment.name
            raise InputError(f"{name} is over {_MOST_PAGES} pages; name those to train on.")
        return tuple(sorted(pages))

    def _path(self, name: str) -> Path:
        return file_version(self._dataset.locate(name), name).path

    def _add(self, name: str) -> str:
        if (name, 0) not in self._names:
            path = self._path(name)
            self.archive.write(path, self._new_name(name, 0, PureWindowsPath(name).suffix))
        return self._names[name, 0]

    def _new_name(self, name: str, page: int, ending: str) -> str:
        """The same on any system, and like no other even where case does not count."""
        stem = re.sub(r'[<>:"|?*\0-\x1f]|^\.+', "_", PureWindowsPath(name).stem)
        own = PurePosixPath("files", stem + ending)
        if str(own).casefold() in self._taken:
            own = PurePosixPath("files", str(len(self._taken)), own.name)
        self._taken.add(str(own).casefold())
        return self._names.setdefault((name, page), str(own))

    def _add_json(self, name: str, value: object) -> None:
        text = json.dumps(value, ensure_ascii=False, indent=2)
        self.archive.writestr(name, text.encode(errors="replace"))


def _kind(media: Media) -> str:
    return "video" if media.is_frames or is_video(media.names[0]) else "image"


def _text(turn: Said[Media], mark: Callable[[Media], str]) -> str:
    return "".join(part if isinstance(part, str) else mark(part) for part in turn.parts)


def _columns(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(key for record in records for key in record))
