"""One person's way through a run's values: the doubtful first, each to be accepted or corrected."""

import hashlib
import threading
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.batch.lines import details_of, labels_of, with_labels
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.resumable import Record
from vlm_demo.tasks.stored.datasets import ANSWER, row_key
from vlm_demo.tasks.stored.runs import StoredRun
from vlm_demo.ui.tabs.batch_session import BatchSession

WINDOW = 25  # rows on the page at a time
UNLABELLED: Any = object()  # None is a label: the document has no such value
_ANSWER = Field(ANSWER, "text")


@dataclass(frozen=True)
class Cell:
    row_id: str  # not its place, which changes when files are added to the run
    column: int
    row: Record
    field: Field
    own_label: Any  # one that was given in a review, and not in an uploaded table

    @property
    def id(self) -> str:
        return f"{self.row_id}.{self.column}"

    @property
    def document(self) -> str:
        """A table with no ids only numbers its rows."""
        own = self.row["id"]
        return own if isinstance(own, str) else ", ".join(self.row["files"]) or f"row {own}"

    @property
    def is_answer(self) -> bool:
        return self.field is _ANSWER

    @property
    def failed(self) -> bool:
        return bool(self.row.get("error"))

    @cached_property
    def detail(self) -> Record:
        """Its source and confidence. A plain answer's source is its best evidence."""
        if not self.is_answer:
            return details_of(self.row).get(self.field.name, {})
        found = {key: self.row.get(key) for key in ("confidence", "reasons")}
        if self.row.get("agree") is False:
            found = {"confidence": "low", "reasons": ["The direct answer and the summary differ."]}
        return (self.row.get("evidence") or [{}])[0] | found

    @property
    def value(self) -> Any:
        return self.row.get("predict" if self.is_answer else self.field.name)

    @property
    def label(self) -> Any:
        if self.is_answer:
            return next(iter(labels_of(self.row)), UNLABELLED)
        return self.row.get("field_labels", {}).get(self.field.name, UNLABELLED)

    @property
    def is_checked(self) -> bool:
        return self.label is not UNLABELLED

    @property
    def is_scored(self) -> bool:
        return self.is_checked and not self.failed

    @property
    def is_doubtful(self) -> bool:
        return not self.failed and self.detail.get("confidence") == "low"

    @property
    def is_right(self) -> bool:
        if self.is_answer:
            return self.row.get("score") == 100
        return self.row.get("field_scores", {}).get(self.field.name) == 100

    @property
    def shown(self) -> Any:
        """The model's value, unless a label says otherwise."""
        if self.own_label is not UNLABELLED:
            return self.own_label
        return self.label if self.is_checked and not self.is_right else self.value


