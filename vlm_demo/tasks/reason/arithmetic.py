"""Recomputing the arithmetic that a step states. If any fair reading is right, it passes."""

import ast
import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import ROUND_DOWN, Decimal
from itertools import pairwise
from typing import Any, NamedTuple

from vlm_demo.core.numbers import (
    CURRENCY,
    DIGITS,
    POINTS,
    SCALES,
    decimal_mark,
    find_numbers,
    read_digits,
)

_BRACED = r"\{([^{}]{0,200})\}"
_AMOUNT = rf"(?:{CURRENCY} ?)?{DIGITS}"
_LABELLED = rf"(?:(?!of\b|sqrt|log)[^\W\d]\w{{1,30}} ){{1,4}}\(({_AMOUNT}%?)\)"
_IN_WORDS = rf"(?i)(^|[.:,] |so )the %s (?:of|between) ({_AMOUNT}) and ({_AMOUNT})(?= is )"
_REWRITES: tuple[tuple[str, Any], ...] = (
    (r"\{,\}", ","),
    (rf"\\(?:text|textbf|mathrm|mathbf|boxed){_BRACED}", r"\1"),
    (r"(?<![\w\\])\$([-(\d][^$\n]{0,200}[^\s$])\$(?!\d)", r"\1"),  # a formula, and no price
    (r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"(\1/\2)"),
    (rf"\\[dt]?frac{_BRACED}{_BRACED}", r"((\1)/(\2))"),
    (r"\\times|\\cdot|\b(?:times|multiplied by)\b|(?<=[\d)] )x(?= [\d(])|[·⋅]", "×"),
    (r"\\div|\bdivided by\b", "÷"),
    (r"\bplus\b", "+"),
    (r"(?<=[\d)%] )minus\b", "−"),
    (_IN_WORDS.replace("%s", "sum"), r"\1\2 + \3"),
    (_IN_WORDS.replace("%s", "difference"), lambda found: found[1] + _gap(found[2], found[3])),
    (r"(?i)\b(step \d\d?|in (?:19|20)\d\d) [-–] ", r"\1: "),
    (rf"\bequals\b|\n ?=|(?<=\d )is(?= {DIGITS}(?:[.,] |\.?$))", "="),
    (r"\\approx|= ?(?:~|about|approximately|roughly|around)", "≈"),
    (r"\\left|\\right|\\[()\[\]]|\$\$|`|\\(?=[%$])|^ ?(?:\d[.)]|[*•]) ", ""),
    (r"(?<![\d)*])\*{1,2}(?=[^\s*])|(?<=[^\s*])\*{1,2}(?![\d(*])", ""),  # emphasis
    (rf"(?<!of )\b{_LABELLED}(?= [-−–+×*/÷] {_LABELLED})", r"\1"),  # March (120) + June (310)
    (rf"(?<=[-−–+×*/÷] ){_LABELLED}", r"\1"),
)
_NUMBER = re.compile(rf"(?:{CURRENCY} ?)?({DIGITS})( ?%)?(?: {CURRENCY}(?!\d))?")
_SIGN = r"[-−–+×*/÷]|(?<=% )of"
_UNIT = rf"(?: ?[^\W\d_]{{1,20}}| \([^\W\d][^()\d]{{1,30}}\))(?= ?(?:{_SIGN}|[=≈]))"
_TERM = rf"[-−(]{{0,6}}{_NUMBER.pattern}(?:{_UNIT})?\){{0,6}}"
_RUN = re.compile(rf"{_TERM}(?: ?(?:{_SIGN}|[=≈]) ?{_TERM}){{0,60}}")
# Beside these, the numbers are only a part of something: algebra, a power, a time, a remainder.
_BEGAN_EARLIER = re.compile(
    r"(?i)(?:[^\W\u3040-\u9fff]|[.^*√²³!]|\d[: ]|\d : "
    r"|(?:[+×*/÷]|\S [-−–]|(?:\d|half|average|mean) of)\s+"
    r"|(?:off|sqrt|log|rows?|week) |[+×\d] (?!is|was|and)[^\W\d]+ |\d\n[-+] )\Z"
)
_GOES_ON = re.compile(
    r"[(^²³]|(?<=\D\d)!|:\d| ?[-−–+×*/÷] ?[\w(]| ?(?![kMB]|a \w)[^\W\d\u3040-\u9fff]\b"
    r"| \(?(?!and)\w+ ?\d| ?[ap]m\b"
)
# Dates, ranges and scores; "6 ÷ 2/3" and "10% + 80", which have no one meaning.
_NO_SUM = re.compile(
    r"\b(?:19|20)\d\d[-/]\d\d?\b|\d+([-/])\d+\1\d|\A\d-\d\d? =|\A\d - \d = \d+ points"
    r"|÷ ?\d+/\d|\A[\d.]+% ?\+[^%]+=|= [\d.]+[-–]\d|\A\([\d.]+\)"
)
_REREADINGS = (  # what else a side may mean
    (r"\A([^/]+)/([^/×]+)", r"(\1)/(\2)"),  # a fraction on one line, without its brackets
    (rf"\(({DIGITS})\)", r"(-\1)"),  # an accountant's minus
)
_CONVERSIONS = (7, 12, 24, 60, 100, 365, 1000, 1024, 3600, 10**6, 1.609, 2.205, 2.54, 3.281)
_OPERATIONS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub}
_OPERATIONS |= {ast.Mult: operator.mul, ast.Div: operator.truediv}


