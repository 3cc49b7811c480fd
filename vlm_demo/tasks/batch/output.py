"""A run's output, kept in step with the journal from which a rerun continues.

Each row goes to the journal first. JSONL and CSV are then always the start of what the journal
spells, which tells a torn line from an edit and our file from anyone else's. Excel and Parquet are
written whole, and known by a digest in the journal. A row that is asked again comes late in the
journal, and takes its place in both files when they are settled.
"""

import hashlib
import heapq
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, dropwhile, groupby, takewhile
from operator import itemgetter
from pathlib import Path

from filelock import FileLock, Timeout

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import cause_of
from vlm_demo.tasks.batch.datasets import Dataset, file_digest
from vlm_demo.tasks.batch.lines import Marking, blank, label_habits, labels_of
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.results import Format, columns_for, first_columns
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.batch.runner import Result
from vlm_demo.tasks.resumable import Journal, Record, explained, replacing, write_whole

_JOURNAL_SUFFIX = ".vlm-demo"
_VERSION = 2
_FIRST_PROMPTS = "67c79a8faf1145d5"  # the digest that version 1 gave to the default prompts
_REMEMBERED_FILES = 256  # many rows may ask about one large file
_AFRESH = "choose another --out, or delete this one to start again"
_Entry = tuple[int, Record]  # a row's place, and its record in the journal