class Review:
    """Hold `lock` to use it: the run's progress and the person's keys arrive on two threads."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self.lock = run, threading.RLock()
        self.fields = run.options.fields or (_ANSWER,)
        self.rows: list[list[Cell]] = []  # in the order shown
        self.first_shown = 0
        self.earlier: list[tuple[str, Any]] = []  # for Undo: a cell's id, and its label before
        self.version = 0  # counts changes of labels
        self.choices = {"step": "review"}  # and the rest of what is chosen above the results
        self.comparison: tuple[object, str] = None, ""  # what it was last drawn from, and its HTML
        self._chosen = ""
        self.is_suggested = True  # until someone turns to it, a more doubtful cell replaces it
        self._answered: dict[str, tuple[str, Record]] = {}  # by row_id, each with its key
        self._alike = Counter[str]()  # a table may give two rows one id
        self._cells: dict[str, list[Cell]] = {}
        self._labels: dict[str, Record] = {}
        self._basis: object = None

    def refresh(self, metric: str) -> Self:
        """Reads only the new rows, and scores only those whose labels have changed."""
        if self._basis != (basis := (self.run.revision, metric)):
            self._basis, self._answered, self._cells, self._alike = basis, {}, {}, Counter()
        for row in self.run.rows(len(self._answered)):
            self._alike[key := row_key(row)] += 1
            row_id = hashlib.sha256(f"{key} {self._alike[key]}".encode()).hexdigest()[:16]
            self._answered[row_id] = key, row | {"prompt": ""}
        before, self._labels = self._labels, self.run.dataset.labels()
        self.version += before != self._labels
        for row_id, (key, row) in self._answered.items():
            if row_id not in self._cells or before.get(key) != self._labels.get(key):
                own = self._labels.get(key, {})
                row = with_labels(row, own, self.run.options.fields, metric)
                self._cells[row_id] = [
                    Cell(row_id, column, row, field, own.get(field.name, UNLABELLED))
                    for column, field in enumerate(self.fields)
                ]
        # A row stays where it is once it is checked, so that nothing jumps under the reader's eye.
        self.rows = sorted(self._cells.values(), key=lambda cells: min(map(_urgency, cells)))
        if self.is_suggested or self.chosen is None:
            first = next((c for c in self.cells if not (c.is_checked or c.failed)), None)
            if (first.id if first else "") != self._chosen:
                self.choose(first)
            self.is_suggested = True
        return self

    @property
    def cells(self) -> list[Cell]:
        """In the order of review. A failed row comes up only for someone who has chosen it."""
        at = self.chosen
        cells = (c for row in self.rows for c in row if not c.failed or (at and at.row is c.row))
        return sorted(cells, key=_urgency)

    @property
    def chosen(self) -> Cell | None:
        return self.find(self._chosen)

    @property
    def about(self) -> str:
        """Changes when the chosen cell has to be drawn anew."""
        cell = self.chosen
        return f"{self.run.id} {hash(repr(cell and (cell.id, cell.failed, cell.value)))}"

    def find(self, cell_id: str) -> Cell | None:
        cells = self._cells.get(cell_id.partition(".")[0], ())
        return next((cell for cell in cells if cell.id == cell_id), None)

    def choose(self, cell: Cell | None) -> None:
        self._chosen, self.is_suggested = cell.id if cell else "", False
        if cell:
            position = [row[0].row_id for row in self.rows].index(cell.row_id)
            self.first_shown = position - position % WINDOW

    def step(self, by: int) -> None:
        if cells := self.cells:
            self.choose(cells[(self._position(cells) + by) % len(cells)])

    def next_unchecked(self) -> Cell | None:
        """Doubtful ones that have arrived meanwhile come before any other."""
        cells = self.cells
        after = self._position(cells) + 1
        left = (cell for cell in cells[after:] + cells[:after] if not cell.is_checked)
        is_in_turn = self.chosen and not self.chosen.failed
        return min(left, key=_urgency if is_in_turn else lambda _: 0, default=None)

    def label(self, cell: Cell, value: Any) -> None:
        """With UNLABELLED, it takes the label away."""
        self._store(cell, value)
        if cell.own_label != value:
            self.earlier.append((cell.id, cell.own_label))

    def undo(self) -> None:
        if not (self.earlier and (cell := self.find(self.earlier[-1][0]))):
            raise InputError("There is nothing to undo.")
        self._store(cell, self.earlier[-1][1])
        self.earlier.pop()
        self.choose(cell)

    def _store(self, cell: Cell, value: Any) -> None:
        if value is UNLABELLED:
            self.run.dataset.remove_label(cell.row, cell.field.name)
        else:
            self.run.dataset.set_label(cell.row, cell.field.name, value)

    def _position(self, cells: list[Cell]) -> int:
        return next((n for n, cell in enumerate(cells) if cell.id == self._chosen), -1)


def review_of(session: BatchSession) -> Review | None:
    """Of the run on view."""
    if (run := session.job) and not (session.view and session.view.run is run):
        session.view = Review(run)
    return session.view if run else None


def _urgency(cell: Cell) -> int:
    return 0 if cell.is_doubtful else 1 if cell.failed else 2