class Slip(NamedTuple):
    """A wrong result, with the right one."""

    expression: str
    right: str
    wrong: str

    def __str__(self) -> str:
        return f"{self.expression} is {self.right}, not {self.wrong}."


def check_arithmetic(*texts: str) -> list[str]:
    """One sentence for each wrong result, such as `12 + 30 is 42, not 52.`"""
    return [str(slip) for slip in find_slips(*texts)]


def find_slips(*texts: str) -> list[Slip]:
    return list(dict.fromkeys(slip for text in texts for slip in _slips(text)))


def corrected(text: str) -> str:
    for slip in find_slips(text):
        wrong = re.compile(rf"(?<!\d)(?<!\d[.,]){re.escape(slip.wrong)}(?![.,]?\d)")
        places = [found.start() for found in wrong.finditer(text)]
        later = [at for at in places if slip.expression in text[:at]]
        for at in reversed(later or places[-1:]):
            text = text[:at] + slip.right + text[at + len(slip.wrong) :]
    return text


def _gap(*amounts: str) -> str:
    return " − ".join(sorted(amounts, key=lambda each: find_numbers(each)[0].values, reverse=True))


def _slips(text: str) -> Iterator[Slip]:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.M)
    for run in _RUN.finditer(text):
        before, after = text[max(0, run.start() - 40) : run.start()], text[run.end() :][:40]
        sides = re.split(" ?[=≈] ?", re.sub(r"\A\(([^()]*=[^()]*)\)\Z", r"\1", run[0]))
        if len(sides) == 2 and re.fullmatch(rf"(?!20\d\d){DIGITS}", sides[0]):
            is_named = re.search(r"[^\W\d](?<!\bis)(?<!\bwas)\s*\Z", before)  # row 12 = …
            sides = [] if is_named else sides[::-1]  # 450 = 120 + 310
        goes_on = _GOES_ON.match(text, run.end(), run.end() + 40)
        sides = sides[bool(_BEGAN_EARLIER.search(before)) : -1 if goes_on else None]
        unit = "".join(re.findall(r"\A ?([^\W\d]+|°)", after))
        for left, right in pairwise(sides):
            units = [found.strip() for found in re.findall(_UNIT, f"{left} =") if "(" not in found]
            is_even = len(units) == len(_NUMBER.findall(left)) and "×" not in left
            currencies = {*re.findall(CURRENCY, run[0]), *re.findall("dollar|euro", unit)}
            is_mixed = {*units} - {unit} or (unit in (*SCALES, *"kMB°") and not is_even)
            is_sum = re.search(rf".(?:{_SIGN})", left) and not _NO_SUM.search(
                f"{left} = {right} {unit}"
            )
            if is_sum and not is_mixed and len(currencies) < 2:
                scale = after[: after.index(unit) + len(unit)] * (unit in (*SCALES, *"kMB"))
                wrong = re.sub(rf" {CURRENCY}\Z", "", right)
                for shown in _judged(left, right, before + run[0], "" if units else unit):
                    yield Slip(left, shown + scale, wrong + scale)


def _judged(left: str, right: str, context: str, new_unit: str) -> list[str]:
    """The right result, with the likelier decimal mark, unless the sum holds with either."""
    slips, written = [], _NUMBER.findall(right)[0][0]
    likelier = decimal_mark(re.findall(DIGITS, f"{left}; {right}")) or ("," if "€" in left else ".")
    for point in sorted(POINTS, key=lambda point: point != likelier):
        with suppress(SyntaxError, ValueError, ArithmeticError):
            readings = _readings(left, right, context, new_unit, point)
            value, stated, first = readings[0], _evaluate(right, point), _evaluate(written, point)
            if any(_rounds_to(each, stated, first, left, context) for each in readings):
                return []
            if _is_label(left, right, value, stated, new_unit) or (
                new_unit and _is_converted(value, stated)
            ):
                return []
            value *= 100 if "%" in right and stated**2 > 100 * value**2 else 1
            places = -int(first.as_tuple().exponent)
            exact = round(value, max(2, places, 1 - value.adjusted())).normalize()
            shown = f"{exact:,.{max(places, -int(exact.as_tuple().exponent))}f}"
            marks = {ord("."): point, ord(","): re.sub(rf"[\d{point}]", "", written)[:1]}
            lead = "" if abs(stated) != first else right.partition(written)[0].strip("-−(")
            slips.append(lead + shown.translate(marks) + "%" * ("%" in right))
    return slips[:1]


