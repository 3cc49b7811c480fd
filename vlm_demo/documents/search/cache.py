"""The text of indexed documents, kept on disk under the digest of each."""

import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from vlm_demo.documents.page_text import PageText

_FORMAT = 3  # raise it whenever a page would be read differently
_KEEP_S = 7 * 24 * 3600


class _Saved(BaseModel):
    format: int
    pages: dict[int, PageText]


class IndexCache:
    """Never raises: what cannot be loaded is read again, and what cannot be saved is not."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, digest: str) -> dict[int, PageText]:
        self.prune()
        path = self._folder / f"{digest}.json"
        try:
            saved = _Saved.model_validate_json(path.read_bytes())
        except (OSError, ValueError):
            return {}
        with suppress(OSError):
            os.utime(path)  # use puts off expiry
        return saved.pages if saved.format == _FORMAT else {}

    def save(self, digest: str, pages: Mapping[int, PageText]) -> None:
        with suppress(OSError, ValueError):
            contents = _Saved(format=_FORMAT, pages=dict(pages)).model_dump_json()
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(".partial", dir=self._folder)  # mode 0600
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                file.write(contents)
            Path(partial).replace(self._folder / f"{digest}.json")

    def saved(self) -> list[Path]:
        try:
            return [path for path in self._folder.iterdir() if path.suffix in (".json", ".partial")]
        except OSError:
            return []

    def prune(self, max_age_s: float = _KEEP_S) -> None:
        """Delete what has gone unused for that long. Another process may be pruning too."""
        for path in self.saved():
            with suppress(OSError):
                if time.time() - path.stat().st_mtime >= max_age_s:
                    path.unlink()
