"""Keeps the server's uploads, previews, file store and indexes within their age and size.

Whatever open work still uses is spared.
"""

import threading
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vlm_demo.media.disk import delete_if_unused, size_of, trim
from vlm_demo.runtime import Runtime
from vlm_demo.ui.identity import GRADIOS_COPIES, HELD_FOLDERS, uploads_root
from vlm_demo.ui.visitor import KEEP_FILES_S, end_visits, files_in_use

_EVERY_S = 60
_SLACK = 0.9  # trimming goes a little further, or the next few bytes would start it again
_KEEP_EMPTY_S = 600  # a new folder is about to be written to
# Gradio adds copies under a digest, and temporary files. Anything else there is not ours.
_IN_UPLOADS = (*HELD_FOLDERS, GRADIOS_COPIES, "tmp" + "?" * 8)


class Cleanup:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._uploads = uploads_root(runtime.settings.data_dir)
        self._most = runtime.settings.limits.disk_bytes
        self._estimate = 0
        self._held = 0  # by open work
        self._lock = threading.Lock()

    @contextmanager
    def regularly(self) -> Iterator[None]:
        ended = threading.Event()

        def repeat() -> None:
            while not ended.is_set():
                self.tidy()
                ended.wait(_EVERY_S)

        threading.Thread(target=repeat, name="cleanup", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def is_full_after(self, more_bytes: int) -> bool:
        """Count bytes that are on their way to the disk, and say whether to tidy now."""
        self._estimate += more_bytes
        return self._estimate > self._most

    def has_room_for(self, upload_bytes: int) -> bool:
        """Beside the files that open work used at the last tidying."""
        return self._held + upload_bytes <= self._most * _SLACK

    def tidy(self) -> None:
        store, documents = self._runtime.files.store, self._runtime.documents
        with self._lock:
            end_visits(self._runtime)
            digests, needed = files_in_use(self._runtime)
            needed |= {copy for copy in store.copies() if copy.name in digests}
            store.prune(KEEP_FILES_S, spared=needed)
            saved = [s.history for s in self._runtime.shelves if s.lasting and s.is_used]
            documents.prune(KEEP_FILES_S, lambda d: d in digests or any(h.holds(d) for h in saved))
            uploads = list(self._prune_uploads(needed))
            indexes = documents.cache.saved() if documents.cache else []
            files = {*uploads, *store.copies(), *indexes}
            self._held = held = sum(map(size_of, files & needed))
            self._estimate = held + trim(files - needed, int(self._most * _SLACK) - held)

    def _prune_uploads(self, spared: Container[Path]) -> Iterator[Path]:
        for pattern in _IN_UPLOADS:
            for path in self._uploads.glob(pattern):
                yield from _prune(path, spared)


def _prune(path: Path, spared: Container[Path]) -> Iterator[Path]:
    """Delete what is old, and yield the files that may be left."""
    with suppress(OSError):  # a visitor's folder can go at any moment
        if path.is_symlink() or not path.is_dir():
            if path not in spared:
                delete_if_unused(path, KEEP_FILES_S)
            yield path
            return
        for child in list(path.iterdir()):
            yield from _prune(child, spared)
        if time.time() - path.stat().st_mtime > _KEEP_EMPTY_S:
            path.rmdir()  # fails unless it is empty
