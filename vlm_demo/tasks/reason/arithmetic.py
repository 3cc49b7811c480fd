"""Recomputing the arithmetic that a step states. If any fair reading is right, it passes."""

import ast
import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

from vlm_demo.core.numbers import CURRENCY, DIGITS, POINTS, SCALES, decimal_mark, read_digits

_BRACED = r"\{([^{}]{0,200})\}"
_AMOUNT = rf"(?:{CURRENCY} ?)?{DIGITS}"
_LABELLED = rf"(?:(?!of\b|sqrt|log)[^\W\d]\w{{1,30}} ){{1,4}}\(({_AMOUNT}%?)\)"
_IN_WORDS = rf"(?i)(^|[.:,] |so )the %s (?:of|between) ({_AMOUNT}) and ({_AMOUNT})(?= is )"
_REWRITES = (
    (r"\{,\}", ","),
    (rf"\\(?:text|textbf|mathrm|mathbf|boxed){_BRACED}", r"\1"),
    (rf"\\[dt]?frac{_BRACED}{_BRACED}", r"((\1)/(\2))"),
    (r"\\times|\\cdot|\b(?:times|multiplied by)\b|(?<=[\d)] )x(?= [\d(])|[·⋅]", "×"),
    (r"\\div|\bdivided by\b", "÷"),
    (r"\bplus\b", "+"),
    (r"(?<=[\d)%] )minus\b", "−"),
    (_IN_WORDS.replace("%s", "sum"), r"\1\2 + \3"),
    (_IN_WORDS.replace("%s", "difference"), r"\1\2 − \3"),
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
    r"(?i)(?:[\w.^*√²³!]|\d[: ]|\d : |(?:[+×*/÷]|\S [-−–]|(?:\d|half|average|mean) of)\s+"
    r"|(?:off|sqrt|log|rows?|week) |[+×\d] (?!is|was|and)[^\W\d]+ |\d\n[-+] )\Z"
)
_GOES_ON = re.compile(
    r"[(^²³!]|:\d| ?[-−–+×*/÷] ?[\w(]| ?(?![kMB]|a \w)[^\W\d]\b| \(?(?!and)\w+ ?\d| ?[ap]m\b"
)
# Dates and years; ranges and scores; "6 ÷ 2/3" and "10% + 80", which have no one meaning.
_NO_SUM = re.compile(
    r"\A(?:(?:19|20)\d\d\b\W{0,3}){2}|\b(?:19|20)\d\d[-/]\d\d?\b|\d+([-/])\d+\1\d"
    r"|\A\d(?: ?- ?|/)\d\d? =|÷ ?\d+/\d|\A[\d.]+% ?\+[^%]+=|= [\d.]+[-–]\d|\A\([\d.]+\)"
)
_REREADINGS = (  # what else a side may mean
    (r"\A([^/]+)/([^/×]+)", r"(\1)/(\2)"),  # a fraction on one line, without its brackets
    (rf"\(({DIGITS})\)", r"(-\1)"),  # an accountant's minus
    (r"\A", "-"),  # a sign that was taken for a bullet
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
        text = slip.right.join(text.rsplit(slip.wrong, 1))
    return text


def _slips(text: str) -> Iterator[Slip]:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.M)
    for run in _RUN.finditer(text):
        before, after = text[max(0, run.start() - 40) : run.start()], text[run.end() :][:40]
        sides = re.split(" ?[=≈] ?", re.sub(r"\A\(([^()]*=[^()]*)\)\Z", r"\1", run[0]))
        if len(sides) == 2 and re.fullmatch(rf"(?!20\d\d){DIGITS}", sides[0]):
            sides = [] if before.strip()[-1:].isalpha() else sides[::-1]  # 450 = 120 + 310
        sides = sides[bool(_BEGAN_EARLIER.search(before)) : -1 if _GOES_ON.match(after) else None]
        unit = "".join(re.findall(r"\A ?([^\W\d]+|°)", after))
        for left, right in pairwise(sides):
            units = [found.strip() for found in re.findall(_UNIT, f"{left} =") if "(" not in found]
            is_even = len(units) == len(_NUMBER.findall(left)) and "×" not in left
            currencies = {*re.findall(CURRENCY, run[0]), *re.findall("dollar|euro", unit)}
            is_mixed = {*units} - {unit} or (unit in (*SCALES, *"kMB°") and not is_even)
            is_sum = re.search(rf".(?:{_SIGN})", left) and not _NO_SUM.search(f"{left} = {right}")
            if is_sum and not is_mixed and len(currencies) < 2:
                is_estimate = bool(re.search(r"(?i)≈|\b(?:approx|rough|estimat)", before + run[0]))
                scale = after[: after.index(unit) + len(unit)] * (unit in (*SCALES, *"kMB"))
                for shown in _judged(left, right, is_estimate, bool(unit and not units)):
                    yield Slip(left, shown + scale, right + scale)


