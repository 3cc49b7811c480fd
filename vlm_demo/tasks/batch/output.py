"""The output file of a run, kept in step with the ledger from which a rerun continues.

Each row goes to the ledger first. The output is then always the start of what the ledger spells,
which tells a torn line from an edit and our file from anyone else's.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import cause_of
from vlm_demo.tasks.batch.asking import Result
from vlm_demo.tasks.batch.datasets import Locate, file_digest
from vlm_demo.tasks.batch.export import Format, with_scores
from vlm_demo.tasks.batch.ledger import Entry, Ledger
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.batch.scores import DEFAULT_METRIC
from vlm_demo.tasks.resumable import Record, explained, write_whole

JOURNAL_SUFFIX = ".vlm-demo"
_VERSION = 1
_REMEMBERED_FILES = 256  # many rows may ask about one large file
_AFRESH = "choose another --out, or delete this one to start again"


class OutputFile:
    """Entering it takes the file for this run alone, and mends what a kill left."""

    def __init__(
        self,
        path: Path,
        form: Callable[[bool], Format],  # with scores, or without
        settings: Mapping[str, str],
        rows: Callable[[], Iterable[Row]],
        locate: Locate,
        free: Set[str] = frozenset(),  # the settings that may change
        metric: str = DEFAULT_METRIC,
        is_scored: bool = False,
    ) -> None:
        self._name, self._path = str(path), Path(os.path.realpath(path))
        self._settings, self._rows, self._locate = dict(settings), rows, locate
        self._forms = {scored: form(scored) for scored in (False, True)}
        self._metric, self._is_scored = metric, is_scored
        self._ledger = Ledger(Path(f"{self._path}{JOURNAL_SUFFIX}"))
        self._free, self._held = free, ExitStack()
        self._last_place, self._has_late_rows = 0, False
        # Of an earlier run's rows: those that stand, those to ask again, and those not selected.
        self.kept = self.again = self.others = 0

    def __enter__(self) -> Self:
        with ExitStack() as held:
            try:
                if self._path.exists() and not self._path.is_file():
                    raise InputError(f"{self._name} is not a file; give --out a file's name.")
                self._path.parent.mkdir(parents=True, exist_ok=True)
                # The lock takes some folders that refuse new files for another process at work.
                tempfile.TemporaryFile(dir=self._path.parent).close()
                lock = self._path.with_name(f".{self._path.name}.lock")
                held.enter_context(FileLock(lock, 0))
                held.callback(_remove, lock)
            except Timeout as error:
                raise InputError(
                    f"Another run is writing {self._name}; wait for it, or choose another --out."
                ) from error
            except OSError as error:
                raise InputError(
                    f"{self._name} cannot be written: no file can be made in its folder"
                    f" ({cause_of(error)}); choose another --out."
                ) from error
            with explained(self._path):
                self._take_up()
            self._held = held.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    @property
    def is_begun(self) -> bool:
        return self._last_place > 0

    @property
    def _form(self) -> Format:
        return self._forms[self._is_scored]

    def _scored(self, row: Record) -> Record:
        return with_scores(row, self._metric) if self._is_scored else row

    def rows(self) -> Iterator[Record]:
        return (record["row"] for _, record in self._ledger.current())

    def remaining(self) -> Iterator[Row]:
        """Those never asked, those that failed, and those that the dataset now words otherwise."""
        for row, record in self._beside_records() if self.is_begun else self._alone():
            if row and not (record and _answers(record, row)):
                yield replace(row, is_retry=record is not None)

    def add(self, result: Result) -> None:
        row, line = result.source, self._scored(result.row)
        if not self.is_begun:
            self._begin()
        is_late = row.place <= self._last_place
        if not is_late:
            self.settle()
        digests = {name: attachment.digest for name, attachment in result.attachments.items()}
        self._has_late_rows |= is_late
        self._ledger.add(row.place, {"row": line, "files": digests, "context": row.context})
        if not is_late:
            self._last_place = row.place
            with explained(self._path), self._path.open("ab") as file:
                file.write(self._form.line(line))

    def settle(self) -> None:
        """Puts late rows in their places. The output goes first: a rerun knows it either way."""
        if self._has_late_rows:
            with explained(self._path):
                self._compare()
            write_whole(self._path, self._lines(self._ledger.current()))
            write_whole(self._ledger.path, self._ledger.settled())
            self._has_late_rows = False

    def finish(self) -> None:
        """A shard that was dealt no rows still leaves its file."""
        if self.is_begun:
            self.settle()
        else:
            self._begin()
        if self.kept or self.others:  # which may have been scored by another metric
            for place, record in self._ledger.in_order():
                if (line := self._scored(record["row"])) != record["row"]:
                    self._has_late_rows = True
                    self._ledger.add(place, record | {"row": line})
            self.settle()

    def _begin(self) -> None:
        """Not until there is a row, so that a run which cannot start leaves nothing behind."""
        with explained(self._path):
            self._path.write_bytes(b"")
            heading = {"version": _VERSION, "settings": self._settings, "scored": self._is_scored}
            self._ledger.begin(heading)
            self._path.write_bytes(self._form.header)

    def _take_up(self) -> None:
        if not self._path.exists() or not self._path.stat().st_size:
            return
        changed = self._changed_settings()
        has_answers = any("error" not in row for row in self.rows())
        if has_answers and changed == ["dataset"] and self._has_same_answered_rows():
            changed = []  # it was saved again, or a bad row was mended
        if changed and (has_answers or {"fields", "mode"} & {*changed}):
            raise InputError(
                f"{self._name} was begun with other settings"
                f" ({', '.join(changed).replace('_', '-')}); use the same ones, {_AFRESH}."
            )
        # A file keeps the columns that it began with.
        wanted, self._is_scored = self._is_scored, bool((self._ledger.heading or {}).get("scored"))
        sound_bytes, sound_lines = self._compare()
        if not has_answers:
            self._is_scored = wanted
            return  # nothing is lost by trying again, and the cause may have been put right
        self._count()
        self._has_late_rows = any(self._ledger.late())
        if self._has_late_rows:
            self.settle()
            return
        with self._path.open("r+b") as file:
            if sound_bytes < file.seek(0, os.SEEK_END):
                file.truncate(sound_bytes)
                file.seek(sound_bytes)
            file.writelines(islice(self._lines(self._ledger.in_order()), sound_lines, None))

    def _changed_settings(self) -> list[str]:
        if (run := self._ledger.heading) is None:
            raise InputError(
                f"{self._name} exists, and no {Path(self._name).name}{JOURNAL_SUFFIX} beside it"
                f" says that this command wrote it; {_AFRESH}."
            )
        if run.get("version") != _VERSION:
            raise InputError(f"{self._name} was begun by a newer vlm-demo; {_AFRESH}.")
        before, now = run["settings"], self._settings
        fixed = (name for name in {**before, **now} if name not in self._free)
        return [name for name in fixed if before.get(name) != now.get(name)]

    def _has_same_answered_rows(self) -> bool:
        pairs = self._beside_records()
        return all(
            row and ("error" in record["row"] or _answers(record, row))
            for row, record in pairs
            if record
        )

    def _count(self) -> None:
        """Also refuses an answer whose file has changed."""
        digest_of = lru_cache(_REMEMBERED_FILES)(lambda name: file_digest(self._locate(name), name))
        for row, record in self._beside_records():
            if record and row and _answers(record, row):
                self._check_files(record, digest_of)
                self.kept += 1
            elif record:
                self.again += row is not None
                self.others += row is None
        self._last_place = max(place for place, _ in self._ledger.current())

    def _alone(self) -> Iterator[tuple[Row | None, Record | None]]:
        return ((row, None) for row in self._rows())

    def _beside_records(self) -> Iterator[tuple[Row | None, Record | None]]:
        """Each row with its record, in order. Either may lack the other."""
        records = self._ledger.current()
        place, record = next(records, (0, None))
        for row in self._rows():
            while record and place < row.place:
                yield None, record
                place, record = next(records, (0, None))
            yield row, record if place == row.place else None
            if place == row.place:
                place, record = next(records, (0, None))
        if record:
            yield None, record
            yield from ((None, record) for _, record in records)

    def _lines(self, entries: Iterable[Entry]) -> Iterator[bytes]:
        return chain([self._form.header], (self._form.line(each["row"]) for _, each in entries))

    def _compare(self) -> tuple[int, int]:
        """How many bytes and lines are as we wrote them. Only a torn line may follow those."""
        for entries in (self._ledger.in_order(), self._ledger.current()):
            size = count = 0
            with self._path.open("rb") as file:
                for line in chain(self._lines(entries), [None]):
                    if line is None or file.read(len(line)) != line:
                        break
                    size, count = size + len(line), count + 1
                file.seek(size)
                rest = file.read(len(line or b"") + (1 << 20)).rstrip(b"\0")  # from a power cut
            if (line or b"").startswith(rest) or self._is_half_a_row(rest):
                return size, count
        raise InputError(f"{self._name} was changed after this command wrote it; {_AFRESH}.")

    def _is_half_a_row(self, rest: bytes) -> bool:
        """As when an output was copied a moment after its ledger, in the middle of a run."""
        is_half = rest.startswith(b'{"id"') and b"\n" not in rest and b"}" not in rest
        return is_half and any(record is None for _, record in self._beside_records())

    def _check_files(self, record: Record, digest_of: Callable[[str], str]) -> None:
        for name, digest in record["files"].items():
            now = digest
            with suppress(InputError):  # a file that is done may have been cleared away
                now = digest_of(name)
            if now != digest:
                raise InputError(f"{name} has changed since {self._name} was begun; {_AFRESH}.")


def _answers(record: Record, row: Row) -> bool:
    """Whether it holds an answer to this very row."""
    line = record["row"]
    if "error" in line or any(line.get(key) != value for key, value in row.columns.items()):
        return False
    # Where no context was recorded, the prompt shows it.
    return record["context"] == row.context if "context" in record else row.system in line["prompt"]


def _remove(lock: Path) -> None:
    with suppress(OSError):  # Windows refuses while it is held, and removes it on release
        lock.unlink()
