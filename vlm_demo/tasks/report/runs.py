"""A run's output file, with what lies beside it: its journal, its documents, later labels."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.prompt.files import Files
from vlm_demo.tasks.batch.cells import listed
from vlm_demo.tasks.batch.datasets import Locate, unreadable_label
from vlm_demo.tasks.batch.finding import open_dataset
from vlm_demo.tasks.batch.labels import read_labels
from vlm_demo.tasks.batch.lines import Marking, details_of, label_habits, own, repeated
from vlm_demo.tasks.batch.output import origin_of
from vlm_demo.tasks.batch.results import read_rows
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.report.comparison import Run
from vlm_demo.tasks.report.crops import cropper
from vlm_demo.tasks.resumable import Record


@dataclass
class RunReader:
    files: Files
    password: str | None = None
    dataset: str | None = None  # where the documents are, if not where the journal says
    labels: Path | None = None
    fields: Sequence[Field] = ()  # for those labels; otherwise the run's own
    notes: list[str] = field(default_factory=list)

    def read(self, path: Path) -> Run:
        rows, origin = [row | {"prompt": ""} for row in read_rows(path)], origin_of(path)
        if not rows:
            raise InputError(f"{path} has no rows.")
        if self.labels:
            rows = self._relabelled(rows, self.labels)
        about = origin.get("about") or own(rows[0], "model") or ""
        first = next((name for row in rows if not row.get("error") for name in row["files"]), "")
        locate = first and self._documents(path, origin.get("dataset", ()), first)
        crop = cropper(self.files, locate, self.password) if locate else None
        return Run(str(path), rows, about, crop)

    def _relabelled(self, rows: list[Record], labels: Path) -> list[Record]:
        names = dict.fromkeys(name for row in rows for name in details_of(row))
        fields = self.fields or [_field(name, [row.get(name) for row in rows]) for name in names]
        by_file = read_labels(labels, fields, (n for row in rows for n in row["files"]), self.notes)
        self.notes += islice(
            filter(None, (unreadable_label(r, fields) for r in by_file.values())), 1
        )
        marking = Marking(fields, None, label_habits(by_file.values()))
        for row in rows:
            if found := next(filter(None, map(by_file.get, row["files"])), None):
                given = repeated(found, fields).items()
                row |= {k: v for k, v in given if v and k not in ("id", "files", "question")}
        return [marking.scored(row) for row in rows]

    def _documents(self, path: Path, origin: Sequence[str], first: str) -> Locate | None:
        """From the first of the likely places that has the run's first file."""
        places = [[self.dataset]] if self.dataset else [origin, [str(path)], ["./"]]
        for given, *folder in filter(None, places):
            with suppress(InputError):
                locate: Locate = Path(given).joinpath
                if folder or not Path(given).is_dir():
                    home = Path(folder[0]) if folder else None
                    dataset = open_dataset(given, home, "", limits=self.files.limits)
                    deque(dataset.rows(), 0)  # which takes out the pictures that it embeds
                    locate = dataset.locate
                if locate(first).is_file():
                    return locate
        self.notes.append(f"{first} was not found, so there are no crops; give --dataset.")
        return None


def _field(name: str, values: Sequence[Any]) -> Field:
    """With the types that only a run's values show. Dates and amounts need none to be compared."""
    given = [value for value in values if value is not None]
    if given and all(str(value) in ("True", "False") for value in given):
        return Field(name, "boolean")
    if not given or any(listed(value) == [value] for value in given):
        return Field(name)
    rows = [row if isinstance(row, dict) else {"": row} for v in given for row in listed(v)]
    keys = dict.fromkeys(key for row in rows for key in row)
    return Field(name, "table", columns=tuple(_field(k, [r.get(k) for r in rows]) for k in keys))
