"""Recomputing the arithmetic that a step states. If any fair reading is right, it passes."""

import ast
import math
import operator
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from itertools import count, product
from typing import Any

from vlm_demo.core.numbers import POINTS, find_numbers, read_digits
from vlm_demo.tasks.reason.equations import MEASURE, Equation, Expression, Token, find_equations

_ESTIMATE_TOLERANCE = Fraction(5, 100)
_ROUNDED_OPERAND_TOLERANCE = Fraction(2, 100)
_CONVERSION_TOLERANCE = Fraction(2, 100)
_ESTIMATE = re.compile(
    r"\b(?:approx|rough|estimat|round(?! \d+ ?[:,)] )|nearest|(?:about|around) \W?\d)|~", re.I
)
# With one of these words, a negative value may be given by its size alone.
_DIRECTION = re.compile(
    r"\b(?:differ|gap|apart|absolute|distance|decreas|declin|drop|reduc|loss|los[te]|deficit|fall|"
    r"fell|down|fewer|less|lower|smaller|cheaper|short|below|under|behind|ow(?:e|ing)|debt|sav[ei]|"
    r"discount|shr[aiu]nk|over(?:spen|dra| budget))",
    re.I,
)
_GROWTH = re.compile(r"\b(?:increas|gr[eo]w|ris[ei]|rose|gain|chang|more|higher|larger|up\b)", re.I)
_SHARE = re.compile(r"\b(?:per ?cent|pct|share|rate\b|proportion|margin)|%", re.I)
# What else a side's shape may mean.
_REREADINGS = (
    (r"^([^/]+)/([^/]+)$", r"(\1)/(\2)"),  # a fraction on one line, without its brackets
    (r"^([^/]+)/([^/*]+)(\*[^/]+)$", r"(\1)/(\2)\3"),  # the same, times 100
    (r"\(([np])\)", r"(-\1)"),  # an accountant's minus
)
# Units that convert into one another, by their names, with their sizes.
_UNITS = (
    {"mg milligram": 0.001, "gram": 1, "oz ounce": 28.35, "lb pound": 453.6}
    | {"kg kilogram": 1000, "ton tonne": 1e6, "short-ton": 907_185},
    {"mm millimetre millimeter": 0.001, "cm centimetre centimeter": 0.01, "inch inche": 0.0254}
    | {"ft foot feet": 0.3048, "yd yard": 0.9144, "metre meter": 1}
    | {"km kilometre kilometer": 1000, "mi mile": 1609.3},
    {"ml millilitre milliliter": 0.001, "cl": 0.01, "litre liter": 1, "gallon": 3.785, "m³": 1000},
    {"millisecond": 0.001, "sec second": 1, "min minute": 60, "hr hour": 3600, "day": 86_400}
    | {"week": 604_800, "month": 2_629_800, "year": 31_557_600, "decade": 315_576_000},
    {"cent pence": 0.01, "dollar euro pound": 1, "thousands": 1000, "millions": 1e6},
    {"° degree": 1, "radian": 57.296},
)
_OPERATIONS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_UNREADABLE = (SyntaxError, ValueError, ZeroDivisionError)
_MAX_DIGITS = 30
_SHOWN_PLACES = 2
_MAX_EXACT_PLACES = 6


@dataclass(frozen=True)
class Slip:
    """A wrong result, with the right one in the same style."""

    expression: str
    right: str
    wrong: str

    def __str__(self) -> str:
        return f"{self.expression} is {self.right}, not {self.wrong}."


def find_slips(*texts: str) -> list[Slip]:
    slips = (_slip(equation) for text in texts for equation in find_equations(text))
    return list(dict.fromkeys(filter(None, slips)))


def check_arithmetic(*texts: str) -> list[str]:
    """One sentence for each wrong result, such as `12 + 30 is 42, not 52.`"""
    return [str(slip) for slip in find_slips(*texts)]


def _slip(equation: Equation) -> Slip | None:
    left, readings, slips = equation.left, [equation], []
    if re.match(r"[-−–] ", left.text):  # probably a bullet, and possibly a sign
        readings.insert(
            0, replace(equation, left=Expression(left.text[2:], left.shape[1:], left.numbers))
        )
    # Where both fit and neither is right, the correction has the likelier decimal mark.
    numbers = [number for number in find_numbers(left.text) if number.values]
    is_likelier = all(read_digits(n.digits, ".") in (n.value, -n.value) for n in numbers)
    for reading, point in product(readings, POINTS if is_likelier else POINTS[::-1]):
        with suppress(*_UNREADABLE):
            if _holds(reading, point):
                return None
            slips.append(_correction(reading, point))
    return next(iter(slips), None)


