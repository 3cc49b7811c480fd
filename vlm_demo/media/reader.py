"""The way in: a path becomes a checked picture, PDF or video."""

import threading
from pathlib import Path

from cachetools import LRUCache

from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import FileVersion, file_version, open_binary, read_chunk
from vlm_demo.media.file import MediaFile
from vlm_demo.media.formats import HEAD_BYTES, Format, recognise
from vlm_demo.media.images.file import ImageFile
from vlm_demo.media.pdf.file import PdfFile
from vlm_demo.media.pdf.pool import WorkerPool
from vlm_demo.media.refusals import check_file_size

_REMEMBERED_FILES = 128


class MediaReader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pdf_workers = WorkerPool(limits.page_seconds)
        self._lock = threading.Lock()
        self._opened: LRUCache[tuple[FileVersion, str, str], MediaFile] = LRUCache(
            _REMEMBERED_FILES
        )

    def open(self, path: Path, name: str, password: str | None = None) -> MediaFile:
        """Check the file against the limits, or raise an InputError that calls it `name`."""
        version = file_version(path, name)
        check_file_size(name, version.size, self._limits)
        # With the password in the key, a file that one caller unlocked stays locked to others.
        key = (version, name, password or "")
        with self._lock:
            file = self._opened.get(key)
        if file is None:
            file = self._open_new(*key)
            with self._lock:
                self._opened[key] = file
        return file

    def close(self) -> None:
        """End the PDF workers and forget every password. Further use starts new workers."""
        with self._lock:
            self._opened.clear()
        self._pdf_workers.close()

    def _open_new(self, version: FileVersion, name: str, password: str) -> MediaFile:
        with open_binary(version.path, name) as file:
            file_format = recognise(read_chunk(file, HEAD_BYTES, name), name)
        if file_format is Format.PDF:
            return PdfFile(version, name, password, self._limits, self._pdf_workers)
        if file_format in (Format.MP4, Format.AVI, Format.WEBM):
            from vlm_demo.media.video.file import VideoFile  # loads FFmpeg

            return VideoFile(version.path, name, file_format, self._limits)
        return ImageFile(version, name, file_format, self._limits)
