"""Recognising a file from its first bytes, whatever it is called."""

import re
from enum import Enum, auto

from vlm_demo.core.errors import InputError

ACCEPTED_FORMATS = "JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC, AVIF, PDF, MP4, MOV, AVI or WebM"
HEAD_BYTES = 8192  # leaves room for what mail and web servers put before a PDF's header


class Format(Enum):
    JPEG = auto()
    PNG = auto()
    WEBP = auto()
    GIF = auto()
    BMP = auto()
    TIFF = auto()
    HEIF = auto()
    AVIF = auto()
    PDF = auto()
    MP4 = auto()  # MOV too
    AVI = auto()
    WEBM = auto()


_SIGNATURES = {
    Format.JPEG: rb"\xff\xd8\xff",
    Format.PNG: rb"\x89PNG\r\n\x1a\n",
    Format.WEBP: rb"RIFF....WEBP",
    Format.GIF: rb"GIF8[79]a",
    Format.BMP: rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",  # with its header's length
    Format.TIFF: rb"II[*+]\0|MM\0[*+]",
    Format.MP4: rb"....(moov|mdat)|\0...(wide|free|skip|pnot)",  # old QuickTime has no brands
    Format.AVI: rb"RIFF....AVI ",
    Format.WEBM: rb"\x1a\x45\xdf\xa3",
    Format.PDF: rb"(?!PK\x03\x04).*?%PDF-\d",  # but not a ZIP that holds one
}
_AVIF_BRANDS = {b"avif", b"avis"}
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}


def recognise(head: bytes, name: str) -> Format:
    if head[4:8] == b"ftyp":
        return _by_brand(head)
    for file_format, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return file_format
    raise InputError(f"{name} is not in a supported format; use {ACCEPTED_FORMATS}.")


def _by_brand(head: bytes) -> Format:
    """HEIC, AVIF, MP4 and MOV share one container, and differ in the brands of its first box."""
    box = head[: int.from_bytes(head[:4])]
    brands = {box[start : start + 4] for start in range(8, len(box), 4)}
    if brands & _AVIF_BRANDS:
        return Format.AVIF
    return Format.HEIF if brands & _HEIF_BRANDS else Format.MP4