def _judged(left: str, right: str, is_estimate: bool, has_new_unit: bool) -> list[str]:
    """The right result, with the likelier decimal mark, unless the sum holds with either."""
    slips, written = [], _NUMBER.findall(right)[0][0]
    likelier = decimal_mark(re.findall(DIGITS, f"{left}; {right}")) or ("," if "€" in left else ".")
    for point in sorted(POINTS, key=lambda point: point != likelier):
        with suppress(SyntaxError, ValueError, ArithmeticError):
            meant = re.sub(r"\A([^%]+) ([-−+] \S+%)\Z", r"(\1) × (1 \2)", left)  # 80 + 10% is 88
            value = _evaluate(meant, point, 1 if "%" in right else 100)
            readings, converted = [value, _evaluate(left, point)], []
            for pattern, meaning in _REREADINGS:
                readings.append(_evaluate(re.sub(pattern, meaning, left), point))
            if "%" in right or re.search("[/÷]", left):  # as a share, or as the rise that it shows
                readings += [100 * r - part for r in readings for part in (0, 100)]
            for factor in map(Decimal, _CONVERSIONS if has_new_unit else ()):
                converted += [value * factor, value / factor]
            stated, first = _evaluate(right, point), _evaluate(written, point)
            places = -int(first.as_tuple().exponent)
            room = Decimal(1).scaleb(-places) / (1 if re.search("[/÷]", left) else 2)
            share = Decimal("0.05" if is_estimate else "0.011" if abs(stated) != first else "0.0")
            is_round = "/" in left and first % 100 == 0  # 10,000 / 3 = 3,300
            room = max(room, share * abs(value), is_round * value / 50)
            # A fall or a gap may be given by its size alone, and a sum may go on from its result.
            if any(abs(abs(r) - abs(said)) < room for r in readings for said in (stated, first)):
                return []
            is_converted = any(abs(each - stated) <= abs(stated) / 100 for each in converted)
            is_converted |= has_new_unit and 3 * stated < value  # 45 + 45 = 1 hour and a half
            is_range = value < 0 < stated and re.fullmatch(r"\d+ ?[-–] ?\d+", left)
            if is_converted or is_range or ("%" in right and not re.search("[/÷%]", left)):
                return []  # "18 - 24 = 45" is an age group, and "150 - 120 = 25%" skips a step
            value *= 100 if "%" in right and stated**2 > 100 * value**2 else 1
            exact = round(value, max(2, places, 1 - value.adjusted())).normalize()
            shown = f"{exact:,.{max(places, -int(exact.as_tuple().exponent))}f}"
            marks = {ord("."): point, ord(","): re.sub(rf"[\d{point}]", "", written)[:1]}
            lead = "" if abs(stated) != first else right.partition(written)[0].strip("-−(")
            slips.append(lead + shown.translate(marks) + "%" * ("%" in right))
    return slips[:1]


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
