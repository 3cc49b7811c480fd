"""What a table's cell means when it is read, and how a value is written into one."""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.core.numbers import parse_number
from vlm_demo.tasks.extract.fields import Field

HEADER_WITHIN = 50  # lines, to pass over a title
UNLABELLED, ABSENT = "?", "null"  # labels that a blank cell cannot tell apart
_ITEM = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\{[^{}]*+\}|\d++)"""
_PYTHON_LIST = re.compile(rf"\[\s*+(?:{_ITEM},?\s*+)++\]")  # NumPy's has no commas
_EXPONENT = re.compile(r"-?\d(?:[.,]\d+)?[Ee][+-]\d\d")
_NO_VALUE = ("n/a", "na", "nan", "none", "-", "–", "—")
_DAY_MS = 86_400_000
# Also after a semicolon, a tab or a line break, where a spreadsheet set to another list separator
# would start a cell. A dash and a space there is a bullet.
_FORMULA = r'^{0}(?=\s*[=+\-@＝＋－＠]|[\t\r])|(?<=[;\t\r\n]){0}(?=[ "]*(?:[=+@]|-\S))'


class Written(str):
    """A JSON number with a fraction, as it was written: the label 3.10 is not 3.1."""


def native(value: Any) -> Any:
    """With numbers for the numbers that were `Written`, and without embedded files."""
    if isinstance(value, dict):
        return {key: native(each) for key, each in value.items()}
    if isinstance(value, list):
        return [native(each) for each in value]
    if isinstance(value, Written):
        return float(value) if abs(float(value)) < float("inf") else str(value)
    return None if isinstance(value, bytes) else value


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def keyed(
    header: Sequence[str], known: Collection[str], table: str
) -> Callable[[Sequence[Any]], dict[str, Any] | None]:
    """Makes a record of a row's cells, or nothing of a blank row or a repeated header."""
    keys = [column_key(name) for name in header]
    if twice := [key for key in keys if key in known and keys.count(key) > 1]:
        raise InputError(f"{table} has two columns named {twice[0]}; rename one.")
    names = {
        place: f"{name} {count + 1}" if (count := header[:place].count(name)) else name
        for place, name in enumerate(header)
        if name
    }

    def record(cells: Sequence[Any]) -> dict[str, Any] | None:
        found = {name: cells[place] if place < len(cells) else "" for place, name in names.items()}
        texts = [str(cell) for cell in found.values()]
        is_blank = "".join(texts) in ("", "```")  # or the end of a pasted code block
        is_header = all(column_key(t) == keys[n] for n, t in zip(names, texts, strict=True))
        return None if is_blank or is_header else found

    return record


def listed(value: object) -> list[Any]:
    """One value or a list of them, which a CSV cell holds as JSON or as Python prints it."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value, parse_float=Written)
        if _PYTHON_LIST.fullmatch(value):
            with suppress(ValueError, SyntaxError, TypeError):
                return [ast.literal_eval(item) for item in re.findall(_ITEM, value)]
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def pages_of(cell: object, files: Sequence[str]) -> dict[str, str]:
    """One choice of pages for all the files, or a list with a text or null for each."""
    parts = listed(cell)
    # pandas writes 47.0 in a column that has blanks.
    texts = ["" if part is None else str(part).strip().removesuffix(".0") for part in parts]
    if len(parts) != len(files) or not all(isinstance(part, str | None) for part in parts):
        texts = [",".join(texts)] * len(files)
    return {name: text for name, text in zip(files, texts, strict=True) if text}


def field_labels(
    record: Mapping[str, Any], fields: Sequence[Field], spared: Collection[str]
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """The labels in the columns that are named like fields, and the rest of the record.

    A blank cell says that the document lacks the value, unless nobody has filled in the row.
    """
    labels, taken = {}, set()
    names = {column_key(name) or name: name for name in record}
    for field in fields:
        key = column_key(field.name) or field.name
        name = field.name if field.name in record else names.get(key)
        if name is not None and key not in spared:
            labels[field.name] = record[name]
            taken.add(name)
        elif field.path:
            with suppress(KeyError, TypeError):
                inner: Any = record
                for step in field.path:
                    inner = inner[step]
                labels[field.name] = inner
                taken.add(field.path[0])
    is_filled = any(label != "" for label in labels.values())
    given = {name: label for name, label in labels.items() if is_filled and label != UNLABELLED}
    rest = {name: value for name, value in record.items() if name not in taken}
    return {f.name: label_of(f, given[f.name]) for f in fields if f.name in given}, rest


def label_of(field: Field, cell: Any) -> Any:
    """What was typed, before a spreadsheet, pandas or Hugging Face's `datasets` respelled it."""
    text, is_amount = text_of(cell), field.type in ("number", "money")
    is_no_word = is_amount or field.type in ("date", "boolean")
    if text in ("", ABSENT) or (is_no_word and text.lower() in _NO_VALUE):
        return None
    if _EXPONENT.fullmatch(text) and not has_lost_digits(text):
        number = Decimal(text.replace(",", "."))
        return float(number) if is_amount else f"{number:f}"
    if field.type == "date" and re.fullmatch(r"\d{5}(?:\.\d+)?", text):  # Excel counts days
        return str(date(1899, 12, 30) + timedelta(int(text[:5])))
    if field.type == "date" and re.fullmatch(r"-?\d{4,8}00000", text):  # pandas, milliseconds
        return str(date(1970, 1, 1) + timedelta(int(text) // _DAY_MS))
    if field.type == "table" and isinstance(cell, dict):  # a list for each column
        across = zip(*map(listed, cell.values()), strict=False)
        return native([dict(zip(cell, row, strict=True)) for row in across])
    if field.type == "table" and (rows := listed(cell)) != [cell]:
        return native(rows)
    return str(cell) if isinstance(cell, Written) and field.type == "text" else native(cell)


def has_lost_digits(label: object) -> bool:
    """Excel saves a number of 12 digits or more in a CSV as 1.23457E+11."""
    if not (isinstance(label, str) and _EXPONENT.fullmatch(label)):
        return False
    number = Decimal(label.replace(",", "."))
    return number.adjusted() > 10 and int(number.as_tuple().exponent) > 0


def text_of(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float):
        return f"{Decimal(repr(value)):f}"
    return "" if value is None else str(value).encode(errors="replace").decode()


def safe_cell(value: object) -> str:
    """An apostrophe goes before anything that could be a formula. A negative number stays."""
    text = text_of(value).replace("\0", "")
    is_negative = text.startswith("-") and parse_number(text)
    return text if is_negative else re.sub(_FORMULA.format(""), "'", text)


def plain_cell(text: str) -> str:
    """As it was before `safe_cell`."""
    return re.sub(_FORMULA.format("'"), "", text) if "'" in text else text
