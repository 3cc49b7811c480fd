"""Converted weights, kept on disk. A copy that is stale, damaged or half-written is made again."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.progress import POLL_S, Progress

T = TypeVar("T")

_SEAL = "seal"  # written last
_KEPT_MODELS = 8


@dataclass(frozen=True)
class Conversions:
    """Of one model and adapter."""

    folder: Path
    version: str  # of all that they are made from
    progress: Progress

    @classmethod
    def of(
        cls, snapshot: Snapshot, data_dir: Path, version: str, progress: Progress
    ) -> "Conversions":
        name = hashlib.sha256(repr([part.folder for part in snapshot.parts]).encode()).hexdigest()
        return cls(data_dir / "converted" / name[:16], version, progress)

    def load(self, part: str, write: Callable[[Path], None], read: Callable[[Path], T]) -> T:
        folder = self.folder / part
        for each in (self.folder.parents[1], self.folder.parent):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._sole_user():
            self.folder.mkdir(mode=0o700, exist_ok=True)  # another process may have deleted it
            os.utime(self.folder)
            if not self._is_whole(folder):
                self._make_room()
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                try:
                    write(folder)
                    (folder / _SEAL).write_bytes(self._seal(folder))
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)  # the disk may be full of it
                    raise
            return read(folder)

    def counted(self, items: list[T], what: str) -> Iterator[T]:
        for done, item in enumerate(items):
            self.progress.check()
            self.progress.report(
                f"Converting {self.progress.name}'s {what} to 8 bits, this once:"
                f" {done / len(items):.0%}"
            )
            yield item

    def delete(self) -> None:
        _delete_unless_in_use(self.folder)

    @contextmanager
    def _sole_user(self) -> Iterator[None]:
        lock = _lock_of(self.folder)
        while not lock.is_locked:
            self.progress.check()
            with suppress(Timeout):
                lock.acquire(POLL_S)
        try:
            yield
        finally:
            lock.release()

    def _is_whole(self, folder: Path) -> bool:
        with suppress(OSError):
            return (folder / _SEAL).read_bytes() == self._seal(folder)
        return False

    def _seal(self, folder: Path) -> bytes:
        checksum = 0
        for path in sorted(set(folder.iterdir()) - {folder / _SEAL}):
            with path.open("rb") as file:
                while block := file.read(1 << 18):
                    checksum = zlib.crc32(block, checksum)
        return f"{self.version} {checksum}".encode()

    def _make_room(self) -> None:
        models = [each for each in self.folder.parent.iterdir() if each.is_dir()]
        for unused in sorted(models, key=lambda each: each.stat().st_mtime)[:-_KEPT_MODELS]:
            _delete_unless_in_use(unused)


def _delete_unless_in_use(folder: Path) -> None:
    if folder.is_dir():
        with suppress(Timeout, OSError), _lock_of(folder).acquire(0):
            shutil.rmtree(folder, ignore_errors=True)


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))
