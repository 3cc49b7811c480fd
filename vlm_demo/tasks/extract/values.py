"""A printed value in its normal form, and whether it is the one that a label gives."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from vlm_demo.core.amounts import CREDIT, find_amounts
from vlm_demo.core.errors import InputError
from vlm_demo.core.numbers import POINTS
from vlm_demo.tasks.extract.dates import find_dates
from vlm_demo.tasks.extract.fields import Field, FieldType
from vlm_demo.tasks.extract.habits import Detail as Detail
from vlm_demo.tasks.extract.habits import agreed, judged

_TRUTHS = dict.fromkeys(["true", "yes", "y", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "no", "n", "0"], False)
_EXAMPLES = {
    **dict.fromkeys(["number", "money"], "a number, such as 1250.50"),
    "date": "a date, such as 2021-04-03",
    "boolean": "yes or no",
    "table": "a JSON list of rows",
}


def absent(*reasons: str) -> Detail:
    return judged(dict.fromkeys(["value", "text", "file", "page", "box"]), reasons)


def cell(field: Field, detail: Detail) -> Any:
    """What a row holds under the field's name. Without a type, that is the text as printed."""
    return detail["text" if field.type == "any" else "value"]


def squeezed(text: str) -> str:
    """Its letters and digits, so that case, spacing and punctuation make no difference."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def type_of(text: str) -> FieldType:
    """What a value with no given type is. Bare digits stay text, since they may be a code."""
    text = text.strip()
    if any(found.span == (0, len(text)) for found in find_dates(text)):
        return "date"
    whole = (n for n in find_amounts(text) if n.span == (0, len(text)) and n.values)
    is_amount = any(n.unit or n.digits[-3:-2] in POINTS for n in whole)
    return "money" if is_amount else "text"


def readings(field: Field, text: str, currency: str = "", context: str = "") -> dict[str, Any]:
    """Each value that the text may have, by the habit that gives it. The likeliest is first.

    `context` is the text of its document.
    """
    kind = type_of(text) if field.type == "any" else field.type
    found: dict[str, Any] = {}
    if kind == "date" and len(dates := find_dates(text, context)) == 1:
        first = "mdy" if currency == "$" and dates[0].mark != "." else ""
        for order, day in sorted(dates[0].readings.items(), key=lambda each: each[0] != first):
            found[f"date{dates[0].mark} {currency} {order}"] = day.isoformat()
    elif kind in ("number", "money") and len(numbers := find_amounts(text)) == 1:
        sizes = {point: find_amounts(text, point)[0].values for point in POINTS}
        # Three decimals are rarer than thousands.
        for point in sorted(filter(sizes.get, POINTS), key=lambda p: -abs(sizes[p][0])):
            found[f"number {numbers[0].unit or currency} {point}"] = _plain(sizes[point][0])
        if CREDIT.search(text):  # money back on a bill, but money in on a bank statement
            both = [sign * size for sign in (1, -1) for size in found.values()]
            found = {f"credit {currency} {size}": size for size in both}
    elif kind == "boolean" and squeezed(text) in _TRUTHS:
        found[""] = _TRUTHS[squeezed(text)]
    elif kind == "choice":
        exact = [each for each in field.choices if str(each) == text.strip()]
        exact = exact or [c for c in field.choices if str(c).casefold() == text.strip().casefold()]
        alike = [each for each in field.choices if squeezed(str(each)) == squeezed(text)]
        found = {"": (exact or alike)[0]} if alike else {}
    elif kind == "text":
        found[""] = " ".join(text.split())
    return found if len({*found.values()}) > 1 else dict(list(found.items())[:1])


def normalise(field: Field, text: str) -> Any:
    """The value that someone means by what they typed. Nothing at all means that it is absent."""
    if not text.strip():
        return None
    if field.type == "table" and (rows := _rows(text)) is not None:
        return rows
    values = list(readings(field, text).values())
    if len(values) == 1:
        return values[0]
    if values and field.type == "any":
        return text.strip()
    if values:
        plain = (f"{each:.4f}" if isinstance(each, float) else str(each) for each in values)
        raise InputError(f"“{text}” may be {' or '.join(plain)}; type one of those.")
    wanted = _EXAMPLES.get(field.type) or f"one of {', '.join(map(str, field.choices))}"
    raise InputError(f"{field.name} takes {wanted}, not “{text[:80]}”.")


def is_right(
    field: Field, detail: Detail, label: object, habits: Mapping[str, int] | Iterable[str] = ()
) -> bool:
    """`habits` are those of the labels. Without them, either reading of 03/04/2021 is right."""
    value = detail["value"]
    if label in (None, []) or not str(label).strip():
        return value in (None, [])
    if value is None:
        return False
    if field.type == "table":
        return _same_rows(field, value, _rows(label) or [], habits)
    if isinstance(value, int | float) and isinstance(label, int | float | Decimal):
        return float(value) == float(label)
    label, kind = str(label), field.type
    if kind == "any":  # 75 is 75.00, whichever of the two shows that it is an amount
        kinds = {type_of(label), type_of(value) if isinstance(value, str) else "money"}
        kind = "date" if "date" in kinds else "money" if "money" in kinds else "text"
    if kind == "text":
        return (squeezed(str(value)) or value) == (squeezed(label) or label)
    typed = replace(field, type=kind)
    wanted = readings(typed, label)
    if len(wanted) > 1 and (way := agreed(wanted, habits)):
        wanted = {way: wanted[way]}
    own = readings(typed, value).values() if isinstance(value, str) else [value]
    return any(each in own for each in wanted.values())


def _plain(size: Decimal) -> int | float:
    return int(size) if size.as_tuple().exponent == 0 else float(size)


def _rows(label: object) -> list[Any] | None:
    with suppress(ValueError, RecursionError):
        label = json.loads(label) if isinstance(label, str) else label
    return label if isinstance(label, list) else None


def _same_rows(field: Field, rows: list[Any], wanted: list[Any], habits: Any) -> bool:
    def at(row: Any, column: Field) -> Any:
        return row.get(column.name) if isinstance(row, dict) else row

    return len(rows) == len(wanted) and all(
        is_right(column, {"value": at(row, column)}, at(label, column), habits)
        for row, label in zip(rows, wanted, strict=True)
        for column in field.columns
    )
