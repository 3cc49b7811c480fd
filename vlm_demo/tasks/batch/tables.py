"""The records of a table of any size and format, one at a time."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.core.numbers import Number, decimal_mark, find_numbers, read_digits
from vlm_demo.core.text import CHUNK_BYTES, text_chunks
from vlm_demo.media.disk import file_version
from vlm_demo.tasks.batch.cells import HEADER_WITHIN, Written, column_key, keyed, plain_cell
from vlm_demo.tasks.batch.parquet import parquet_records
from vlm_demo.tasks.batch.rows import ANSWER_COLUMNS, Columns
from vlm_demo.tasks.batch.workbooks import workbook_records

_LONGEST_ROW = 16_000_000  # characters; without a bound, one missing bracket would load the file
_DELIMITERS = ",;\t|"
_WORKBOOKS = (".xlsx", ".xlsm")
_ANSWER_COLUMN = re.compile("|".join([*ANSWER_COLUMNS, r"answer\d+"]))
_UNIT = re.compile(r"(?: ?[^\s\d]+)?")
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
# Python and pandas write NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_float=Written, parse_constant=lambda _: None, strict=False)


@dataclass
class Table:
    path: Path
    name: str
    shape: Columns = field(default_factory=Columns)
    notes: list[str] = field(default_factory=list)  # about it, once it has been read

    def __post_init__(self) -> None:
        file_version(self.path, self.name)
        self._suffix = Path(self.name).suffix.lower()
        if self._suffix in (".xls", ".ods", ".numbers"):
            raise InputError(f"{self.name} cannot be read; save it as .xlsx or as CSV.")
        if self._suffix not in (*_WORKBOOKS, ".parquet"):
            for _ in text_chunks(self.path, self.name):  # to find damage before any row runs
                pass

    def records(self) -> Iterator[Any]:
        """A line that cannot be read comes as an InputError, and the rest follow."""
        if self._suffix in _WORKBOOKS:
            return workbook_records(self.path, self.name, self.shape.keys, self.notes)
        if self._suffix == ".parquet":
            return parquet_records(self.path, self.name, self.shape.keys)
        return self._text_records(self._suffix)

    def _text_records(self, suffix: str) -> Iterator[Any]:
        head = next(text_chunks(self.path, self.name), "").lstrip("\ufeff \t\n")
        is_whole_json = re.match(r"\[\s*[{\]]|\{\s*\n", head)
        is_object = re.match(r"""\{\s*(["'}]|\w+\s*:)""", head)  # not a title such as {Draft}
        if is_whole_json or suffix == ".json":
            yield from _JsonReader(text_chunks(self.path, self.name), self.name).values()
        elif is_object or suffix in (".jsonl", ".ndjson"):
            yield from self._json_lines()
        elif head:
            for record in self._csv_records():
                if isinstance(record, dict) and self._header[1] != ",":
                    record |= {key: self._with_point(record[key]) for key in _answer_keys(record)}
                yield record

    def _lines(self) -> Iterator[str]:
        line = ""
        for chunk in text_chunks(self.path, self.name):
            *ends, start = chunk.split("\n")
            for end in ends:
                yield f"{line}{end}\n"
                line = ""
            line += start
            if len(line) >= _LONGEST_ROW:
                raise InputError(f"{self.name} has a line of over {_LONGEST_ROW:,} characters.")
        if line := line.removesuffix("\x1a"):  # the end-of-file mark of some Windows tools
            yield line

    def _json_lines(self) -> Iterator[Any]:
        for number, line in enumerate(self._lines(), 1):
            if _SPACE.fullmatch(line) or line.startswith(("#", "//", "```")):
                continue
            try:
                yield _DECODER.decode(line.lstrip("\ufeff").strip().removesuffix(","))
            except (ValueError, RecursionError) as error:
                cause = _cause(error)
                yield InputError(f"Line {number} of {self.name} is not valid JSON: {cause}.")

    @cached_property
    def _header(self) -> tuple[int, str]:
        """The line that names the columns, and the delimiter with which it names the most."""
        csv.field_size_limit(_LONGEST_ROW + CHUNK_BYTES)  # or one long cell would spoil the file
        known, most, place, delimiter = self.shape.keys, 0, 0, ","
        for number, line in enumerate(islice(self._lines(), HEADER_WITHIN)):
            # A title can list the columns too, but its punctuation does not part the lines below.
            if most > 1 and delimiter in line:
                break
            for other in _DELIMITERS:
                cells = next(csv.reader([line], delimiter=other, skipinitialspace=True), [])
                count = len(known & set(map(column_key, cells)))
                if count > most or (count > 1 and number > place):
                    most, place, delimiter = count, number, other
        if not most:
            advice = "needs a header row that names its image and question columns"
            raise InputError(f"{self.name} {advice}.")
        return place, delimiter

    def _csv_records(self) -> Iterator[dict[str, str] | InputError]:
        skipped, delimiter = self._header
        lines, line = islice(self._lines(), skipped, None), skipped + 1
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            header = [plain_cell(cell.strip()) for cell in next(reader)]
            record_of = keyed(header, self.shape.keys, self.name)
            width = max(place for place, name in enumerate(header, 1) if name)
            line = skipped + reader.line_num + 1
            for row in reader:
                cells = [plain_cell(cell.strip()) for cell in row]
                if any(cells[width:]):
                    yield InputError(
                        f"Line {line} of {self.name} has more cells than the header;"
                        f" put quotes around text that holds {delimiter!r}."
                    )
                elif record := record_of(cells):
                    yield record
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            advice = "look there for a stray quote"
            raise InputError(
                f"{self.name} cannot be read from line {line} ({error}); {advice}."
            ) from error

    @cached_property
    def _point(self) -> str:
        """What the answers show. Failing that, Excel writes semicolons where 12.5 is 12,5."""
        records = (record for record in self._csv_records() if isinstance(record, dict))
        numbers = (_amount(record[key]) for record in records for key in _answer_keys(record))
        usual = "," if self._header[1] == ";" else "."
        return decimal_mark(number.digits for number in numbers if number) or usual

    def _with_point(self, cell: str) -> str:
        """A number that was written for a decimal comma, rewritten. Anything else stays."""
        if not (likeliest := _amount(cell)):
            return cell
        number = (len(likeliest.values) > 1 and _amount(cell, self._point)) or likeliest
        size = number.value.copy_abs()
        if number.written == cell and number.unit in ("", "%"):
            is_plain = read_digits(number.digits, ".") == size
            return cell if is_plain else f"{number.value:f}{number.unit}"
        if number.value == likeliest.value:
            return cell
        # With a fourth decimal, 1.8590 € cannot pass for thousands.
        return cell.replace(number.digits, f"{size:.4f}" if size % 1 else f"{size:.0f}", 1)


def _answer_keys(record: dict[str, str]) -> Iterator[str]:
    return (name for name in record if _ANSWER_COLUMN.fullmatch(column_key(name)))


def _amount(cell: str, point: str = "") -> Number | None:
    """The number that a cell holds, alone or before a unit such as "kg"."""
    number = next(iter(find_numbers(cell, point)), None)
    if not number or not number.values or number.span[0]:
        return None
    return number if _UNIT.fullmatch(cell, number.span[1]) else None


class _JsonReader:
    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name = chunks, name
        self._text, self._at, self._lines_dropped = "", 0, 0

    def values(self) -> Iterator[Any]:
        """The items of an array, or else objects that follow one another."""
        if not self._take("["):
            while self._peek():
                yield self._value()
            return
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._peek() != "]":
                raise self._invalid("a comma or ] is missing")
        if self._peek():
            raise self._invalid("there is more after the closing ]")

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                into = getattr(error, "pos", self._at) - self._at
                if not self._read_more():
                    self._at += into
                    raise self._invalid(_cause(error)) from error
            else:
                if end < len(self._text) or not self._read_more():  # a number may go on
                    self._at = end
                    return value

    def _invalid(self, cause: str) -> InputError:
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
    is_deep = isinstance(error, RecursionError)
    return "it is nested too deeply" if is_deep else "a number is too long"
