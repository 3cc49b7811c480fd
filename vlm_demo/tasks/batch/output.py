"""A run's rows as JSONL or CSV, kept in step with the journal from which a rerun continues.

Each row goes to the journal first. The output is then always the start of what the journal spells,
which tells a torn line from an edit and our file from anyone else's. A row that is asked again
comes late in the journal, and takes its place in both files when they are settled.
"""

import codecs
import csv
import hashlib
import heapq
import io
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, dropwhile, groupby, islice, takewhile
from operator import itemgetter
from pathlib import Path

from filelock import FileLock, Timeout

from vlm_demo.core.errors import InputError
from vlm_demo.core.numbers import parse_number
from vlm_demo.media.disk import cause_of
from vlm_demo.tasks.batch.datasets import Dataset, file_digest
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.batch.runner import Result
from vlm_demo.tasks.batch.scores import row_scores
from vlm_demo.tasks.resumable import Journal, Record, explained, write_whole

_JOURNAL_SUFFIX = ".vlm-demo"
_VERSION = 1
_REMEMBERED_FILES = 256  # many rows may ask about one large file
_AFRESH = "choose another --out, or delete this one to start again"
# Also after a semicolon, a tab or a line break, where a spreadsheet set to another list separator
# would start a cell. A dash and a space there is a bullet.
_FORMULA = re.compile(r'^(?=\s*[=+\-@＝＋－＠]|[\t\r])|(?<=[;\t\r\n])(?=[ "]*(?:[=+@]|-\S))')
_Entry = tuple[int, Record]  # a row's place, and its record in the journal


class Format:
    """JSONL, or a CSV that a spreadsheet opens safely."""

    def __init__(self, name: str, options: BatchOptions, metric: str | None) -> None:
        """With a `metric`, each row has its score."""
        suffix, self.metric = Path(name).suffix.lower(), metric
        if suffix in (".xlsx", ".xls", ".ods", ".parquet"):
            raise InputError(f"{name} cannot be written; give a name that ends in .csv or .jsonl.")
        self._delimiter = {".csv": ",", ".tsv": "\t"}.get(suffix, "")
        reasoning = ("direct", "chain", "summary", "agree") if options.mode == "reason" else ()
        answers = options.fields or ("files", "question", "predict", "label", *reasoning)
        scores = ("score", *["direct_score"] * bool(reasoning)) if metric else ()
        self._columns = ("id", *answers, *scores, "error", "notes")

    def scored(self, row: Record) -> Record:
        """From 0 to 100, so that a column's mean is the run's score."""
        scores = row_scores(row, self.metric) if self.metric else None
        named = zip(("score", "direct_score"), scores or (), strict=False)
        return row | {name: round(100 * value, 2) for name, value in named if value is not None}

    def lines(self, rows: Iterable[Record]) -> Iterator[bytes]:
        if self._delimiter:
            yield codecs.BOM_UTF8 + self._cells(self._columns)  # or Excel garbles accents
        yield from map(self.line, rows)

    def line(self, row: Record) -> bytes:
        if self._delimiter:
            return self._cells(map(row.get, self._columns))
        text = json.dumps(row, ensure_ascii=False)
        # Some readers end a line at these too.
        text = re.sub("[\x85\u2028\u2029]", lambda found: json.dumps(found[0])[1:-1], text)
        return f"{text}\n".encode(errors="replace")

    def _cells(self, values: Iterable[object]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter).writerow(map(safe_cell, values))
        return text.getvalue().encode(errors="replace")


