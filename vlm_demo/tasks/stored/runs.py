"""A batch run made in the page: the command's own output and journal, in its entry's folder."""

import json
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Keyring
from vlm_demo.tasks.batch.datasets import Dataset
from vlm_demo.tasks.batch.lines import with_labels
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.scores import DEFAULT_METRIC
from vlm_demo.tasks.pace import Pace
from vlm_demo.tasks.resumable import Journal, Record
from vlm_demo.tasks.saving import read_settings, settings_json
from vlm_demo.tasks.stored.datasets import Contents, StoredDataset, row_key
from vlm_demo.tasks.stored.inheriting import inherit_labels
from vlm_demo.tasks.stored.job import UNPACKED, Job
from vlm_demo.tasks.stored.shelf import Shelf
from vlm_demo.tasks.streams import Action

_ROWS_AT_ONCE = 4  # other visitors share the model
_OPTIONS = ("model", "mode", "instruction", "summary_model")


class StoredRun(Job):
    """Keeps the files and options that it began with, so that continuing mixes nothing."""

    kind = "batch"

    def __init__(self, shelf: Shelf, owner: str, entry_id: str, body: Mapping[str, Any]) -> None:
        super().__init__(shelf, owner, entry_id, body)
        self._body, contents = dict(body), Contents.read(body)
        self.dataset = StoredDataset(shelf, owner, body["dataset"], contents)
        self.notes: list[str] = body["notes"]
        self.total: int = body["total"]
        self.options = BatchOptions(
            **{name: body[name] for name in _OPTIONS},
            chat=read_settings(body["settings"]),
            fields=contents.fields,
            prompts=shelf.host.prompts,
        )
        self.path = self.folder / "rows.jsonl"
        self.revision = 0  # changes whenever rows that were written may have been replaced
        self._pace: Pace | None = None
        self._tallied = (-1, 0, 0)

    @classmethod
    def begin(
        cls,
        shelf: Shelf,
        dataset: StoredDataset,
        paths: Mapping[str, Path],
        options: BatchOptions,
        passwords: Keyring,
        notes: list[str],
    ) -> Self:
        """`paths` says by digest where the dataset's files lie now."""
        contents = dataset.contents
        rows = contents.open(paths.__getitem__, shelf.host.settings.limits)
        notes = notes + inherit_labels(shelf, passwords.owner, dataset, rows, paths)
        # Marked answers are not in their table. Notes on fields' labels would go stale in review.
        total, found = (rows if contents.fields else dataset.with_labels(rows)).survey()
        body = contents.as_json() | {name: getattr(options, name) for name in _OPTIONS}
        body |= {"dataset": dataset.id, "settings": settings_json(options.chat)}
        body |= {"total": total, "notes": notes + found}
        title = f"{dataset.title} · {options.model}" + " · reason" * (options.mode == "reason")
        run = shelf.new_job(cls, passwords.owner, title, body, paths)
        run.start(passwords)
        return run

    @property
    def has_table(self) -> bool:
        with suppress(VlmDemoError):  # a lost file must not hide the answers
            return bool(self._rows_to_ask.sources)
        return True

    @property
    def names(self) -> set[str]:
        """Of its uploads, and of the documents that its rows have taken from them."""
        return {*self.dataset.contents.files, *(n for row in self.rows() for n in row["files"])}

    @property
    def pace(self) -> Pace:
        return self._pace or Pace(self.total, self._tally()[0])

    @property
    def rows_left(self) -> int:
        """Failed ones too."""
        written, failed = self._tally()
        return self.total - written + failed

    def rows(self, start: int = 0) -> Iterator[Record]:
        """As answered. A line that is being written, or that a kill has torn, is not one yet."""
        with suppress(FileNotFoundError, ValueError), self.path.open("rb") as file:
            for line in islice(file, start, None):
                if line.endswith(b"\n"):
                    yield json.loads(line)

    def scored_rows(self, metric: str = DEFAULT_METRIC) -> Iterator[Record]:
        """Against its dataset's labels as they are now."""
        labels, fields = self.dataset.labels(), self.options.fields
        for row in self.rows():
            yield with_labels(row, labels.get(row_key(row), {}), fields, metric)

    def failed_files(self) -> set[str]:
        """The names of those that only failed rows have, which may therefore be replaced."""
        failed, answered = set[str](), set[str]()
        for row in self.rows():
            (failed if row.get("error") else answered).update(row["files"])
        return failed - answered

    def locate(self, name: str) -> Path:
        return self._rows_to_ask.locate(name)

    def take_up(self, contents: Contents, paths: Mapping[str, Path], passwords: Keyring) -> None:
        """`contents` has its files, and any that were missing, damaged or added since."""
        self.check_startable()
        self._check_offered(self.options.models)
        if contents != self.dataset.contents:
            total, _ = contents.open(paths.__getitem__, self.shelf.host.settings.limits).survey()
            body = self._body | contents.as_json() | {"total": total}
            self._save(body, paths)
            self._body, self.total, self.dataset.contents = body, total, contents
            vars(self).pop("_rows_to_ask", None)
        self.start(passwords)

    @cached_property
    def _rows_to_ask(self) -> Dataset:
        return self.dataset.contents.open(self.shelf.history.path, self.shelf.host.settings.limits)

    def _tally(self) -> tuple[int, int]:
        """The rows written, and those of them that failed."""
        if self._tallied[0] != (revision := self.revision) or self._pace:
            failures = Counter(bool(row.get("error")) for row in self.rows())
            self._tallied = revision, failures.total(), failures[True]
        return self._tallied[1:]

    def _work(self, action: Action) -> Generator[Status | bool, None, None]:
        self._check_offered(self.options.models)
        host, history = self.shelf.host, self.shelf.history
        passwords = {history.path(digest): word for digest, word in self._passwords.items()}
        options, own = replace(self.options, passwords=passwords), self.dataset.contents.files
        unpacked, known, was_retry = Journal(self.folder / UNPACKED), set(own.values()), False
        try:
            with (
                host.batch.open(self._rows_to_ask, options, self.path, strict=False) as run,
                closing(run.advance(action, _ROWS_AT_ONCE)) as events,
            ):
                self._pace = run.pace
                self.revision += 1
                for event in events:
                    if isinstance(event, Status):
                        yield event
                        continue
                    for digest in {file.digest for file in event.attachments.values()} - known:
                        unpacked.add(digest, {})
                    self.revision += was_retry and not event.source.is_retry
                    was_retry = event.source.is_retry
                    yield event.error is None
        finally:
            self._pace = None
            self.revision += 1
