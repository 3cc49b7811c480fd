"""The records of a CSV, JSON or JSONL file of any size, one at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Set
from functools import cache
from itertools import islice
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.core.numbers import Number, decimal_mark, find_numbers, read_digits
from vlm_demo.core.text import CHUNK_BYTES
from vlm_demo.tasks.batch.shapes import ANSWER_COLUMN, column_key

_LONGEST_ROW = 16_000_000  # characters; without a bound, one missing bracket would load the file

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines, to pass over a title
_UNIT = re.compile(r"(?: ?[^\s\d]+)?")
_Record = dict[str, str] | InputError

_SPACE = re.compile(r"[\s\ufeff\x1a]*")


# A fraction is kept as it was written. Python and pandas write NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None, strict=False)


def _lines_of(chunks: Iterable[str], name: str) -> Iterator[str]:
    line = ""
    for chunk in chunks:
        *ends, start = chunk.split("\n")
        for end in ends:
            yield f"{line}{end}\n"
            line = ""
        line += start
        if len(line) >= _LONGEST_ROW:
            raise InputError(f"{name} has a line of over {_LONGEST_ROW:,} characters.")
    if line := line.removesuffix("\x1a"):  # the end-of-file mark of some Windows tools
        yield line


def csv_records(text: Callable[[], Iterable[str]], name: str, known: Set[str]) -> Iterator[_Record]:
    """`known` holds the keys of the columns that matter, by which the header is found."""
    csv.field_size_limit(_LONGEST_ROW)  # or one long cell would spoil the file, not just its row
    skipped, delimiter = _find_header(text(), name, known)

    def records() -> Iterator[_Record]:
        return _records(text(), name, known, skipped, delimiter)

    @cache
    def point() -> str:
        """What the answers show. Failing that, Excel writes semicolons where 12.5 is 12,5."""
        numbers = (_amount(cell) for record in records() for cell in _answers(record).values())
        return decimal_mark(n.digits for n in numbers if n) or ("," if delimiter == ";" else ".")

    for record in records():
        if isinstance(record, dict) and delimiter != ",":
            record |= {key: _with_point(cell, point) for key, cell in _answers(record).items()}
        yield record


def _records(
    chunks: Iterable[str], name: str, known: Set[str], skipped: int, delimiter: str
) -> Iterator[_Record]:
    lines = islice(_lines_of(chunks, name), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        header = [column_key(cell) for cell in next(reader)]
        if twice := [key for key in header if key in known and header.count(key) > 1]:
            raise InputError(f"{name} has two columns named {twice[0]}; rename one.")
        width = max(place for place, key in enumerate(header, 1) if key)
        line = skipped + reader.line_num + 1
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[width:]):
                yield InputError(
                    f"Line {line} of {name} has more cells than the header;"
                    f" put quotes around text that holds {delimiter!r}."
                )
            elif _is_data(cells[:width], header[:width]):
                yield dict(zip(header, [*cells, *[""] * width], strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name} cannot be read from line {line} ({error}); look there for a stray quote."
        ) from error


def _is_data(cells: list[str], header: list[str]) -> bool:
    """Not a blank row, the header again, or the end of a pasted code block."""
    return "".join(cells) not in ("", "```") and list(map(column_key, cells)) != header


def _find_header(chunks: Iterable[str], name: str, known: Set[str]) -> tuple[int, str]:
    """The line that names the columns, and the delimiter with which it names the most."""
    most, place, delimiter = 0, 0, ","
    for number, line in enumerate(islice(_lines_of(chunks, name), _HEADER_WITHIN)):
        # A title can list the columns too, but its punctuation does not part the lines below it.
        if most > 1 and delimiter in line:
            break
        for other in _DELIMITERS:
            count = _columns_named(line, other, known)
            if count > most or (count > 1 and number > place):
                most, place, delimiter = count, number, other
    if not most:
        raise InputError(f"{name} needs a header row that names its image and question columns.")
    return place, delimiter


def _columns_named(line: str, delimiter: str, known: Set[str]) -> int:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return 0
    return len(known & set(map(column_key, cells)))


def _answers(record: _Record) -> dict[str, str]:
    cells = record.items() if isinstance(record, dict) else ()
    return {key: cell for key, cell in cells if ANSWER_COLUMN.fullmatch(key)}


def _amount(cell: str, point: str = "") -> Number | None:
    """The number that a cell holds, alone or before a unit such as "kg"."""
    number = next(iter(find_numbers(cell, point)), None)
    if not number or not number.values or number.span[0]:
        return None
    return number if _UNIT.fullmatch(cell, number.span[1]) else None


def _with_point(cell: str, point: Callable[[], str]) -> str:
    """A number that was written for a decimal comma, rewritten. Anything else stays as it is."""
    if not (likeliest := _amount(cell)):
        return cell
    number = (len(likeliest.values) > 1 and _amount(cell, point())) or likeliest
    size = number.value.copy_abs()
    if number.written == cell and number.unit in ("", "%"):
        is_plain = read_digits(number.digits, ".") == size
        return cell if is_plain else f"{number.value:f}{number.unit}"
    if number.value == likeliest.value:
        return cell
    # With a fourth decimal, 1.8590 € cannot pass for thousands.
    return cell.replace(number.digits, f"{size:.4f}" if size % 1 else f"{size:.0f}", 1)


def json_lines(chunks: Iterable[str], name: str) -> Iterator[Any]:
    """A line that is not JSON comes as an InputError, and the rest follow."""
    for number, line in enumerate(_lines_of(chunks, name), 1):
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
        more = "".join(islice(self._chunks, 1 + held // CHUNK_BYTES)) if held < _LONGEST_ROW else ""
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