def _readings(left: str, right: str, context: str, new_unit: str, point: str) -> list[Decimal]:
    """What the left side may fairly come to, the likeliest first."""
    meant = re.sub(r"\A([^%]+) ([-−+] \S+%)\Z", r"(\1) × (1 \2)", left)  # 80 + 10% is 88
    sides = [left, *(re.sub(pattern, meaning, left) for pattern, meaning in _REREADINGS)]
    sides += [f"-{left}"] * (f"- {left}" in context)  # a bullet may be a sign
    readings = [_evaluate(meant, point, 1 if "%" in right else 100)]
    readings += [_evaluate(side, point) for side in sides]
    if "%" in right or re.search("[/÷]", left):  # as a share, or as the rise that it shows
        readings += [100 * each - part for each in readings for part in (0, 100)]
    if new_unit or "(" in right or re.search(r"[^\W\d]", context.rpartition("\n")[2]):
        readings += [abs(each) for each in readings]  # words may say that it is a fall or a gap
    return readings + [abs(readings[0]) + 1] * (new_unit in ("days", "years"))  # with both ends


def _rounds_to(value: Decimal, stated: Decimal, first: Decimal, left: str, context: str) -> bool:
    """`first` is the first number of the stated side."""
    step, divides = _last_place(first), re.search("[/÷]", left)
    room = abs(value) / 20 if re.search(r"(?i)≈|\b(?:approx|rough|estimat)", context) else 0
    if abs(stated) != first:  # the sum is written again, or goes on from its result
        if abs(value - stated) <= max(room, abs(value) / 50):
            return True
        value, stated = abs(value), first
    if divides and step == 1 and value % 1:  # 10 / 3 is 4 buses, and 10,000 / 3 is 3,300
        room = max(room, step, min(abs(value) / 20, _last_place(first.normalize()) / 2))
    is_cut = value.quantize(step, ROUND_DOWN) == stated and bool(divides)
    return is_cut or abs(value - stated) <= step / 2 or abs(value - stated) < room


def _last_place(number: Decimal) -> Decimal:
    return Decimal(1).scaleb(int(number.as_tuple().exponent))


def _is_label(left: str, right: str, value: Decimal, stated: Decimal, new_unit: str) -> bool:
    """Whether the sides may be a name and its reading: years, an age group or a day."""
    years = re.match(r"((?:19|20)\d\d)\W{1,3}((?:19|20)\d\d)\b", left)
    if years and abs(int(years[1]) - int(years[2])) <= 30 and new_unit != "years":
        return True
    if "%" in right:
        return not re.search("[/÷%]", left)  # or it skips a step, as in 150 - 120 = 25%
    if re.fullmatch(r"[0-3]?\d/[0-3]?\d", left):
        return not stated % 1 and bool(value % 1 or stated > 2 * value)
    return value < 0 < stated != -value and bool(re.fullmatch(r"\d+ ?[-–] ?\d+", left))


def _is_converted(value: Decimal, stated: Decimal) -> bool:
    """To a larger unit, the rest may follow: 45 + 45 = 1 hour and a half."""
    sizes = (size for by in map(Decimal, _CONVERSIONS) for size in (value * by, value / by))
    is_near = any(abs(size - stated) <= abs(stated) / 100 for size in sizes)
    return is_near or 0 < stated < min(Decimal(10), value / 3)


def _evaluate(side: str, point: str, per: int = 1) -> Decimal:
    """A percentage is a part in `per`."""

    def quoted(number: re.Match[str]) -> str:
        size = None if re.match(r"0\d|.{30}", number[1]) else read_digits(number[1], point)
        return f"('{size}'/'{per}')" if number[2] and per > 1 else f"'{size}'"

    def value(node: ast.expr) -> Decimal:
        match node:
            case ast.Constant(str(digits)):
                return Decimal(digits)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATIONS:
                return Decimal(_OPERATIONS[type(sign)](value(left), value(right)))
        raise ValueError(side)

    plain = _NUMBER.sub(quoted, re.sub(_UNIT, "", f"{side.replace('% of', '% ×')} =")[:-2])
    return value(ast.parse(plain.translate(str.maketrans("−–×÷", "--*/")), mode="eval").body)
