"""The way in: a path becomes a checked picture, PDF or video, whatever it is called."""

import re
from functools import lru_cache
from pathlib import Path

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import FileVersion, file_version, read_head
from vlm_demo.media.file import MediaFile, check_file_size
from vlm_demo.media.image import ImageFile
from vlm_demo.media.pdf.file import PdfFile
from vlm_demo.media.pdf.workers import WorkerPool

_REMEMBERED_FILES = 128
_HEAD_BYTES = 8192  # leaves room for what mail and web servers put before a PDF's header
_ACCEPTED = "JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC, AVIF, PDF, MP4, MOV, AVI or WebM"
_PICTURES = {  # by Pillow's names
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",  # with its header's length
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(....)*avi[fs]",
    "HEIF": rb"....ftyp(....)*(hei[cxms]|hev[cx]|mif1|msf1)",
}
_VIDEOS = {  # by FFmpeg's names
    "mov": rb"....(ftyp|moov|mdat)|\0...(wide|free|skip|pnot)",  # old QuickTime has no brands
    "avi": rb"RIFF....AVI ",
    "matroska": rb"\x1a\x45\xdf\xa3",
}
_PDF = {"PDF": rb"(?!PK\x03\x04).*?%PDF-\d"}  # but not a ZIP that holds one


class MediaReader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pdf_workers = WorkerPool(limits.page_seconds)
        # With the password in the key, a file that one caller unlocked stays locked to others.
        self._opened = lru_cache(_REMEMBERED_FILES)(self._open_new)

    def open(self, path: Path, name: str, password: str | None = None) -> MediaFile:
        """Check the file against the limits, or raise an InputError that calls it `name`."""
        version = file_version(path, name)
        check_file_size(name, version.size, self._limits)
        return self._opened(version, name, password or "")

    def close(self) -> None:
        """End the PDF workers and forget every password. Further use starts new workers."""
        self._opened.cache_clear()
        self._pdf_workers.close()

    def _open_new(self, version: FileVersion, name: str, password: str) -> MediaFile:
        file_format = _recognise(read_head(version.path, name, _HEAD_BYTES), name)
        if file_format in _PICTURES:
            return ImageFile(version, name, file_format, self._limits)
        if file_format in _VIDEOS:
            from vlm_demo.media.video import VideoFile  # loads FFmpeg

            return VideoFile(version.path, name, file_format, self._limits)
        return PdfFile(version, name, password, self._limits, self._pdf_workers)


def _recognise(head: bytes, name: str) -> str:
    if head[4:8] == b"ftyp":  # HEIC, AVIF and MP4 differ only in the brands of their first box
        head = head[: max(8, int.from_bytes(head[:4]))]
    for file_format, signature in (_PICTURES | _VIDEOS | _PDF).items():
        if re.match(signature, head, re.DOTALL):
            return file_format
    raise InputError(f"{name} is not in a supported format; use {_ACCEPTED}.")
