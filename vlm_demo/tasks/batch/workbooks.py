"""Excel workbooks, a row at a time. A cell is read as it is shown, and written as a value."""

import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import open_binary, read_head
from vlm_demo.media.file import decoding
from vlm_demo.tasks.batch.cells import HEADER_WITHIN, Written, column_key, keyed, text_of
from vlm_demo.tasks.batch.rows import FILE_COLUMNS, VIDEO_COLUMNS

_MOST_BYTES = 300_000_000  # unpacked; a workbook's texts are all held in memory
_LONGEST_CELL, _EXACT_DIGITS = 32_767, 15  # Excel's limits
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
_PICTURE_CELL = re.compile(r"|#VALUE!|=.*DISPIMG\(.*")  # under one, Excel's own, and WPS's
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

warnings.filterwarnings("ignore", module="openpyxl")  # about styles and rules that it passes over


def workbook_records(
    path: Path, name: str, known: Collection[str], notes: list[str]
) -> Iterator[dict[str, Any] | InputError]:
    """Of the visible sheet that names the most `known` columns, and each that names the same."""
    from openpyxl import load_workbook

    with decoding(name), ExitStack() as held:
        has_pictures = _check(path, name)
        files = [held.enter_context(open_binary(path, name)) for _ in range(2)]
        values = held.enter_context(closing(load_workbook(files[0], True, data_only=True)))
        formulas = held.enter_context(closing(load_workbook(files[1], True)))
        shown = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
        headers = {title: _header(_rows(values[title], formulas[title]), known) for title in shown}
        best = max((keys for keys, _ in headers.values()), key=len, default=None)
        if not best:
            raise InputError(
                f"{name} needs a header row that names its image and question columns."
            )
        read = [title for title, (keys, _) in headers.items() if keys == best]
        if len(values.worksheets) > 1:
            passed = ", ".join(each.title for each in values.worksheets if each.title not in read)
            why = f" Passed over {passed}: hidden, or with other columns." * bool(passed)
            notes[:] = [f"Of the sheets of {name}, read {', '.join(read)}.{why}"]
        for title in read:
            rows = islice(_rows(values[title], formulas[title]), headers[title][1], None)
            record_of = keyed([str(cell) for cell in next(rows)], known, name)
            for record in filter(None, map(record_of, rows)):
                if has_pictures and not _names_a_file(record):
                    yield InputError(
                        f"The row names no file, and pictures inside {name} are not read;"
                        ' save each beside it, and name it in a column "image".'
                    )
                else:
                    yield {"sheet": title} | record if len(read) > 1 else record


def _names_a_file(record: dict[str, Any]) -> bool:
    columns = (name for name in record if column_key(name) in FILE_COLUMNS + VIDEO_COLUMNS)
    return not all(_PICTURE_CELL.fullmatch(str(record[name])) for name in columns)


def _check(path: Path, name: str) -> bool:
    """Gives whether it holds pictures."""
    if read_head(path, name, 4) == b"\xd0\xcf\x11\xe0":
        cause = "has a password, or is in Excel's old format"
        raise InputError(f"{name} {cause}; save it as a plain .xlsx workbook.")
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
    if sum(each.file_size for each in parts if "/media/" not in each.filename) > _MOST_BYTES:
        limit = f"the limit of {_MOST_BYTES // 10**6} MB for a workbook"
        raise InputError(f"{name} unpacks to more than {limit}; save it as CSV.")
    return any("/media/" in each.filename for each in parts)


def _header(rows: Iterable[list[Any]], known: Collection[str]) -> tuple[set[str], int]:
    """The known columns of the first row that names the most, and that row's place."""
    keys = ({column_key(str(cell)) for cell in row} for row in islice(rows, HEADER_WITHIN))
    found = ((each.intersection(known), place) for place, each in enumerate(keys))
    return max(found, key=lambda pair: len(pair[0]), default=(set(), 0))


def _rows(values: Any, formulas: Any) -> Iterator[list[Any]]:
    """A formula gives the result that Excel saved with it, or its own text if there is none."""
    values.reset_dimensions()  # some programs declare a wrong size
    formulas.reset_dimensions()
    merged, held = _merged(values), dict[int, tuple[int, Any]]()  # by column: last row, and cell
    for number, (cells, written) in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        pairs = zip(cells, written, strict=True)
        row = [_shown(own if c.value is None and c.data_type == "n" else c) for c, own in pairs]
        row += [""] * (max([*held, *merged[number], -1]) + 1 - len(row))
        held |= {column: (last, row[column]) for column, last in merged[number].items()}
        if any(cell != "" for cell in row):  # or it is only the lower half of a tall row
            row = [held[n][1] if number <= held.get(n, [0])[0] else c for n, c in enumerate(row)]
        yield row


def _merged(sheet: Any) -> defaultdict[int, dict[int, int]]:
    """The last row of each merged cell, by its first row and its column.

    openpyxl gives them only for a workbook that it holds in memory whole.
    """
    from openpyxl.utils import column_index_from_string

    merged = defaultdict[int, dict[int, int]](dict)
    with sheet._get_source() as source:
        for column, first, last in _MERGED.findall(source.read()):
            merged[int(first)][column_index_from_string(column.decode()) - 1] = int(last)
    return merged


def _shown(cell: Any) -> str | int:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else unescape(str(value)).strip()
    if abs(value) >= 10**_EXACT_DIGITS:  # Excel has dropped the rest
        return f"{value:.{_EXACT_DIGITS - 1}E}"
    form = re.sub(r'"[^"]*"|\[[^]]*]|[_*].|\\', "", cell.number_format or "").split(";")[0]
    number = Decimal(f"{value * 100 if '%' in form else value:.{_EXACT_DIGITS}g}")
    if re.fullmatch(r"0[0 -]+", form) and number == abs(int(number)):  # a code, such as 00042
        digits = list(str(int(number)).zfill(form.count("0")))
        tail = [digits.pop() if mark == "0" else mark for mark in reversed(form)]
        return "".join([*digits, *reversed(tail)])
    # Decimals are added as the format shows them, but none is rounded away.
    padded = len(found[1]) if (found := re.search(r"\.(0+)", form)) else 0
    text = f"{number:.{max(padded, -int(number.as_tuple().exponent), 0)}f}"
    return f"{text}%" if "%" in form else Written(text) if "." in text else int(text)


def write_workbook(file: BinaryIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Rows")
    sheet.freeze_panes = "A2"
    for place, name in enumerate(columns, 1):
        sheet.column_dimensions[get_column_letter(place)].width = max(18, len(name) + 2)

    def cell(value: object) -> object:
        if value is None or (isinstance(value, int | float) and abs(value) < 10**_EXACT_DIGITS):
            return value
        text = WriteOnlyCell(sheet, _NOT_XML.sub("", text_of(value))[:_LONGEST_CELL])
        text.data_type, text.quotePrefix = "s", True  # text it stays, even once it is edited
        return text

    sheet.append(list(map(cell, columns)))
    for row in rows:
        sheet.append(list(map(cell, row)))
    book.save(file)
