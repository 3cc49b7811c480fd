"""Carries files between the history and the working folders, where they expire."""

import hashlib
import logging
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.core.settings import Settings
from vlm_demo.history.database import HistoryError
from vlm_demo.history.store import History
from vlm_demo.media.disk import FileStore

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedFiles:
    history: History
    store: FileStore

    def locate(self, files: Iterable[Attachment]) -> dict[str, Path | None]:
        return {file.digest: self._working_copy(file) for file in files}

    def bring_back(self, owner: str, entry_id: str, files: Iterable[Attachment]) -> None:
        """A file that cannot come back is reported by whoever opens it."""
        for file in files:
            if self._working_copy(file) is None:
                with suppress(VlmDemoError):
                    if kept := self.history.file(owner, entry_id, file.digest):
                        self.store.add(kept, file.name)

    def remove_working_copy(self, digest: str) -> None:
        with suppress(InputError, OSError):
            self.store.path(digest, digest).unlink()

    def _working_copy(self, file: Attachment) -> Path | None:
        try:
            return self.store.path(file.digest, file.name)
        except InputError:
            return None


def open_saved_files(settings: Settings, store: FileStore) -> tuple[SavedFiles | None, str]:
    """The saved files, or else the reason why nothing is saved. The rest works either way."""
    if not settings.save:
        return None, "Saving is turned off on this server."
    folder = settings.data_dir / "history"
    try:
        return SavedFiles(History(folder, settings.limits), store), ""
    except HistoryError as error:
        _log.warning("Nothing will be saved. %s To start afresh, move %s away.", error, folder)
        return None, str(error)


def remove_copies(folder: Path, sizes: Mapping[str, int], spared: Container[Path] = ()) -> None:
    """Of the files whose sizes are given by digest, whatever the copies are called."""
    for path in list(folder.rglob("*")) if sizes else ():
        with suppress(OSError):
            if path not in spared and path.stat().st_size in sizes.values():
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                if digest in sizes:
                    path.unlink()
                    path.parent.rmdir()
