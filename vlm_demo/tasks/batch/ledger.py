"""What a run has finished, kept so that rows can be asked again without losing their order."""

import heapq
from collections.abc import Iterator
from itertools import chain, dropwhile, groupby, islice, takewhile
from operator import itemgetter
from pathlib import Path

from vlm_demo.tasks.resumable import Journal, Record

Entry = tuple[int, Record]


class Ledger:
    """The journal of a run: each row under its place in the dataset.

    Rows are added in order. A row that is asked again comes after them, and replaces the earlier
    record when the ledger is settled. So it holds two ascending stretches at most.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._journal = path, Journal(path)

    @property
    def heading(self) -> Record | None:
        key, record = next(iter(self._journal), ("", {}))
        return record if key == "run" else None

    def begin(self, heading: Record) -> None:
        self._journal.delete()
        self._journal.add("run", heading)

    def add(self, place: int, record: Record) -> None:
        self._journal.add(str(place), record)

    def in_order(self) -> Iterator[Entry]:
        """The rows as they stood before any was asked again."""
        return (entry for is_late, entry in takewhile(lambda e: not e[0], self._entries()))

    def late(self) -> Iterator[Entry]:
        return (entry for _, entry in dropwhile(lambda e: not e[0], self._entries()))

    def current(self) -> Iterator[Entry]:
        merged = heapq.merge(self.late(), self.in_order(), key=itemgetter(0))
        return (next(same) for _, same in groupby(merged, itemgetter(0)))

    def settled(self) -> Iterator[bytes]:
        """What its file holds once late rows have taken their places."""
        rows = ((str(place), record) for place, record in self.current())
        return (Journal.line(*entry) for entry in chain(islice(self._journal, 1), rows))

    def _entries(self) -> Iterator[tuple[bool, Entry]]:
        last = 0
        for key, record in islice(self._journal, 1, None):
            yield int(key) <= last, (int(key), record)
            last = int(key)
