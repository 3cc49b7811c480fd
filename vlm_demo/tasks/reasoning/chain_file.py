"""Reading a chain or a prompt from a text file, however an editor saved it."""

import codecs
import re
from pathlib import Path

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import file_version, open_binary, read_chunk

_MAX_BYTES_PER_CHAR = 8  # a CR LF pair in UTF-32
_HEAD_BYTES = 1024
_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FORMATS = (
    (rb"%PDF-\d", "a PDF"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", "a picture"),
    (rb"PK\x03\x04|\xd0\xcf\x11\xe0", "an Office document or an archive"),
    (rb"\{\\rtf", "a rich-text document"),
)
_LINE_ENDING = re.compile("[\r\v\f\x85\u2028\u2029]")
_CONTROL = re.compile("[\0-\x06\x0e-\x19\x1c-\x1f]")  # less those that terminals leave in logs
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]{0,20}m")
_INVISIBLE = re.compile("[\\s\ufeff\u200b-\u200d\u2060]*")


def read_chain_file(path: Path | str, name: str, max_chars: int) -> str:
    return check_chain_text(read_text_file(path, name, max_chars), name, max_chars)


def check_chain_text(text: str, name: str, max_chars: int) -> str:
    """A pasted or uploaded chain, with plain line endings and no margins or terminal colours."""
    # A browser can send half of a surrogate pair, which no tokenizer or file would accept.
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return _checked(_COLOUR_CODE.sub("", whole), name, max_chars).lstrip("\n").rstrip()


def read_text_file(path: Path | str, name: str, max_chars: int) -> str:
    """A file's text with plain line endings. `name` is what the user calls the file."""
    version = file_version(Path(path), name)
    max_bytes = (max_chars + 1) * _MAX_BYTES_PER_CHAR
    with open_binary(version.path, name) as file:
        head = read_chunk(file, _HEAD_BYTES, name)
        _refuse_other_formats(head, name)
        if version.size > max_bytes:
            raise _too_long(name, max_chars)
        data = head + read_chunk(file, max_bytes, name)
    return _checked(_decode(data, name), name, max_chars)


def _refuse_other_formats(head: bytes, name: str) -> None:
    for signature, kind in _OTHER_FORMATS:
        if re.match(signature, head, re.DOTALL):
            raise InputError(f"{name} is {kind}, not plain text; save the text as a .txt file.")


def _decode(data: bytes, name: str) -> str:
    for encoding in _likely_encodings(data):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise InputError(f"{name} is binary or in an unknown encoding; save it as UTF-8 text.")


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _MARKED_ENCODINGS:
        if data.startswith(mark):
            return (encoding,)
    # Without a mark, UTF-16 shows in the zero half of its spaces, digits and Latin letters.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(len(data) / 20, 4 * min(even, odd)):
        return ("utf-16-be" if even > odd else "utf-16-le",)
    return ("utf-8", "cp1252")


def _checked(text: str, name: str, max_chars: int) -> str:
    if _CONTROL.search(text):
        raise InputError(f"{name} holds binary data, not plain text; save it as UTF-8 text.")
    if len(text) > 3 * max_chars:  # too long whatever its line endings are
        raise _too_long(name, max_chars)
    lines = (line.rstrip("\r") for line in text.lstrip("\ufeff").rstrip("\x1a").split("\n"))
    text = _LINE_ENDING.sub("\n", "\n".join(lines))
    if _INVISIBLE.fullmatch(text):
        raise InputError(f"{name} is empty; add some text to it.")
    if len(text) > max_chars:
        raise _too_long(name, max_chars)
    return text


def _too_long(name: str, max_chars: int) -> InputError:
    return InputError(f"{name} is over the limit of {max_chars:,} characters; shorten it.")
