"""One visitor's uploads on the Batch tab, and the runs made of them."""

import filecmp
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.batch.datasets import Dataset
from vlm_demo.tasks.batch.finding import (
    MOST_ROWS,
    is_table,
    open_dataset,
    unnamed,
    uploaded_dataset,
)
from vlm_demo.tasks.batch.lines import Marking
from vlm_demo.tasks.batch.options import BatchOptions, system_for_model
from vlm_demo.tasks.batch.results import Format, columns_for
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.batch.runner import Result
from vlm_demo.tasks.batch.scores import DEFAULT_METRIC, Scores
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.pace import Pace
from vlm_demo.ui.job_tab import JobSession
from vlm_demo.ui.widgets.controls import Click
from vlm_demo.ui.widgets.tray import FileCard

WINDOW = 20  # rows on the page at a time
_EARLIER_RUNS = 5
Links = list[tuple[str, str, str]]  # each download's address, name and kind


@dataclass
class BatchRun:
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

    def remaining(self, chat: ChatTask) -> Iterator[Row]:
        done = self.results[:]
        if self.dataset.is_llamafactory and not self.options.chat.system:
            self.dataset.system = system_for_model(chat.backend_for(self.options.model))
        for row in self.dataset.rows():
            if row.place > len(done) or done[row.place - 1].error:
                yield replace(row, is_retry=row.place <= len(done))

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
        scored = map(Marking(self.options.fields, metric).scored, rows)
        return name, b"".join(Format(name, columns_for(rows)).lines(scored)).decode()


