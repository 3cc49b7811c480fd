"""The values of a JSONL file or a JSON array, one at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.core.text import CHUNK_BYTES
from vlm_demo.tasks.batch.lines import LONGEST_ROW, lines_of

_SPACE = re.compile(r"[\s\ufeff\x1a]*")


class Number(str):
    """A number with a fraction, kept as it was written."""


# Python and pandas write NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None, strict=False)


def json_lines(chunks: Iterable[str], name: str) -> Iterator[Any]:
    """A line that is not JSON comes as an InputError, and the rest follow."""
    for number, line in enumerate(lines_of(chunks, name), 1):
        if _SPACE.fullmatch(line) or line.startswith(("#", "//", "```")):
            continue
        try:
            yield _DECODER.decode(line.lstrip("\ufeff").strip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            yield InputError(f"Line {number} of {name} is not valid JSON: {_cause(error)}.")


def json_values(chunks: Iterator[str], name: str) -> Iterator[Any]:
    """The items of an array, or else objects that follow one another."""
    reader = _Reader(chunks, name)
    if not reader.take("["):
        while reader.peek():
            yield reader.value()
        return
    while not reader.take("]"):
        yield reader.value()
        if not reader.take(",") and reader.peek() != "]":
            raise reader.invalid("a comma or ] is missing")
    if reader.peek():
        raise reader.invalid("there is more after the closing ]")


class _Reader:
    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name = chunks, name
        self._text, self._at, self._lines_dropped = "", 0, 0

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                into = getattr(error, "pos", self._at) - self._at
                if not self._read_more():
                    self._at += into
                    raise self.invalid(_cause(error)) from error
            else:
                if end < len(self._text) or not self._read_more():  # a number may go on
                    self._at = end
                    return value

    def invalid(self, cause: str) -> InputError:
        line = self._lines_dropped + self._text.count("\n", 0, self._at) + 1
        return InputError(f"{self._name} is not valid JSON at line {line}: {cause}.")

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        more = "".join(islice(self._chunks, 1 + held // CHUNK_BYTES)) if held < LONGEST_ROW else ""
        if more:
            self._lines_dropped += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
    return (
        "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
    )