def _read(number: Token, point: str) -> tuple[Fraction, int]:
    """Its value, where `point` is the decimal mark, and how many places it shows."""
    digits = number["digits"]
    is_code = len(digits) > _MAX_DIGITS or re.match(r"0\d", digits)
    if is_code or (value := read_digits(digits, point)) is None:
        raise ValueError(digits)
    return Fraction(value), -int(value.as_tuple().exponent)


def _evaluate(side: Expression, point: str, per: int = 1, compounds: bool = False) -> Fraction:
    """A percentage is a part in `per`. If it `compounds`, 80 + 10% is 88."""

    def is_percent(node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id.startswith("p")

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Name(name):
                size, _ = _read(side.numbers[int(name[1:])], point)
                return size / per if is_percent(node) else size
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(share, ast.Pow(), whole) if is_percent(share):
                return value(share) * per / 100 * value(whole)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATIONS:
                a, b = value(left), value(right)
                is_change = is_percent(right) and isinstance(sign, ast.Add | ast.Sub)
                if compounds and is_change and not side.shape.lstrip("(-").startswith("p"):
                    b *= a
                return Fraction(_OPERATIONS[type(sign)](a, b))
        raise ValueError(side.text)

    if "**" in side.shape:
        raise ValueError(side.text)
    # "of" binds as tightly as a power after a percentage, and multiplies after a fraction.
    formula = re.sub(r"(/n\)?)@", r"\1*", side.shape).replace("@", "**")
    indices = count()
    formula = re.sub("[np]", lambda letter: f"{letter[0]}{next(indices)} ", formula)
    return value(ast.parse(formula, mode="eval").body)


def _values(side: Expression, point: str) -> list[Fraction]:
    """What the side may mean, with the likeliest first."""
    values = [_evaluate(side, point, *way) for way in ((100, True), (100, False), (1, False))]
    shapes = [re.sub(pattern, meaning, side.shape) for pattern, meaning in _REREADINGS]
    for shape in set(shapes) - {side.shape}:
        with suppress(*_UNREADABLE):
            values.append(_evaluate(replace(side, shape=shape), point))
    return values


def _holds(equation: Equation, point: str) -> bool:
    values = _values(equation.left, point)
    if equation.right.operators:
        return _continues(equation, values, point)
    stated = _evaluate(equation.right, point)
    _, places = _read(equation.right.numbers[0], point)
    converted = _conversions(values[0], equation.new_unit.removesuffix("s"))
    if MEASURE.fullmatch(equation.new_unit) and not converted:
        return True  # such as megabytes, of operands that may be in anything
    if any(abs(value - stated) <= _CONVERSION_TOLERANCE * abs(value) for value in converted):
        return True
    if _is_label(equation, values[0], stated):
        return True
    values = _as_meant(values, equation) + converted
    return any(_rounds_to(value, stated, places, equation) for value in values)


def _conversions(value: Fraction, unit: str) -> list[Fraction]:
    """`value` in `unit`, for each other unit that it may have been in."""
    values = [
        value * Fraction(str(other)) / Fraction(str(size))
        for sizes in _UNITS
        for names, size in sizes.items()
        if unit in names.split()
        for other in sizes.values()
        if other != size
    ]
    if unit in ("°", "degree"):  # a full turn, or a temperature
        values += [value % 360, value * 9 / 5 + 32, (value - 32) * 5 / 9]
    return values


def _as_meant(values: list[Fraction], equation: Equation) -> list[Fraction]:
    """The values, and the other ways in which the wording allows them to be reported."""
    operators, context = equation.left.operators, equation.context
    has_direction = _DIRECTION.search(context)
    if "p" in equation.right.shape or ("/" in operators and _SHARE.search(context)):
        percents = [value * 100 for value in values]
        if "/" in operators and "-" not in operators and (has_direction or _GROWTH.search(context)):
            percents += [value - 100 for value in values + percents]  # 150 / 120 = 25% increase
        values = values + percents
    if has_direction or equation.right.shape.startswith("("):  # accountants bracket a loss
        values = values + [abs(value) for value in values]
    if equation.new_unit in ("days", "years") and "-" in operators:
        values = [*values, values[0] + 1]  # both ends counted
    return values


def _is_label(equation: Equation, value: Fraction, stated: Fraction) -> bool:
    """Whether the two sides may be a name and its reading, as in "18 - 24 = 45" or "3/15 = 45"."""
    left, in_percent = equation.left, "p" in equation.right.shape
    if in_percent and not (_has_share(left) or "/" in left.operators):
        return True  # "150 - 120 = 25%" skips a step
    if re.fullmatch(r"[^-–(]+ [-–] [^-–(]+", left.text) and len(left.numbers) == 2 and value < 0:
        only_the_sign_is_wrong = stated == -value and not _DIRECTION.search(equation.context)
        return stated >= 0 and not only_the_sign_is_wrong
    if re.fullmatch(r"[0-3]?\d/[0-3]?\d", left.text) and not in_percent:
        return stated.denominator == 1 and (value.denominator > 1 or stated > 2 * value)
    return False


def _has_share(side: Expression) -> bool:
    return "p" in side.shape or any(number["digits"] == "100" for number in side.numbers)


def _continues(equation: Equation, values: list[Fraction], point: str) -> bool:
    """Whether the right side rewrites the left, or carries its result into a further sum."""
    left, right = equation.left, equation.right
    shown = [_read(number, point) for number in right.numbers]
    both_divide = "/" in left.operators and "/" in right.operators
    is_rounded = both_divide or any(places for _, places in shown)
    tolerance = _ROUNDED_OPERAND_TOLERANCE if is_rounded else Fraction(0)
    if _is_estimate(equation):
        tolerance = 2 * _ESTIMATE_TOLERANCE
    if _has_share(left) or _has_share(right):
        values = [value * scale for value in values for scale in (1, 100, Fraction(1, 100))]
    if _DIRECTION.search(equation.context):
        values = values + [abs(value) for value in values]
    others = _values(right, point)
    return any(
        any(abs(value - other) <= tolerance * abs(value) for other in others)
        or any(_rounds_to(abs(value), number, places, equation) for number, places in shown)
        for value in values
    )


def _is_estimate(equation: Equation) -> bool:
    return equation.relation == "≈" or bool(_ESTIMATE.search(equation.context))


def _rounds_to(value: Fraction, stated: Fraction, places: int, equation: Equation) -> bool:
    unit, error = Fraction(1, 10**places), abs(value - stated)
    is_estimate = _is_estimate(equation)
    # A count of things may be rounded up: 10 / 3 = 4 buses.
    may_round_up = is_estimate or (not places and bool(equation.right.units[-1]))
    if error < unit and (may_round_up or math.trunc(value / unit) * unit == stated):
        return True
    if is_estimate and error <= _ESTIMATE_TOLERANCE * abs(value):
        return True
    if is_estimate or (value.denominator > 1 and "/" in equation.left.operators):
        while stated and not places and stated % (unit * 10) == 0:  # 10,000 / 3 = 3,300
            unit *= 10
    return error <= unit / 2


def _correction(equation: Equation, point: str) -> Slip:
    left, right, stated = equation.left, equation.right, equation.right.numbers[0]
    value = _values(left, point)[0]
    shown, places = _read(stated, point)
    in_percent = bool(stated["percent"]) and not right.operators
    if "n" not in left.shape and not left.operators.strip("+-"):
        value, in_percent = value * 100, True
    elif in_percent and shown**2 > 100 * value**2:  # nearer in ratio to 100 times the value
        value *= 100
    amount = "-" * (value < 0) + (stated["sign"] or "") + _format(value, places, point, equation)
    wrong = right.text
    if len(right.shape) <= 2 and not equation.scale:  # the word after it need not be its unit
        wrong = "".join(wrong.partition(stated["digits"])[:2]) + "%" * bool(stated["percent"])
    return Slip(left.text, amount + "%" * in_percent + equation.scale, wrong)


def _format(value: Fraction, places: int, point: str, equation: Equation) -> str:
    """Its size in the equation's own style, exactly where a few places allow."""
    value = abs(value)
    exact = (p for p in range(places, _MAX_EXACT_PLACES + 1) if (value * 10**p).denominator == 1)
    leading_zeros = len(str(int(1 / value))) - 1 if 0 < value < 1 else 0
    places = next(exact, max(places, _SHOWN_PLACES + leading_zeros))
    number = Decimal(f"{round(value * 10**places)}e-{places}")
    written = "".join(each["digits"] for each in equation.numbers)
    separator = re.sub(rf"[\d{point}]", "", written)[:1]
    return f"{number:,f}".translate({ord("."): point, ord(","): separator})
