"""How a writer orders dates and marks decimals, which settles 03/04/2021 and 1.250.

A habit is a topic, a currency and a way, such as "date/ € dmy" or "number $ .". Documents in
different currencies may come from different countries, so they do not speak for each other.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from vlm_demo.core.numbers import decimal_mark, find_numbers
from vlm_demo.tasks.extract.dates import find_dates

Detail = dict[str, Any]

AMBIGUOUS = "It can be read in two ways"
_AGREEING = 0.9  # of those that show a habit; OCR misreads a few


def currency_of(text: str) -> str:
    units = Counter(n.unit for n in find_numbers(text) if n.unit not in ("", "%"))
    return max(units, key=units.__getitem__, default="")


def habits_of(text: str) -> list[str]:
    """Those that it proves, with a date or an amount that can be read in only one way."""
    currency, dates = currency_of(text), find_dates(text)
    habits = {
        f"date{found.mark} {currency} {order}"
        for found in dates
        for order in found.readings
        if found.mark and len(found.readings) == 1
    }
    # A bare 3.1 may number a section.
    amounts = (n.digits for n in find_numbers(text) if n.unit or n.digits[-3:-2] in (".", ","))
    if point := decimal_mark(amounts):
        habits.add(f"number {currency} {point}")
    return sorted(habits)


def agreed(readings: Iterable[str], habits: Mapping[str, int] | Iterable[str]) -> str | None:
    """The one of these habits that nearly all comparable documents have."""
    votes: Counter[str] = Counter()
    tally = Counter(habits)
    for reading in readings:
        topic, currency, way = reading.split(" ", 2)
        for habit, count in tally.items():
            other_topic, other_currency, other_way = habit.split(" ", 2)
            is_alike = currency == other_currency or not (currency and other_currency)
            votes[reading] += count * (is_alike and (topic, way) == (other_topic, other_way))
    return next((way for way, n in votes.items() if n and n >= _AGREEING * votes.total()), None)


def settle(details: Mapping[str, Detail], tally: Mapping[str, int]) -> dict[str, Detail]:
    """With each ambiguous value read as the run's documents would have it, or else flagged.

    It may be applied again to its own result, when there are more documents.
    """
    return {name: _settled(detail, tally) for name, detail in details.items()}


def judged(detail: Detail, reasons: Iterable[str]) -> Detail:
    reasons = list(dict.fromkeys(reasons))
    return detail | {"confidence": "low" if reasons else "high", "reasons": reasons}


def with_rows(detail: Detail, rows: list[dict[str, Detail]]) -> Detail:
    """A table, whose value and doubts follow from its cells."""
    plain = [{name: cell["value"] for name, cell in row.items()} for row in rows]
    is_doubted = any(cell["reasons"] for row in rows for cell in row.values())
    doubt = "Some of its cells are doubtful."
    reasons = [reason for reason in detail["reasons"] if reason != doubt] + [doubt] * is_doubted
    return judged(detail | {"value": [row.get("", row) for row in plain], "rows": rows}, reasons)


def _settled(detail: Detail, tally: Mapping[str, int]) -> Detail:
    if detail.get("rows"):
        return with_rows(detail, [settle(row, tally) for row in detail["rows"]])
    if not (readings := detail.get("readings")):
        return detail
    reasons = [reason for reason in detail["reasons"] if not reason.startswith(AMBIGUOUS)]
    if not (way := agreed(readings, tally)):
        either = " or ".join(map(str, readings.values()))
        reasons.append(f"{AMBIGUOUS}, {either}, and the documents do not settle which.")
    return judged(detail | {"value": readings[way or next(iter(readings))]}, reasons)