class BatchSession(JobSession):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.uploads: dict[str, FileCard] = {}  # by name; each is opened when a row needs it
        self.latest: BatchRun | None = None
        self.earlier: list[tuple[str, Links]] = []  # the runs that it replaced, newest first
        self.metric = DEFAULT_METRIC
        self._with_table: set[str] = set()  # the ids of the cards with which a table first ran
        self._unlocked: dict[Path, str] = {}

    @property
    def is_begun(self) -> bool:
        return bool(self.latest and self.latest.results)

    @property
    def resume_label(self) -> str:
        if not ((run := self.latest) and run.rows_left):
            return ""
        return "Retry failed rows" if len(run.results) == run.pace.total else "Continue"

    @property
    def _cards(self) -> list[FileCard]:
        return [*self.uploads.values(), *(self.latest.cards.values() if self.latest else ())]

    def digests(self) -> set[str]:
        results = self.latest.results[:] if self.latest else []
        used = [file for result in results for file in result.attachments.values()]
        opened = [card.attachment for card in self._cards if card.attachment]
        return {file.digest for file in used + opened}

    def uploads_in_use(self) -> set[Path]:
        return {card.upload for card in self._cards if card.attachment is None}

    def add(self, uploads: Sequence[str], example: bool = False) -> None:
        self.uploads = {name: card for name, card in self.uploads.items() if not card.example}
        cards = (FileCard(Path(upload), example=example) for upload in uploads)
        if problems := list(dict.fromkeys(filter(None, map(self._keep, cards)))):
            raise InputError(" ".join(problems[:5]))

    def _keep(self, card: FileCard) -> str:
        """Or else says why not. A table, or a file that could not be read, may be replaced."""
        held = self.uploads.get(card.name)
        if card.size_in_browser():
            return self.tray.open(card).problem
        stays = held and held.upload.exists() and not (is_table(card.name) or held.problem)
        if held and stays and not filecmp.cmp(held.upload, card.upload, shallow=False):
            return f"Another {card.name} is already here; remove or rename one."
        if not held and len(self.uploads) >= MOST_ROWS:
            return f"The page takes at most {MOST_ROWS:,} files."
        if card.name.lower().endswith(".pdf"):  # now, in case it needs a password
            self.tray.open(card)
        self.uploads[card.name] = card
        return ""

    def add_example(self, file: Path) -> None:
        """An example's table brings along the files that it names."""
        paths = [file]
        if is_table(file.name):
            dataset = open_dataset(str(file), None, "")
            paths += [dataset.locate(name) for row in dataset.rows() for name in row.files]
        self.add([str(path) for path in paths if path.is_file()], example=True)

    def act(self, click: Click) -> None:
        """A password is tried on every locked one."""
        cards = list(self.uploads.values())
        if click.name == "remove":
            self.uploads = {card.name: card for card in cards if card.id != click.id}
        elif click.name == "unlock":
            for card in (card for card in cards if card.locked):
                problem = card.problem
                if self.tray.open(card, click.value).locked and card.id != click.id:
                    card.problem = problem

    def start(self, question: str, options: BatchOptions) -> None:
        """An earlier run stays until the new one is known to be possible."""
        self.runtime.chat.check(question + options.instruction or "-", options.chat)
        cards, asked = dict(self.uploads), question or ("" if options.fields else None)
        dataset, notes = self._dataset(cards, asked), []
        if is_table(dataset.name):
            others = unnamed(dataset, (name for name in cards if not is_table(name)))
            later = {name: cards[name] for name in others if cards[name].id not in self._with_table}
            if later and asked is not None and cards[dataset.name].id in self._with_table:
                notes.append(f"Only the files added after {dataset.name} was run are read.")
                cards, dataset = later, self._dataset(later, asked)
            elif others:
                more = f" or {len(others) - 1:,} more" if len(others) > 1 else ""
                notes.append(f"No row names {others[0]}{more}. Remove the table to ask about them.")
        total, found = dataset.survey()
        if is_table(dataset.name) and cards[dataset.name].id not in self._with_table:
            self._with_table = {card.id for card in cards.values()}
        if self.latest and self.latest.results:
            title = f"{self.latest.dataset.name}, {self.latest.pace.count}"
            self.earlier = [(title, self.links(self.latest)), *self.earlier][:_EARLIER_RUNS]
        options = replace(options, passwords=self._unlocked)
        self.latest = BatchRun(dataset, cards, options, Pace(total), notes + found)

    def take_up(self) -> None:
        """Rows that failed may have their files by now."""
        if run := self.latest:
            supplied = {
                name: card
                for name, card in self.uploads.items()
                if not is_table(name) and (run.has_table or name in run.cards)
            }
            run.cards = run.cards | supplied
            run.dataset = self._dataset(run.cards, run.dataset.question)
            run.pace, run.problem = Pace(run.pace.total, run.pace.total - run.rows_left), ""

    def turn_to(self, click: Click) -> None:
        run, number = self.latest, click.number
        if run and number is not None and number < len(run.results):
            if click.name == "open":
                run.opened = None if number == run.opened else number
            elif click.name == "show":
                run.first_shown = number - number % WINDOW

    def links(self, run: BatchRun) -> Links:
        links = []
        for kind in ("JSONL", "CSV") if run.results else ():
            name, text = run.download(kind.lower(), self.metric)
            if url := self.previews.download_url(name, text):
                links.append((url, name, kind))
        return links

    def _dataset(self, cards: Mapping[str, FileCard], question: str | None) -> Dataset:
        return uploaded_dataset(
            {name: card.upload for name, card in cards.items() if is_table(name)},
            {name: partial(self._path, card) for name, card in cards.items() if not is_table(name)},
            question,
        )

    def _path(self, card: FileCard) -> Path:
        if card.attachment is None:
            opened = self.tray.open(FileCard(card.upload))  # two rows may want the file at once
            card.locked, card.problem = opened.locked, opened.problem
            if opened.attachment is None:
                raise InputError(opened.problem + " Enter it under Files." * opened.locked)
            card.attachment = opened.attachment
        path = self.runtime.files.store.path(card.attachment.digest, card.name)
        if password := self.passwords.get(card.attachment.digest):
            self._unlocked[path] = password
        return path

    def settle(self) -> None:
        if self.latest:
            self.latest.status = ""

    def reloaded(self) -> None:
        self.metric = DEFAULT_METRIC

    def clear(self) -> None:
        super().clear()
        self.uploads, self.latest, self.earlier = {}, None, []