def safe_cell(value: object) -> str:
    """An apostrophe goes before anything that could be a formula. A negative number stays."""
    if isinstance(value, list):
        value = " | ".join(map(str, value))
    text = "" if value is None else str(value).replace("\0", "")
    return text if text.startswith("-") and parse_number(text) else _FORMULA.sub("'", text)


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
    ) -> None:
        self.name, self._path = str(out), Path(os.path.realpath(out))
        self._dataset, self._options = dataset, options
        is_scored = not options.fields and any(row.labels for row in dataset.rows())
        self._form = Format(out.name, options, metric if is_scored else None)
        # Digests only, since a server's address may hold a password.
        self._settings = {
            name: hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
            for name, value in settings.items()
        }
        self._journal_path = Path(f"{self._path}{_JOURNAL_SUFFIX}")
        self._journal = Journal(self._journal_path)
        self._last_place, self._is_settled = 0, True
        # Of an earlier run's rows: those that stand, those to ask again, and those not selected.
        self.kept = self.again = self.others = 0
        with explained(self._path):
            if self._path.exists() and self._path.stat().st_size:
                self._take_up(metric)

    @property
    def is_begun(self) -> bool:
        return self._last_place > 0

    def rows(self) -> Iterator[Record]:
        return (record["row"] for _, record in self._current())

    def remaining(self) -> Iterator[Row]:
        """Those never asked, those that failed, and those that the dataset now words otherwise."""
        for row, record in self._beside(self._current() if self.is_begun else ()):
            if row and not _answers(record, row):
                yield replace(row, is_retry=record is not None)

    def add(self, result: Result) -> None:
        row, line = result.source, self._form.scored(result.row)
        digests = {name: attachment.digest for name, attachment in result.attachments.items()}
        record = {"row": line, "files": digests, "context": row.context}
        if row.place <= self._last_place:
            self._add_late(row.place, record)
            return
        self._begin_or_settle()
        self._journal.add(str(row.place), record)
        self._last_place = row.place
        with explained(self._path), self._path.open("ab") as file:
            file.write(self._form.line(line))

    def settle(self) -> None:
        """Puts late rows in their places. The output goes first: a rerun knows it either way."""
        if not self._is_settled:
            with explained(self._path):
                self._is_whole()  # or an edit made meanwhile would be lost
            write_whole(self._path, self._form.lines(self.rows()))
            rows = ((str(place), record) for place, record in self._current())
            entries = chain(islice(self._journal, 1), rows)
            write_whole(self._journal_path, (Journal.line(*entry) for entry in entries))
            self._is_settled = True

    def finish(self) -> None:
        self._begin_or_settle()  # a shard that was dealt no rows still leaves its file
        if self.kept or self.others:  # which may have been scored by another metric
            for place, record in self._in_order():
                if (line := self._form.scored(record["row"])) != record["row"]:
                    self._add_late(place, record | {"row": line})
            self.settle()

    def _add_late(self, place: int, record: Record) -> None:
        self._is_settled = False
        self._journal.add(str(place), record)

    def _begin_or_settle(self) -> None:
        """It begins with its first row, so that a run which cannot start leaves nothing behind."""
        if self.is_begun:
            self.settle()
            return
        run = {"version": _VERSION, "settings": self._settings, "scored": bool(self._form.metric)}
        with explained(self._path):
            self._path.write_bytes(b"")
            self._journal.delete()
            self._journal.add("run", run)
            self._path.write_bytes(b"".join(self._form.lines([])))

    def _take_up(self, metric: str) -> None:
        key, run = next(iter(self._journal), ("", {}))
        if key != "run":
            raise InputError(
                f"{self.name} exists, and no {Path(self.name).name}{_JOURNAL_SUFFIX} beside it"
                f" says that this command wrote it; {_AFRESH}."
            )
        if run.get("version") != _VERSION:
            raise InputError(f"{self.name} was begun by a newer vlm-demo; {_AFRESH}.")
        has_answers = any("error" not in row for row in self.rows())
        self._check_settings(run["settings"], has_answers)
        fresh = self._form  # a file keeps the columns that it began with
        self._form = Format(self.name, self._options, metric if run.get("scored") else None)
        is_whole = self._is_whole()
        if not has_answers:  # nothing is lost by trying again, and the cause may have been mended
            self._form = fresh
            return
        self._count()
        self._last_place = max(place for place, _ in self._current())
        self._is_settled = is_whole and not any(is_late for is_late, _ in self._entries())
        self.settle()

    def _check_settings(self, before: Mapping[str, str], has_answers: bool) -> None:
        now = self._settings
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        if self._options.fields and "max_tokens" in changed:
            changed.remove("max_tokens")  # fields that were cut short failed, so none changes
        if has_answers and changed == ["dataset"]:  # it may be saved again, or have a row mended
            pairs = ((row, record) for row, record in self._beside(self._current()) if record)
            if all(row and ("error" in each["row"] or _answers(each, row)) for row, each in pairs):
                return
        if changed and (has_answers or {"fields", "mode"} & {*changed}):
            raise InputError(
                f"{self.name} was begun with other settings"
                f" ({', '.join(changed).replace('_', '-')}); use the same ones, {_AFRESH}."
            )

    def _count(self) -> None:
        """Also refuses an answer whose file has changed."""

        @lru_cache(_REMEMBERED_FILES)
        def has_changed(name: str, digest: str) -> bool:
            with suppress(InputError):  # a file that is done may have been cleared away
                return file_digest(self._dataset.locate(name), name) != digest
            return False

        for row, record in self._beside(self._current()):
            if record and row and _answers(record, row):
                self.kept += 1
                for name, digest in record["files"].items():
                    if has_changed(name, digest):
                        since = f"since {self.name} was begun"
                        raise InputError(f"{name} has changed {since}; {_AFRESH}.")
            elif record:
                self.again += row is not None
                self.others += row is None

    def _is_whole(self) -> bool:
        """Raises unless the output is as we wrote it, or that cut off with a torn line."""
        for entries in (self._in_order(), self._current()):
            with self._path.open("rb") as file:
                for line in chain(self._form.lines(each["row"] for _, each in entries), [b""]):
                    if (rest := file.read(len(line))) != line:
                        break
                rest += file.read(1 << 20)
            torn = rest.rstrip(b"\0")  # from a power cut
            if line.startswith(torn) or self._is_half_a_row(torn):
                return not (line or rest)
        raise InputError(f"{self.name} was changed after this command wrote it; {_AFRESH}.")

    def _is_half_a_row(self, rest: bytes) -> bool:
        """As when an output was copied a moment after its journal, in the middle of a run."""
        is_half = rest.startswith(b'{"id"') and b"\n" not in rest and b"}" not in rest
        return is_half and any(record is None for _, record in self._beside(self._current()))

    def _entries(self) -> Iterator[tuple[bool, _Entry]]:
        """Two ascending stretches at most. The first of the late rows is marked."""
        last = 0
        for key, record in islice(self._journal, 1, None):
            yield int(key) <= last, (int(key), record)
            last = int(key)

    def _in_order(self) -> Iterator[_Entry]:
        """The rows as they stood before any was asked again."""
        return (entry for _, entry in takewhile(lambda each: not each[0], self._entries()))

    def _current(self) -> Iterator[_Entry]:
        late = (entry for _, entry in dropwhile(lambda each: not each[0], self._entries()))
        merged = heapq.merge(late, self._in_order(), key=itemgetter(0))
        return (next(same) for _, same in groupby(merged, itemgetter(0)))

    def _beside(self, entries: Iterable[_Entry]) -> Iterator[tuple[Row | None, Record | None]]:
        """Each row of the dataset with its record, in order. Either may lack the other."""
        rows = ((row.place, row, None) for row in self._dataset.rows())
        records = ((place, None, record) for place, record in entries)
        for _, group in groupby(heapq.merge(rows, records, key=itemgetter(0)), itemgetter(0)):
            same = list(group)
            yield same[0][1], same[-1][2]


def _answers(record: Record | None, row: Row) -> bool:
    """Whether it holds an answer to this very row."""
    if record is None or "error" in (line := record["row"]):
        return False
    if any(line.get(key) != value for key, value in row.columns.items()):
        return False
    # Where no context was recorded, the prompt shows it.
    return record["context"] == row.context if "context" in record else row.system in line["prompt"]
