"""Numbers as people write them, in any country. Nothing else in the package reads one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property

POINTS = (".", ",")
SCALES = {
    word: 10**power
    for power, words in (
        (3, "thousand thousands tsd"),
        (4, "万"),
        (5, "lakh lakhs"),
        (6, "million millions mn mio millionen"),
        (7, "crore crores"),
        (8, "亿 億"),
        (9, "billion billions bn mrd milliarden"),
        (12, "trillion trillions tn"),
    )
    for word in words.split()
}

_SPACES = " \u00a0\u2007\u2009\u202f"
_PLAIN = str.maketrans(f"{_SPACES}’ʼ٬．٫", " " * len(_SPACES) + "'''..")
_CODES = """
    AED ARS AUD BDT BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR JPY KES KRW
    MXN MYR NGN NOK NTD NZD PHP PKR PLN QAR RMB RON RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR
    Dh Fr Ft Kč Kr kr KSh RM Rp Rs Sh Tk TL zł
"""
_SAME_UNIT = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "INR": "₹", "Rs": "₹", "Fr": "CHF"}
_SAME_UNIT |= {"JPY": "¥", "CNY": "¥", "RMB": "¥", "￥": "¥", "％": "%", "٪": "%"}

# For patterns that hold a number among other things; `read_digits` gives the value of DIGITS.
CURRENCY = (
    r"(?-i:(?:\b[A-Z]{1,2})?\$|[£¥￥฿\u20a0-\u20bf]"
    rf"|(?<![A-Za-z])(?:(?:Rs|Fr)\.|{'|'.join(_CODES.split())})(?![A-Za-z]))"
)
DIGITS = (
    rf"(?:(?:[1-9]\d{{0,2}}(?:[{_SPACES}]\d{{3}}(?!\d))+|\d+|(?<![\w.)])(?=\.\d))"
    r"(?:[.,'’ʼ٬．٫]\d+)*+)"
)

_GAP = f"[{_SPACES}]?"
_MINUS = "[-−–‑－]"
# After anything else, a dash belongs to a range, a date or a code: 5-7, 5%-7%, COVID-19.
_SIGN = rf"(?<![^\s(\[{{=:;,|*_`~≈<>\"“\u3000-\u9fff：，])(?:{_MINUS}|\+)"
_NUMBER = re.compile(
    rf"(?P<sign>{_SIGN}|^−{_GAP})?(?:(?P<before>{CURRENCY}){_GAP})?"
    rf"(?P<open>\((?P<inner_sign>{_MINUS}|\+)?(?:(?P<inside>{CURRENCY}){_GAP})?)?"
    rf"(?(before)(?P<late_sign>{_MINUS})?)(?P<digits>{DIGITS})"
    rf"(?:(?<=[.,]\d\d)(?P<last_sign>{_MINUS})(?!\S)|[.,]{_MINUS}(?!\w))?"  # 18.75- and 12,-
    rf"(?:{_GAP}(?P<after>[%％٪]|{CURRENCY}(?!\d)))?"
    rf"(?(open)\)(?:{_GAP}(?P<outside>%|{CURRENCY}(?!\d)))?)"
)
_WHOLE = re.compile(r"\d*|(?!0)\d{1,3}(?:([.,' ])\d{3}(?:\1\d{3})*|(?:,\d\d)+,\d{3})")  # Indian too
_YEAR = re.compile(r"\((?:1[89]|20)\d\d\)")
_SCALE = re.compile(rf" ?(?:[mb]|{'|'.join(SCALES)})\b", re.I)
_CONTEXT = 40
# Brackets after a word or a number may only be an aside, "June (310)", but not in "was (310)".
_LEADS_TO_ASIDE = re.compile(r"(?<!\bis)(?<!\bwas|\bare)(?<!\bwere)(?<!\bof|\bto)(?<=[\w%]) ?\Z")

_FALL = r"decreas\w+|declin\w+|drop\w*|fall\w*|fell|down|reduc\w+|loss|lost|deficit|shr[aiu]nk"
_RISE = r"increas\w+|ris(?:es?|en|ing)|rose|gr[eo]w\w*|gain\w*|up"
FALLING, RISING = (re.compile(rf"\b(?:{words})\b", re.I) for words in (_FALL, _RISE))
_AMOUNT_FOLLOWS = r"(?: (?:by|of|is|was))?:? (?:about |around |roughly )?\**\Z"


@dataclass(frozen=True)
class Number:
    """`values` has every fair reading, the likeliest first: 1,250 is 1250 or 1.25.

    It is empty for digits that make no one number, such as 24.12.2020. A percentage keeps its
    size: 25% is 25.
    """

    span: tuple[int, int]
    written: str  # with its sign, brackets and unit
    digits: str
    values: tuple[Decimal, ...]
    unit: str = ""  # "%" or a currency
    sign: str = ""  # "+", "-", or "(" for brackets

    @property
    def value(self) -> Decimal:
        return self.values[0]

    @cached_property
    def parts(self) -> tuple["Number", ...]:
        """The several numbers that it may be: 120 185, or 24.12.2020."""
        is_spaced = len(self.digits.split()) > 1
        if self.values and (not is_spaced or "(" in self.written):
            return ()
        offset = self.written.index(self.digits)
        parts = []
        for piece in re.finditer(r"\S+" if is_spaced else r"\d+", self.digits):
            # The sign stays with the first: -120 185.
            start = offset + piece.start() if piece.start() or not self.values else 0
            at = self.span[0] + start
            for found in find_numbers(self.written[start : offset + piece.end()]):
                for part in found.parts or [found]:
                    parts.append(replace(part, span=(at + part.span[0], at + part.span[1])))
        return tuple(parts)

    @property
    def is_code(self) -> bool:
        """Whether leading zeros are part of it: 0012 is not 12."""
        return bool(re.match(r"0\d\d", self.digits))


def read_digits(digits: str, point: str) -> Decimal | None:
    """The value where `point` is the decimal mark, if the digits can be read that way."""
    whole, _, fraction = digits.translate(_PLAIN).partition(point)
    if not _WHOLE.fullmatch(whole) or not (fraction or whole[-1:]).isdecimal():
        return None
    return Decimal(re.sub(r"\D", "", whole) + "." + fraction)


def parse_number(text: str, point: str = "") -> Number | None:
    """The number that is the whole of `text`. See `find_numbers` for `point`."""
    text = text.strip()
    found = _NUMBER.fullmatch(text)
    number = _number(found, point, bool(point)) if found else None
    return number if number and number.values else None


def find_numbers(text: str, point: str = "") -> list[Number]:
    """Every number, in order. `point` is the decimal mark, if known: it settles 1,250 and 1.250.

    Otherwise the other numbers hint at it, and one as plain as 1,234.56 or $3.50 settles it.
    """
    found = list(_NUMBER.finditer(text))
    hint = point or decimal_mark(match["digits"] for match in found)
    is_settled = bool(point) or any(map(_shows_mark, found))
    return [_number(match, hint, is_settled) for match in found]


def decimal_mark(digits: Iterable[str]) -> str:
    """The only mark with which all of these can be read, or nothing."""
    fits = {point for each in digits if len(points := _points(each)) == 1 for point in points}
    return fits.pop() if len(fits) == 1 else ""


def direction(number: Number, text: str) -> int:
    """-1 or 1 if a sign or English words make it a fall or a rise: "fell by 7", "a 7% rise"."""
    if number.sign == "+" or (number.sign and number.values and number.value < 0):
        return 1 if number.sign == "+" else -1
    start, end = number.span
    before, after = text[max(0, start - _CONTEXT) : start], text[end : end + _CONTEXT]
    for way, words in ((-1, FALLING), (1, RISING)):
        leads = re.search(words.pattern + _AMOUNT_FOLLOWS, before, re.I)
        if leads or re.match(rf"\**(?: \w+illion)? {words.pattern}(?! (?:to|by) )", after, re.I):
            return way
    return 0


def _points(digits: str) -> list[str]:
    return [point for point in POINTS if read_digits(digits, point) is not None]


def _unit(found: re.Match[str]) -> str:
    unit = next(filter(None, found.group("before", "inside", "after", "outside")), "").rstrip(".")
    return _SAME_UNIT.get(unit, unit)


def _shows_mark(found: re.Match[str]) -> bool:
    """A bare 3.1 may number a section, and 1,2 may be a list."""
    is_amount = bool(_unit(found)) or len(re.findall(r"[.,]", found["digits"])) > 1
    return is_amount and len(_points(found["digits"])) == 1


def _number(found: re.Match[str], point: str, is_settled: bool) -> Number:
    digits, unit = found["digits"], _unit(found)
    is_euros = unit == "€" and "," not in digits and not _SCALE.match(found.string, found.end())
    first = point or ("," if is_euros else ".")  # €1.200 is seldom a euro and a fifth
    points = sorted(_points(digits), key=lambda each: each != first)
    sizes = [read_digits(digits, each) for each in points[: 1 if point and is_settled else 2]]
    sign, negatives = _signs(found)
    values = (
        size.copy_negate() if negative and size else size
        for negative in negatives
        for size in sizes
        if size is not None
    )
    return Number(found.span(), found[0], digits, tuple(dict.fromkeys(values)), unit, sign)


def _signs(found: re.Match[str]) -> tuple[str, tuple[bool, ...]]:
    """The sign as written, and whether the number is negative on each reading."""
    if sign := next(filter(None, found.group("sign", "inner_sign", "late_sign", "last_sign")), ""):
        return ("+", (False,)) if sign == "+" else ("-", (True,))
    text, start = found.string, found.start()
    is_dialling_code = re.match(r" ?\d{3,4}[- ]\d{4}", text[found.end() : found.end() + _CONTEXT])
    if not found["open"] or is_dialling_code:
        return "", (False,)
    before = text[max(0, start - _CONTEXT) : start].replace("*", "")
    may_be_aside = not found["before"] and _LEADS_TO_ASIDE.search(before)
    return "(", (False, True) if may_be_aside or _YEAR.fullmatch(found[0]) else (True,)
