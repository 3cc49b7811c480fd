"""One visitor's uploads on the Batch tab, and the rows that are done."""

import filecmp
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.batch.asking import Result
from vlm_demo.tasks.batch.datasets import Dataset, Selection, survey
from vlm_demo.tasks.batch.on_disk import open_dataset
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.runner import Pace
from vlm_demo.tasks.batch.scores import DEFAULT_METRIC, Scores
from vlm_demo.tasks.batch.uploaded import MOST_ROWS, is_table, uploaded_dataset
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.controls import Action
from vlm_demo.ui.job_tab import Job

WINDOW = 20  # rows on the page at a time
_STAND_IN = b"vlm-demo: not uploaded"


@dataclass
class Run:
    """Keeps the files and options that it began with, so that continuing mixes nothing."""

    dataset: Dataset
    options: BatchOptions
    pace: Pace
    scores: Scores
    notes: list[str]
    results: list[Result] = field(default_factory=list)
    status: str = "Starting"
    problem: str = ""
    first_shown: int = 0
    opened: int | None = None
    _scoring: threading.Lock = field(default_factory=threading.Lock)

    @property
    def rows_left(self) -> int:
        return self.pace.total - len(self.results)

    def take_up(self) -> None:
        self.pace, self.problem = Pace(self.pace.total, len(self.results)), ""

    def apply(self, event: Status | Result | VlmDemoError) -> None:
        if isinstance(event, VlmDemoError):
            self.problem = str(event)
            return
        self.pace.note(event)
        if isinstance(event, Status):
            self.status = event.text
        else:
            self.results.append(event)

    def report(self, metric: str) -> dict:
        """Scores only what is new, unless the metric has changed."""
        with self._scoring:
            if metric != self.scores.metric:
                self.scores = Scores(metric)
            for result in self.results[self.scores.rows :]:
                self.scores.add(result.row)
            return self.scores.report()

    def act(self, action: Action) -> None:
        number = int(action.value) if action.value.isdecimal() and len(action.value) < 10 else -1
        if not 0 <= number < len(self.results):
            return
        if action.name == "open":
            self.opened = None if number == self.opened else number
        elif action.name == "show":
            self.first_shown = number - number % WINDOW


class BatchSession(Job):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.tray.indexes = None
        self.uploads: dict[str, FileCard] = {}  # by name; each is opened when a row needs it
        self.latest: Run | None = None
        self.metric = DEFAULT_METRIC

    @property
    def is_begun(self) -> bool:
        return bool(self.latest and self.latest.results)

    @property
    def has_more(self) -> bool:
        return bool(self.latest and self.latest.rows_left)

    def digests(self) -> set[str]:
        results = self.latest.results[:] if self.latest else []
        used = [file for result in results for file in result.attachments.values()]
        opened = [card.attachment for card in list(self.uploads.values()) if card.attachment]
        return {file.digest for file in used + opened}

    def add(self, uploads: Sequence[str]) -> None:
        problems = []
        for card in (FileCard(Path(upload)) for upload in uploads):
            held = self.uploads.get(card.name)
            with card.upload.open("rb") as file:
                is_too_large = file.read(len(_STAND_IN)) == _STAND_IN
            if is_too_large:
                card.open(self.runtime.files, self.passwords)
                problems.append(card.problem)
            elif held and not is_table(card.name) and _differ(held.upload, card.upload):
                problems.append(f"Another {card.name} is already here; remove or rename one.")
            elif not held and len(self.uploads) >= MOST_ROWS:
                problems.append(f"The page takes at most {MOST_ROWS:,} files.")
            else:
                self.uploads[card.name] = card
        if problems:
            raise InputError(" ".join(list(dict.fromkeys(problems))[:5]))

    def add_example(self, file: Path) -> None:
        """An example's table brings along the files that it names."""
        paths = [file]
        if is_table(file.name):
            dataset = open_dataset(str(file), None, "")
            paths += [dataset.locate(name) for row in dataset.rows() for name in row.files]
        self.add([str(path) for path in paths if path.is_file()])

    def remove(self, card_id: str) -> None:
        self.uploads = {name: card for name, card in self.uploads.items() if card.id != card_id}

    def start(self, question: str, options: BatchOptions) -> None:
        """An earlier run stays until the new one is known to be possible."""
        self.runtime.chat.check(question + options.addition or "-", options.chat)
        cards = dict(self.uploads)
        dataset = uploaded_dataset(
            {name: card.upload for name, card in cards.items() if is_table(name)},
            {name: partial(self._path, card) for name, card in cards.items() if not is_table(name)},
            question or ("" if options.fields else None),
        )
        total, notes = survey(dataset, Selection())
        self.latest = Run(dataset, options, Pace(total), Scores(self.metric), notes)

    def _path(self, card: FileCard) -> Path:
        if card.attachment is None:
            opened = FileCard(card.upload)  # two rows may want the file at once
            opened.open(self.runtime.files, self.passwords)
            if opened.attachment is None:
                raise InputError(opened.problem)
            card.attachment = opened.attachment
        return self.runtime.files.store.path(card.attachment.digest, card.name)

    def settle(self) -> None:
        if self.latest:
            self.latest.status = ""

    def reloaded(self) -> None:
        self.metric = DEFAULT_METRIC

    def clear(self) -> None:
        super().clear()
        self.uploads, self.latest = {}, None


def _differ(first: Path, second: Path) -> bool:
    return first.exists() and not filecmp.cmp(first, second, shallow=False)