def origin_of(out: Path) -> Record:
    """What the journal beside an output says of its run, if there is one."""
    key, run = next(iter(Journal(Path(f"{os.path.realpath(out)}{_JOURNAL_SUFFIX}"))), ("", {}))
    return run if key == "run" else {}


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Takes an output for this run alone."""
    path = Path(os.path.realpath(out))
    lock = path.with_name(f".{path.name}.lock")
    with ExitStack() as held:
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"{out} is not a file; give --out a file's name.")
            path.parent.mkdir(parents=True, exist_ok=True)
            # The lock takes some folders that refuse new files for another process at work.
            tempfile.TemporaryFile(dir=path.parent).close()
            held.enter_context(FileLock(lock, 0))
        except Timeout as error:
            advice = "wait for it, or choose another --out"
            raise InputError(f"Another run is writing {out}; {advice}.") from error
        except OSError as error:
            cause = f"no file can be made in its folder ({cause_of(error)})"
            raise InputError(f"{out} cannot be written: {cause}; choose another --out.") from error
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses while it is held, and removes it on release
                lock.unlink()


class OutputFile:
    """For an output that is `locked`. Opening it mends what a kill left."""

    def __init__(
        self,
        out: Path,
        dataset: Dataset,
        options: BatchOptions,
        settings: Mapping[str, object],  # those that decide the answers
        metric: str,
        strict: bool = True,  # whether other settings are refused
    ) -> None:
        self.name, self._path = str(out), Path(os.path.realpath(out))
        self._dataset, self._options, self._strict = dataset, options, strict
        self._marking = Marking(options.fields, metric, label_habits(dataset.rows()))
        reasoned = {"direct_answer": ""} if options.mode == "reason" else {}
        columns = columns_for(blank(row, options.fields) | reasoned for row in dataset.rows())
        self._form = Format(out.name, columns, dataset.locate)
        self._run: Record = {
            "version": _VERSION,
            # Digests only, since a server's address may hold a password.
            "settings": {name: _digest(value) for name, value in settings.items()},
            "columns": columns,
            "about": options.about,
            "dataset": list(dataset.origin),
        }
        self._journal_path = Path(f"{self._path}{_JOURNAL_SUFFIX}")
        self._journal = Journal(self._journal_path)
        self._last_place, self._has_late, self._is_behind = 0, False, False
        # Of an earlier run's rows: those that stand, those to ask again, and those not selected.
        self.kept = self.again = self.others = 0
        with explained(self._path):
            if self._path.exists() and self._path.stat().st_size:
                self._take_up()

    @property
    def is_begun(self) -> bool:
        return self._last_place > 0

    def rows(self) -> Iterator[Record]:
        return (record["row"] for _, record in self._current())

    def remaining(self) -> Iterator[Row]:
        """Those never asked, those that failed, and those that the dataset now words otherwise."""
        for _, row, record in self._beside(self._current() if self.is_begun else ()):
            if row and not _answers(record, row):
                yield replace(row, is_retry=record is not None)

    def add(self, result: Result) -> None:
        row, line = result.source, self._marking.scored(result.row)
        digests = {name: attachment.digest for name, attachment in result.attachments.items()}
        is_late = row.place <= self._last_place
        if not self.is_begun:
            self._begin()
        elif self._has_late and not is_late:
            self.settle()
        self._has_late |= is_late
        self._is_behind |= is_late or not self._form.has_lines
        self._journal.add(str(row.place), {"row": line, "files": digests, "context": row.context()})
        self._last_place = max(row.place, self._last_place)
        if not self._is_behind:
            with explained(self._path), self._path.open("ab") as file:
                file.write(self._form.line(line))

    def settle(self) -> None:
        """Puts late rows in their places, and brings every row up to date."""
        if not self.is_begun:  # a shard that was dealt no rows still leaves its file
            self._begin()
            return
        pairs = zip(self._current(), self._restated(self._current()), strict=True)
        if self._is_behind or any(old[1]["row"] != new[1]["row"] for old, new in pairs):
            with explained(self._path):
                self._is_whole(self._form)  # or an edit made meanwhile would be lost
            self._rewrite(self._current())

    def _restated(self, entries: Iterable[_Entry]) -> Iterator[_Entry]:
        habits = Counter(habit for row in self.rows() for habit in row.get("field_habits", ()))
        for place, row, record in self._beside(entries):
            if record:
                own = row if row and _answers(record, row) else None
                line = self._marking.restated(record["row"], own, habits)
                yield place, record | {"row": line} | ({"context": own.context()} if own else {})

    def _rewrite(self, entries: Iterable[_Entry]) -> None:
        """The journal goes first, and owns to the output that it is about to replace."""
        head = [("run", self._run), ("output", {"digest": file_digest(self._path, self.name)})]
        rows = ((str(place), record) for place, record in self._restated(entries))
        write_whole(self._journal_path, (Journal.line(*entry) for entry in chain(head, rows)))
        self._write_output()
        self._has_late = self._is_behind = False

    def _write_output(self) -> None:
        with replacing(self._path) as file:
            self._form.write(file, self.rows)
            if not self._form.has_lines:
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
                self._journal.add("output", {"digest": digest.hexdigest()})

    def _begin(self) -> None:
        """It begins with its first row, so that a run which cannot start leaves nothing behind."""
        with explained(self._path):
            self._path.write_bytes(b"")
        self._journal.delete()
        self._journal.add("run", self._run)
        self._write_output()

    def _take_up(self) -> None:
        if not (run := origin_of(self._path)):
            raise InputError(
                f"{self.name} exists, and no {Path(self.name).name}{_JOURNAL_SUFFIX} beside it"
                f" says that this command wrote it; {_AFRESH}."
            )
        if run.get("version") not in range(1, _VERSION + 1):
            raise InputError(f"{self.name} was begun by a newer vlm-demo; {_AFRESH}.")
        has_answers = any("error" not in row for row in self.rows())
        has_moved = self._check_settings(run["settings"], has_answers)
        own = self._options
        first = first_columns(own.field_names, own.mode == "reason", bool(run.get("scored")))
        before = replace(self._form, columns=run.get("columns", first))
        is_whole = self._is_whole(before)
        if not has_answers:  # nothing is lost by trying again, and the cause may have been mended
            return
        if "columns" not in run:  # a file of version 1 keeps the columns that it began with
            del self._run["columns"]
            self._form, self._run["scored"] = before, run.get("scored")
            self._marking = self._marking if run.get("scored") else Marking(own.fields, None)
        entries = self._moved if has_moved else self._current
        self._count(entries())
        self._last_place = max(place for place, _ in entries())
        if not is_whole or run != self._run or any(is_late for is_late, _ in self._entries()):
            self._rewrite(entries())

    def _check_settings(self, before: Mapping[str, str], has_answers: bool) -> bool:
        """Whether the dataset has changed, and its answered rows have to be found again in it."""
        now = self._run["settings"]
        before = {"field_types": now["field_types"], **before}
        before |= {"prompts": _digest(None)} if before.get("prompts") == _FIRST_PROMPTS else {}
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        if self._options.fields and "max_tokens" in changed:
            changed.remove("max_tokens")  # fields that were cut short failed, so none changes
        has_moved = "dataset" in changed and all(place for place, _ in self._moved())
        if has_moved:  # it may be saved again, or have a row mended or added
            changed.remove("dataset")
        if changed and self._strict and (has_answers or {"fields", "mode"} & {*changed}):
            lost = (record["row"]["id"] for place, record in self._moved() if not place)
            gone = f": row {next(lost, '')} is gone, reworded or moved" * (changed == ["dataset"])
            raise InputError(
                f"{self.name} was begun with other settings"
                f" ({', '.join(changed).replace('_', '-')}){gone}; use the same ones, {_AFRESH}."
            )
        return has_moved

    def _moved(self) -> Iterator[_Entry]:
        """Each answer with the place that its row has now, or 0. Failed rows are left behind."""
        rows = self._dataset.rows()
        for _, record in self._current():
            if "error" not in record["row"]:
                yield next((row.place for row in rows if _answers(record, row)), 0), record

    def _count(self, entries: Iterable[_Entry]) -> None:
        """Also refuses an answer whose file has changed."""

        @lru_cache(_REMEMBERED_FILES)
        def has_changed(name: str, digest: str) -> bool:
            with suppress(InputError):  # a file that is done may have been cleared away
                return file_digest(self._dataset.locate(name), name) != digest
            return False

        for _, row, record in self._beside(entries):
            if record and row and _answers(record, row):
                self.kept += 1
                for name, digest in record["files"].items():
                    if has_changed(name, digest):
                        since = f"since {self.name} was begun"
                        raise InputError(f"{name} has changed {since}; {_AFRESH}.")
            elif record:
                self.again += row is not None
                self.others += row is None

    def _is_whole(self, form: Format) -> bool:
        """Raises unless the output is as we wrote it, or that cut off with a torn line."""
        for entries in (self._in_order(), self._current()) if form.has_lines else ():
            with self._path.open("rb") as file:
                for line in chain(form.lines(each["row"] for _, each in entries), [b""]):
                    if (rest := file.read(len(line))) != line:
                        break
                rest += file.read(1 << 20)
            torn = rest.rstrip(b"\0")  # from a power cut
            if line.startswith(torn) or self._is_half_a_row(torn):
                return not (line or rest)
        written = {record["digest"] for key, record in self._journal if key == "output"}
        if file_digest(self._path, self.name) in written:
            return False
        raise InputError(f"{self.name} was changed after this command wrote it; {_AFRESH}.")

    def _is_half_a_row(self, rest: bytes) -> bool:
        """As when an output was copied a moment after its journal, in the middle of a run."""
        is_half = rest.startswith(b'{"id"') and b"\n" not in rest and b"}" not in rest
        return is_half and any(record is None for *_, record in self._beside(self._current()))

    def _entries(self) -> Iterator[tuple[bool, _Entry]]:
        """Two ascending stretches at most. The first of the late rows is marked."""
        last = 0
        for key, record in self._journal:
            if key.isdecimal():
                yield int(key) <= last, (int(key), record)
                last = int(key)

    def _in_order(self) -> Iterator[_Entry]:
        """The rows as they stood before any was asked again."""
        return (entry for _, entry in takewhile(lambda each: not each[0], self._entries()))

    def _current(self) -> Iterator[_Entry]:
        late = (entry for _, entry in dropwhile(lambda each: not each[0], self._entries()))
        merged = heapq.merge(late, self._in_order(), key=itemgetter(0))
        return (next(same) for _, same in groupby(merged, itemgetter(0)))

    def _beside(self, entries: Iterable[_Entry]) -> Iterator[tuple[int, Row | None, Record | None]]:
        """Each place with the dataset's row and its record, in order. Either may be missing."""
        rows = ((row.place, row, None) for row in self._dataset.rows())
        records = ((place, None, record) for place, record in entries)
        for place, group in groupby(heapq.merge(rows, records, key=itemgetter(0)), itemgetter(0)):
            same = list(group)
            yield place, same[0][1], same[-1][2]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _answers(record: Record | None, row: Row) -> bool:
    """Whether it holds an answer to this very row, whatever its number and its labels are now."""
    if record is None or "error" in (line := record["row"]):
        return False
    is_named_alike = line["id"] == row.id or int in (type(line["id"]), type(row.id))
    if not is_named_alike or (line["question"], line["files"]) != (row.question, row.files):
        return False
    if "context" not in record:  # the prompt shows it
        return row.system in line["prompt"] and not row.pages
    return record["context"] in (row.context(), row.context(labels_of(line)))
