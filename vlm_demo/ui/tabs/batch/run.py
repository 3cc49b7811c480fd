"""One run on the Batch tab: the rows that are done, their scores and their downloads."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.tasks.batch.asking import Result
from vlm_demo.tasks.batch.datasets import Dataset
from vlm_demo.tasks.batch.export import format_for, with_scores
from vlm_demo.tasks.batch.options import BatchOptions, system_for_model, with_system
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.batch.runner import Pace
from vlm_demo.tasks.batch.scores import Scores
from vlm_demo.tasks.batch.uploaded import is_table
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.ui.widgets.cards import FileCard
from vlm_demo.ui.widgets.controls import Click

WINDOW = 20  # rows on the page at a time


@dataclass
class Run:
    """Keeps the files and options that it began with, so that continuing mixes nothing."""

    dataset: Dataset
    cards: dict[str, FileCard]
    options: BatchOptions
    pace: Pace
    notes: list[str]
    scores: Scores = field(default_factory=Scores)
    results: list[Result] = field(default_factory=list)
    status: str = "Starting"
    problem: str = ""
    first_shown: int = 0
    opened: int | None = None
    _scoring: threading.Lock = field(default_factory=threading.Lock)

    @property
    def has_table(self) -> bool:
        return is_table(self.dataset.name)

    @property
    def rows_left(self) -> int:
        """Failed ones too."""
        return self.pace.total - sum(result.error is None for result in self.results)

    def take_up(self) -> None:
        self.pace, self.problem = Pace(self.pace.total, self.pace.total - self.rows_left), ""

    def remaining(self, chat: ChatTask) -> Iterator[Row]:
        done, system = self.results[:], ""
        if self.dataset.is_llamafactory and not self.options.chat.system:
            system = system_for_model(chat.backend_for(self.options.model))
        for place, row in enumerate(with_system(self.dataset.rows(), system), 1):
            if place > len(done) or done[place - 1].error:
                yield replace(row, place=place, is_retry=place <= len(done))

    def apply(self, event: Status | Result | VlmDemoError) -> None:
        if isinstance(event, VlmDemoError):
            self.problem = str(event)
            return
        self.pace.note(event)
        if isinstance(event, Status):
            self.status = event.text
        elif event.source.is_retry:
            with self._scoring:
                self.results[event.source.place - 1] = event
                self.scores = Scores(self.scores.metric)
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

    def download(self, suffix: str, metric: str) -> tuple[str, str]:
        """The file's name and text."""
        stem = PurePath(self.dataset.name).stem[:40] if self.has_table else "batch"
        name, rows = f"{stem}-results.{suffix}", [result.row for result in self.results]
        is_scored = not self.options.fields and any(row["label"] for row in rows)
        form = format_for(name, self.options, is_scored)
        rows = [with_scores(row, metric) for row in rows] if is_scored else rows
        return name, b"".join([form.header, *map(form.line, rows)]).decode()

    def act(self, click: Click) -> None:
        number = int(click.value) if click.value.isdecimal() and len(click.value) < 10 else -1
        if not 0 <= number < len(self.results):
            return
        if click.name == "open":
            self.opened = None if number == self.opened else number
        elif click.name == "show":
            self.first_shown = number - number % WINDOW
