"""Dates as people write them, in any country. Month names come from Babel."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache

_LANGUAGES = """
    en en_GB ar bg ca cs da de de_AT el es et fi fr he hi hr hu id it lt lv ms nb nl pl pt ro ru sk
    sl sr_Latn sv sw th tr uk
"""
_LATEST_SHORT_YEAR = 68  # as in POSIX: 69 is 1969
_YEARS = range(1800, 2200)
_START, _GAP = r"(?<!\d)(?<!\d[./-])", r"[\s./,'’-]{0,3}"
_END = r"(?=\d\d:\d\d|(?![.,:]?\d))"  # OCR may join a time to the year
_DAY = r"(?P<d>\d\d?)(?:st|nd|rd|th|er|[º°])?"
_YEAR, _OF = r"(?P<y>\d{4}|\d\d)", r"(?:[^\W\d]{2,3} )?"  # 3 de abril de 2021
_IN_FIGURES = re.compile(
    rf"{_START}(\d{{4}}|\d\d?) ?(?P<mark>[./-]) ?(\d\d?) ?(?P=mark) ?(\d{{4}}|\d\d?){_END}"
)
_EAST_ASIAN = re.compile("[\u3040-\u9fff\uac00-\ud7af]")


@dataclass(frozen=True)
class Date:
    span: tuple[int, int]
    readings: dict[str, date]  # by the order of its parts, such as "dmy"; the likeliest first
    mark: str = ""  # between the parts, if only habit tells their order


def find_dates(text: str) -> list[Date]:
    """Every date, in order."""
    kept: list[Date] = []
    for found in sorted([*_in_figures(text), *_in_words(text)], key=lambda each: each.span[0]):
        if found.readings and not (kept and found.span[0] < kept[-1].span[1]):
            kept.append(found)
    return kept


def _in_figures(text: str) -> Iterator[Date]:
    for found in _IN_FIGURES.finditer(text):
        parts = found.group(1, 3, 4)
        read = {o: _date(**dict(zip(o, parts, strict=True))) for o in ("dmy", "mdy", "ymd")}
        # A year of two digits comes first only in East Asia.
        if (read["dmy"] or read["mdy"]) and not _EAST_ASIAN.search(text):
            del read["ymd"]
        readings = {order: day for order, day in read.items() if day}
        yield Date(found.span(), readings, "" if len(parts[0]) == 4 else found["mark"])


def _in_words(text: str) -> Iterator[Date]:
    if not re.search(r"\d", text):
        return
    for pattern in _patterns():
        for found in pattern.finditer(text):
            months = _months().get(found["m"].lower()) or re.findall(r"\d+", found["m"])
            days = (_date(found["y"], month, found["d"]) for month in months)
            yield Date(found.span(), {f"month {day.month}": day for day in days if day})


def _date(y: str, m: str, d: str) -> date | None:
    year = int(y) + (0 if len(y) > 2 else 2000 if int(y) <= _LATEST_SHORT_YEAR else 1900)
    with suppress(ValueError):
        return date(year, int(m), int(d)) if len(y) > 1 and year in _YEARS else None
    return None


@cache
def _patterns() -> list[re.Pattern[str]]:
    names = "|".join(map(re.escape, sorted(_months(), key=len, reverse=True)))
    month = rf"(?<![^\W\d])(?P<m>{names})(?![^\W\d])"
    shapes = [
        rf"{_START}{_DAY}{_GAP}{_OF}{month}{_GAP}{_OF}{_YEAR}{_END}",
        rf"{month}{_GAP}{_DAY}(?!\d){_GAP}{_YEAR}{_END}",
        rf"{_START}(?P<y>\d{{4}}){_GAP}{month}{_GAP}{_DAY}{_END}",
        rf"{_START}{_YEAR} ?[年년] ?(?P<m>\d\d?) ?[月월] ?(?P<d>\d\d?) ?[日일号]?",
    ]
    return [re.compile(shape, re.I) for shape in shapes]


@cache
def _months() -> dict[str, list[str]]:
    """A name may be two months: listopad is November in Poland and October in Croatia."""
    from babel import Locale

    months: dict[str, list[str]] = defaultdict(list)
    for language in _LANGUAGES.split():
        for widths in Locale.parse(language).months.values():
            for month, name in (*widths["wide"].items(), *widths["abbreviated"].items()):
                name = name.lower().rstrip(".").split()[-1]
                bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", name))
                for each in {name, bare}:
                    if len(each) > 2 and str(month) not in months[each]:
                        months[each].append(str(month))
    return dict(months)
