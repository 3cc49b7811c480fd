"""The rows of a CSV or TSV file, as a spreadsheet saves it."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import islice

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.batch.lines import LONGEST_ROW, lines_of
from vlm_demo.tasks.batch.shapes import ANSWER_COLUMNS, column_key

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines, to pass over a title
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+ ?%?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def csv_records(
    text: Callable[[], Iterable[str]], name: str, known: Set[str]
) -> Iterator[dict[str, str] | InputError]:
    """`known` holds the keys of the columns that matter, by which the header is found."""
    csv.field_size_limit(LONGEST_ROW)  # or one long cell would spoil the file, not just its row
    skipped, delimiter = _find_header(text(), name, known)
    lines = islice(lines_of(text(), name), skipped, None)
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
                record = dict(zip(header, [*cells, *[""] * width], strict=False))
                yield record if delimiter == "," else _with_decimal_points(record)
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


def _with_decimal_points(record: dict[str, str]) -> dict[str, str]:
    """Excel parts cells with semicolons where it writes 12.5 as 12,5. 1,250 stays as it is."""
    for key in record.keys() & ANSWER_COLUMNS:
        if _DECIMAL_COMMA.fullmatch(record[key]) and not _THOUSANDS.fullmatch(record[key]):
            record[key] = record[key].replace(".", "").replace(",", ".")
    return record
