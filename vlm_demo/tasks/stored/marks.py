"""The dataset that grows as its owner marks answers in Chat and Compare."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vlm_demo.core.messages import Attachment, Keyring
from vlm_demo.history.database import explained
from vlm_demo.media.disk import partial_file
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.tasks.batch.rows import Columns, Row
from vlm_demo.tasks.resumable import Record
from vlm_demo.tasks.stored.datasets import ANSWER, Contents, StoredDataset, id_for
from vlm_demo.tasks.stored.shelf import Shelf

MARKS_TABLE = "marked-answers.jsonl"
_TITLE = "Answers marked in Chat and Compare"


class Marks:
    """Its rows are a table like any upload, written anew at each change, so that a run keeps the
    rows that it began with."""

    def __init__(self, shelf: Shelf, passwords: Keyring) -> None:
        self._shelf, self._passwords, self._owner = shelf, passwords, passwords.owner
        self._id = id_for(self._owner, "marks")

    def labels(self) -> dict[str, str]:
        labels = self._shelf.history.labels(self._owner, self._id) if self._shelf.is_used else {}
        return {json.loads(row)[0]: own[ANSWER] for row, own in labels.items() if ANSWER in own}

    def put(
        self,
        key: str,
        files: Sequence[Attachment],
        question: str,
        label: str,
        history: Iterable[tuple[str, str]] = (),
        evidence_pages: Sequence[int] = (),
    ) -> None:
        """`key` stands for the files and all the questions. `history` has the earlier ones."""
        with self._shelf.lock:
            dataset, rows = self._read()
            names, store = dict(dataset.contents.files), self._shelf.host.files.store
            row: Record = {"id": key, "files": [_name(file, names) for file in files]}
            row |= {"question": question, "history": list(map(list, history))}
            row["pages"] = [format_pages(file.pages) if file.pages else None for file in files]
            row["evidence_pages"] = list(evidence_pages)
            missing = (file for file in files if not self._shelf.history.holds(file.digest))
            new = {file.digest: store.path(file.digest, file.name) for file in missing}
            self._write(dataset, rows | {key: row}, names, new)
            dataset.set_label(_as_read(row), ANSWER, label)

    def remove(self, key: str) -> None:
        with self._shelf.lock:
            dataset, rows = self._read()
            if row := rows.pop(key, None):
                dataset.remove_label(_as_read(row), ANSWER)
                if rows:
                    self._write(dataset, rows, dataset.contents.files, {})
                else:
                    self._shelf.history.delete(self._owner, self._id)

    def _read(self) -> tuple[StoredDataset, dict[str, Record]]:
        dataset = StoredDataset(self._shelf, self._owner, self._id, Contents({}))
        if (stored := dataset.stored()) is None:
            return dataset, {}
        dataset.contents = stored
        with explained(), self._shelf.history.path(stored.files[MARKS_TABLE]).open("rb") as table:
            return dataset, {row["id"]: row for row in map(json.loads, table)}

    def _write(
        self,
        dataset: StoredDataset,
        rows: Mapping[str, Record],
        names: Mapping[str, str],
        new: Mapping[str, Path],
    ) -> None:
        text = "".join(f"{json.dumps(row)}\n" for row in rows.values()).encode()
        digest = hashlib.sha256(text).hexdigest()
        files = {name: names[name] for row in rows.values() for name in row["files"]}
        locked = dataset.contents.locked.union(self._passwords).intersection(files.values())
        dataset.contents = Contents({MARKS_TABLE: digest, **files}, locked=locked)
        with explained(), partial_file(self._shelf.history.folder(self._id)) as table:
            table.write(text)
            table.flush()
            os.fsync(table.fileno())
            dataset.save(dataset.contents, _TITLE, {**new, digest: Path(table.name)})


def _as_read(row: Record) -> Row:
    return Columns().row(row, 0, None)


def _name(file: Attachment, names: dict[str, str]) -> str:
    """Adds it to `names`. Two documents may have come under one name, or nearly."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold()))

    name = next((name for name, digest in names.items() if digest == file.digest), file.name)
    if names.get(name) != file.digest and letters(name) in map(letters, names):
        name = f"{file.digest[:8]}-{name}"
    names[name] = file.digest
    return name
