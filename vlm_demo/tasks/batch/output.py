"""The output file of a run, and the journal beside it from which a rerun continues.

Each row goes to the journal first. The output is then always the start of what the journal
spells, which tells a torn line from an edit and our file from anyone else's.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import cause_of
from vlm_demo.tasks.batch.asking import Result
from vlm_demo.tasks.batch.datasets import Locate, file_digest
from vlm_demo.tasks.batch.export import Format
from vlm_demo.tasks.resumable import Journal, Record, explained

JOURNAL_SUFFIX = ".vlm-demo"
_VERSION = 1
_REMEMBERED_FILES = 256  # many rows may ask about one large file
_AFRESH = "choose another --out, or delete this one to start again"


class OutputFile:
    """Entering it takes the file for this run alone, and mends what a kill left."""

    def __init__(
        self, path: Path, form: Format, settings: Mapping[str, str], locate: Locate
    ) -> None:
        self._name, self._path = str(path), Path(os.path.realpath(path))
        self._form, self._settings, self._locate = form, dict(settings), locate
        self._journal = Journal(Path(f"{self._path}{JOURNAL_SUFFIX}"))
        self._held = ExitStack()
        self.count = 0

    def __enter__(self) -> Self:
        with ExitStack() as held:
            try:
                if self._path.exists() and not self._path.is_file():
                    raise InputError(f"{self._name} is not a file; give --out a file's name.")
                self._path.parent.mkdir(parents=True, exist_ok=True)
                lock = self._path.with_name(f".{self._path.name}.lock")
                held.enter_context(FileLock(lock, 0))
                held.callback(_remove, lock)
            except Timeout as error:
                raise InputError(
                    f"Another run is writing {self._name}; wait for it, or choose another --out."
                ) from error
            except OSError as error:
                raise InputError(
                    f"{self._name} cannot be written ({cause_of(error)}); choose another --out."
                ) from error
            with explained(self._path):
                self._take_up()
            self._held = held.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def rows(self) -> Iterator[Record]:
        return (record["row"] for record in self._records())

    def add(self, result: Result) -> None:
        if not self.count:
            self._begin()
        digests = {name: attachment.digest for name, attachment in result.attachments.items()}
        self.count += 1
        self._journal.add(str(self.count), {"row": result.row, "files": digests})
        with explained(self._path), self._path.open("ab") as file:
            file.write(self._form.line(result.row))

    def close_empty(self) -> None:
        """A shard that was dealt no rows still leaves its file."""
        if not self.count:
            self._begin()

    def _begin(self) -> None:
        """Not until there is a row, so that a run which cannot start leaves nothing behind."""
        with explained(self._path):
            self._path.write_bytes(b"")
            self._journal.delete()
            self._journal.add("run", {"version": _VERSION, "settings": self._settings})
            self._path.write_bytes(self._form.header)

    def _records(self) -> Iterator[Record]:
        return (record for _, record in islice(self._journal, 1, None))

    def _take_up(self) -> None:
        if not self._path.exists() or not self._path.stat().st_size:
            return
        key, run = next(iter(self._journal), ("", {}))
        if key != "run":
            raise InputError(
                f"{self._name} exists, and no {Path(self._name).name}{JOURNAL_SUFFIX} beside it"
                f" says that this command wrote it; {_AFRESH}."
            )
        if run.get("version") != _VERSION:
            raise InputError(f"{self._name} was begun by a newer vlm-demo; {_AFRESH}.")
        before, now = run["settings"], self._settings
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        has_answers = any("error" not in row for row in self.rows())
        if changed and (has_answers or {"fields", "mode"} & {*changed}):
            raise InputError(
                f"{self._name} was begun with other settings"
                f" ({', '.join(changed).replace('_', '-')}); use the same ones, {_AFRESH}."
            )
        sound_bytes, sound_lines = self._compare()
        if not has_answers:
            return  # nothing is lost by trying again, and the cause may have been put right
        digest_of = lru_cache(_REMEMBERED_FILES)(lambda name: file_digest(self._locate(name), name))
        for record in self._records():
            self._check_files(record, digest_of)
            self.count += 1
        with self._path.open("r+b") as file:
            if sound_bytes < file.seek(0, os.SEEK_END):
                file.truncate(sound_bytes)
                file.seek(sound_bytes)
            file.writelines(islice(self._lines(), sound_lines, None))

    def _lines(self) -> Iterator[bytes]:
        return chain([self._form.header], map(self._form.line, self.rows()))

    def _compare(self) -> tuple[int, int]:
        """How many bytes and lines are as we wrote them. Only a torn line may follow those."""
        size = count = 0
        with self._path.open("rb") as file:
            for line in chain(self._lines(), [None]):
                if line is None or file.read(len(line)) != line:
                    break
                size, count = size + len(line), count + 1
            file.seek(size)
            rest = file.read(len(line or b"") + (1 << 20))
        if not ((line or b"").startswith(rest) or (size and b"\n" not in rest)):
            raise InputError(f"{self._name} was changed after this command wrote it; {_AFRESH}.")
        return size, count

    def _check_files(self, record: Record, digest_of: Callable[[str], str]) -> None:
        for name, digest in record["files"].items():
            now = digest
            with suppress(InputError):  # a file that is done may have been cleared away
                now = digest_of(name)
            if now != digest:
                raise InputError(f"{name} has changed since {self._name} was begun; {_AFRESH}.")


def _remove(lock: Path) -> None:
    with suppress(OSError):  # Windows refuses while it is held, and removes it on release
        lock.unlink()
