"""A user's text file: UTF-8, or the UTF-16 that a byte-order mark declares. Nothing is guessed."""

import re
import tomllib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from vlm_demo.core.errors import InputError, first_line

CHUNK_BYTES = 1 << 16
_SAVE_IT = 'save it as UTF-8 (in Excel, "CSV UTF-8")'
_LINE_ENDING = re.compile("\r{0,2}\n|\r")  # Python's csv doubles the return on Windows
_OTHER_FORMATS = {
    rb"%PDF-\d": "a PDF",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*": "a picture",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook, an Office document or an archive",
    rb"\{\\rtf": "a rich-text document",
    rb"PAR1|ARROW1|\xff\xff\xff\xff": "Parquet or Arrow",
    rb"\x1f\x8b": "compressed",
}


def text_chunks(path: Path, name: str) -> Iterator[str]:
    """The text in pieces, none empty, with plain line endings. `name` is the user's for it."""
    decoder = webencodings.IncrementalDecoder("utf-8", "strict")
    line, returns = 1, ""
    for data in _byte_chunks(path, name):
        try:
            text = returns + decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = returns + error.object[: error.start].decode(error.encoding)
            line += len(_LINE_ENDING.findall(before))
            raise InputError(
                f"{name} is not valid {error.encoding.upper()} at line {line} (byte"
                f" 0x{error.object[error.start]:02X}): it is damaged or in another encoding, such"
                f" as Windows-1252. Check that line, and {_SAVE_IT}."
            ) from error
        end = len(text.removesuffix("\r").removesuffix("\r") if data else text)
        text, returns = _LINE_ENDING.sub("\n", text[:end]), text[end:]  # a line feed may follow
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{name} has a zero byte at line {line}: it is binary, damaged or in another"
                f" encoding. Check that line, and {_SAVE_IT}."
            )
        line += text.count("\n")
        if text:
            yield text


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml("".join(text_chunks(path, str(path))), str(path))


def parse_toml(text: str, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The character is often one that cannot be seen, or a curly quote.
        found = re.search(r"line (\d+), column (\d+)", str(error))
        character = text.split("\n")[int(found[1]) - 1][int(found[2]) - 1 :][:1] if found else ""
        called = unicodedata.name(character, "").lower() if character else ""
        at = f", at the {called}" * bool(called and not character.isalnum())
        raise InputError(f"{name} is not valid TOML: {first_line(error)}{at}.") from error


def _byte_chunks(path: Path, name: str) -> Iterator[bytes]:
    """The last is empty."""
    try:
        with path.open("rb") as file:
            head = file.peek()
            for signature, kind in _OTHER_FORMATS.items():
                if re.match(signature, head, re.DOTALL):
                    raise InputError(f"{name} is {kind}, not plain text; {_SAVE_IT}.")
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist; check the path.") from error
    except OSError as error:
        raise InputError(f"{name} cannot be read ({error.strerror}).") from error
    yield b""
