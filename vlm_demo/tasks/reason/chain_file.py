"""Reading a chain or a prompt from a text file, however an editor saved it."""

import re
from pathlib import Path

from vlm_demo.core.errors import InputError
from vlm_demo.core.text import text_chunks
from vlm_demo.media.disk import file_version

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
    text = ""
    for chunk in text_chunks(file_version(Path(path), name).path, name):
        text += chunk
        if len(text) > 3 * max_chars:
            raise _too_long(name, max_chars)
    return _checked(text, name, max_chars)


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
