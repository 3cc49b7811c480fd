"""Dates as people write them, in any country. Month names come from Babel."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache, lru_cache

_LANGUAGES = """
    en en_GB ar bg ca cs da de de_AT el es et fi fr he hi hr hu id it lt lv ms nb nl pl pt ro ru sk
    sl sr_Latn sv sw th tr uk
"""
_YEARS_AHEAD = 20  # a year of two digits that would be later is of the last century
# The year before the first of each.
_ERAS = {
    "令和": 2018,
    "平成": 1988,
    "昭和": 1925,
    "民國": 1911,
    "民国": 1911,
}
_BUDDHIST = 543  # how far Thai years are ahead
_YEARS = range(1800, 2200)
_START, _GAP = r"(?<!\d)(?:(?<!\d[./-])|(?<=[./]\d{4}-))", r"[\s./,'’‑–-]{0,3}"
_END = r"(?=\d\d:\d\d|(?![.,:]?\d))"  # OCR may join a time to the year
_DAY = r"(?P<d>\d\d?)(?:st|nd|rd|th|er|[º°])?"
_YEAR, _OF = r"(?P<y>\d{4}|\d\d)", r"(?:[^\W\d]{2,3} ){0,2}"  # 3 de abril de 2021
_IN_FIGURES = re.compile(
    rf"{_START}(\d{{4}}|\d\d?) ?(?P<mark>[./‑–-]) ?(\d\d?) ?(?P=mark) ?(\d{{4}}|\d\d?){_END}"
)
_EAST_ASIAN = re.compile("[\u3040-\u9fff\uac00-\ud7af]")


@dataclass(frozen=True)
class Date:
    span: tuple[int, int]
    readings: dict[str, date]  # by the order of its parts, such as "dmy"; the likeliest first
    mark: str = ""  # between the parts, if only habit tells their order


def find_dates(text: str, context: str = "") -> list[Date]:
    """Every date, in order. `context` is the document that the text is from."""
    kept: list[Date] = []
    every = [*_in_figures(text, context or text), *_in_words(text)]
    for found in sorted(every, key=lambda each: each.span[0]):
        if found.readings and not (kept and found.span[0] < kept[-1].span[1]):
            kept.append(found)
    return kept


def _in_figures(text: str, context: str) -> Iterator[Date]:
    for found in _IN_FIGURES.finditer(text):
        parts = found.group(1, 3, 4)
        read = {
            o: _date(context, **dict(zip(o, parts, strict=True))) for o in ("dmy", "mdy", "ymd")
        }
        if (read["dmy"] or read["mdy"]) and not _may_lead_with_year(context, found["mark"]):
            del read["ymd"]
        readings = {order: day for order, day in read.items() if day}
        yield Date(found.span(), readings, "" if len(parts[0]) == 4 else found["mark"])


@lru_cache(maxsize=8)
def _may_lead_with_year(context: str, mark: str) -> bool:
    """A year of two digits comes first only in East Asia, or beside a whole one that does."""
    whole = (each for each in _IN_FIGURES.finditer(context) if len(each[1]) == 4 > len(each[4]))
    return bool(_EAST_ASIAN.search(context)) or any(
        each["mark"] == mark and _date("", *each.group(1, 3, 4)) for each in whole
    )


def _in_words(text: str) -> Iterator[Date]:
    if not re.search(r"\d", text):
        return
    for pattern in _patterns():
        for found in pattern.finditer(text):
            name = found["m"].lower()
            months = _months().get(name) or _months().get(_bare(name)) or re.findall(r"\d+", name)
            era = _ERAS.get(found.groupdict().get("era", ""))
            year = str(era + int(found["y"].replace("元", "1"))) if era else found["y"]
            days = (_date(text, year, month, found["d"]) for month in months)
            yield Date(found.span(), {f"month {day.month}": day for day in days if day})


def _date(context: str, y: str, m: str, d: str) -> date | None:
    latest = date.today().year + _YEARS_AHEAD
    year = int(y) if len(y) > 2 else latest - (latest - int(y)) % 100
    year -= _BUDDHIST if year > _YEARS.stop and re.search("[\u0e01-\u0e5b]", context) else 0
    with suppress(ValueError):
        return date(year, int(m), int(d)) if len(y) > 1 and year in _YEARS else None
    return None


@cache
def _patterns() -> list[re.Pattern[str]]:
    names = "|".join(map(re.escape, sorted(_months(), key=len, reverse=True)))
    month = rf"(?<![^\W\d])(?P<m>{names})(?![^\W\d])"
    month_and_day = r" ?[年년] ?(?P<m>\d\d?) ?[月월] ?(?P<d>\d\d?) ?[日일号]?"
    shapes = [
        rf"{_START}{_DAY}{_GAP}{_OF}{month}{_GAP}{_OF}{_YEAR}{_END}",
        rf"{month}{_GAP}{_DAY}(?!\d){_GAP}{_YEAR}{_END}",
        rf"{_START}(?P<y>\d{{4}}){_GAP}{month}{_GAP}{_DAY}{_END}",
        rf"{_START}{_YEAR}{month_and_day}",
        rf"(?P<era>{'|'.join(_ERAS)}) ?(?P<y>\d{{1,3}}|元){month_and_day}",
        rf"{_START}{_DAY} tháng (?P<m>\d\d?),? (?:năm )?{_YEAR}{_END}",
    ]
    return [re.compile(shape, re.I) for shape in shapes]


@cache
def _months() -> dict[str, list[str]]:
    """A name may be two months: listopad is November in Poland and October in Croatia."""
    from babel import Locale

    months: dict[str, list[str]] = defaultdict(
        list, mrz=["3"], setiembre=["9"]
    )  # which Babel lacks
    for language in _LANGUAGES.split():
        for widths in Locale.parse(language).months.values():
            for month, name in (*widths["wide"].items(), *widths["abbreviated"].items()):
                name = name.lower().rstrip(".").split()[-1]
                for each in {name, _bare(name)}:
                    if len(each) > 2 and str(month) not in months[each]:
                        months[each].append(str(month))
    return dict(months)


def _bare(name: str) -> str:
    """Without the accents that capitals and OCR lose."""
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", name.upper().lower()))
