"""Opening a table of any size as text, whichever program saved it."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import file_version, open_binary, read_chunk, unreadable

LONGEST_ROW = 16_000_000  # characters; without a bound, one missing bracket would load the file
WINDOWS = "cp1252"
_CHUNK_BYTES = 1 << 16
_OTHER_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or an archive",
    rb"PAR1|ARROW1|\xff\xff\xff\xff": "Parquet or Arrow",
    rb"\x1f\x8b": "compressed",
    rb"%PDF-|\x89PNG|\xff\xd8\xff": "a picture or a PDF",
}


def encoding_of(path: Path, name: str) -> str:
    file_version(path, name)
    with open_binary(path, name) as file:
        chunk = read_chunk(file, _CHUNK_BYTES, name)
        for signature, kind in _OTHER_FORMATS.items():
            if re.match(signature, chunk):
                raise InputError(f"{name} is {kind}; give a CSV, JSONL or JSON table, or a folder.")
        if chunk.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in chunk[:2]:
            raise InputError(f"{name} is binary or in an unknown encoding; save it as UTF-8.")
        # A few damaged bytes among sound UTF-8 should cost only their own rows.
        decoder, sound, damaged = codecs.getincrementaldecoder("utf-8")("replace"), 0, 0
        while chunk:
            text = decoder.decode(chunk)
            damaged += (lost := text.count("\ufffd"))
            sound += len(text) - len(text.encode("ascii", "ignore")) - lost
            chunk = read_chunk(file, _CHUNK_BYTES, name)
    return WINDOWS if damaged > sound else "utf-8-sig"


@contextmanager
def open_text(path: Path, name: str, encoding: str) -> Iterator[TextIO]:
    """A byte that cannot be decoded arrives as a lone surrogate, which spoils its row."""
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{name} is cut off or damaged; save it again as UTF-8.") from error
    except OSError as error:
        raise unreadable(name, error) from error


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    while line := file.readline(LONGEST_ROW):
        if len(line) == LONGEST_ROW:
            raise InputError(f"{name} has a line of over {LONGEST_ROW:,} characters.")
        yield line.removesuffix("\x1a")  # the end-of-file mark of some Windows tools
