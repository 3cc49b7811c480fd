"""The rows of a CSV or TSV file, as a spreadsheet saves it."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Set
from functools import cache
from itertools import islice

from vlm_demo.core.errors import InputError
from vlm_demo.core.numbers import Number, decimal_mark, find_numbers, read_digits
from vlm_demo.tasks.batch.lines import LONGEST_ROW, lines_of
from vlm_demo.tasks.batch.shapes import ANSWER_COLUMN, column_key

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines, to pass over a title
_UNIT = re.compile(r"(?: ?[^\s\d]+)?")
_Record = dict[str, str] | InputError


def csv_records(text: Callable[[], Iterable[str]], name: str, known: Set[str]) -> Iterator[_Record]:
    """`known` holds the keys of the columns that matter, by which the header is found."""
    csv.field_size_limit(LONGEST_ROW)  # or one long cell would spoil the file, not just its row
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
    lines = islice(lines_of(chunks, name), skipped, None)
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
    for number, line in enumerate(islice(lines_of(chunks, name), _HEADER_WITHIN)):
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
