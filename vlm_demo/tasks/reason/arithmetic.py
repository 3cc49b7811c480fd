"""Recomputing the arithmetic that a step states. If any fair reading is right, it passes."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction

from vlm_demo.core.numbers import POINTS, find_numbers, read_digits
from vlm_demo.tasks.reason.equations import Claim, Side, find_claims
from vlm_demo.tasks.reason.expressions import (
    Percent,
    Token,
    UnreadableError,
    conversions,
    evaluate,
    read,
)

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
_OPEN, _CLOSE, _MINUS = (Token(kind, kind, 0, 0) for kind in "()-")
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
    slips = (_slip(claim) for text in texts for claim in find_claims(text))
    return list(dict.fromkeys(filter(None, slips)))


def check_arithmetic(*texts: str) -> list[str]:
    """One sentence for each wrong result, such as `12 + 30 is 42, not 52.`"""
    return [str(slip) for slip in find_slips(*texts)]


def _slip(claim: Claim) -> Slip | None:
    problems = []
    # Where both fit and neither is right, the correction has the likelier decimal mark.
    numbers = [number for number in find_numbers(claim.left.text) if number.values]
    is_likelier = all(read_digits(n.digits, ".") in (n.value, -n.value) for n in numbers)
    points = POINTS if is_likelier else POINTS[::-1]
    for reading in _bullet_readings(claim):
        for point in points:
            try:
                if _holds(reading, point):
                    return None
                problems.append(_correction(reading, point))
            except UnreadableError:
                continue
    return problems[0] if problems else None


def _bullet_readings(claim: Claim) -> list[Claim]:
    """The dash of "- 12 + 30" is probably a bullet, and possibly a sign."""
    left = claim.left
    if left.is_negative and left.text[1] == " ":
        return [replace(claim, left=Side(left.tokens[1:], left.text[2:])), claim]
    return [claim]


def _holds(claim: Claim, point: str) -> bool:
    values = _values(claim.left, point)
    if claim.right.operators:
        return _continues(claim, values, point)
    stated = evaluate(claim.right.tokens, point, Percent.UNIT)
    _, places = read(claim.right.numbers[0].digits, point)
    if _is_label(claim, values[0], stated):
        return True
    converted = conversions(values[0], claim.new_unit)
    if any(abs(value - stated) <= _CONVERSION_TOLERANCE * abs(value) for value in converted):
        return True
    values = _as_meant(values, claim) + converted
    return any(_rounds_to(value, stated, places, claim) for value in values)


def _as_meant(values: list[Fraction], claim: Claim) -> list[Fraction]:
    """The values, and the other ways in which the wording allows them to be reported."""
    is_ratio = claim.left.uses("/")
    has_direction = _DIRECTION.search(claim.context)
    if claim.right.numbers[0].percent or (is_ratio and _SHARE.search(claim.context)):
        percents = [value * 100 for value in values]
        if (
            is_ratio
            and not claim.left.uses("-")
            and (has_direction or _GROWTH.search(claim.context))
        ):
            percents += [value - 100 for value in values + percents]  # 150 / 120 = 25% increase
        values = values + percents
    if has_direction or claim.right.tokens[0].kind == "(":  # accountants bracket a loss
        values = values + [abs(value) for value in values]
    if claim.new_unit in ("days", "years") and claim.left.uses("-"):
        values = [*values, values[0] + 1]  # both ends counted
    return values


def _values(side: Side, point: str) -> list[Fraction]:
    """What the side may mean, with the likeliest first."""
    values = [evaluate(side.tokens, point, percent) for percent in Percent]
    kinds = [operator.kind for operator in side.operators]
    if set(kinds[:-1]) == {"+"} and kinds[-1] == "/" and side.tokens[-1].text == str(len(kinds)):
        # An average, written without its brackets.
        values.append(evaluate(side.tokens[:-2], point, Percent.UNIT) / len(kinds))
    for tokens in (*_as_fractions(side), _as_accounts(side)):
        with suppress(UnreadableError):
            values.append(evaluate(tokens, point, Percent.UNIT))
    return values


def _as_fractions(side: Side) -> list[tuple[Token, ...]]:
    """A fraction copied onto one line may have lost its brackets: "8 - 2 / 4 - 1"."""
    kinds = [token.kind for token in side.tokens]
    if kinds.count("/") != 1:
        return []
    bar = kinds.index("/")
    top, slash, rest = side.tokens[:bar], side.tokens[bar], side.tokens[bar + 1 :]
    # The denominator may stop short of a closing "× 100".
    ends = [len(rest), *(index for index, token in enumerate(rest) if token.kind == "*")]
    return [
        (_OPEN, *top, _CLOSE, slash, _OPEN, *rest[:end], _CLOSE, *rest[end:]) for end in ends[:2]
    ]


def _as_accounts(side: Side) -> tuple[Token, ...]:
    """In "100 + (30)", the brackets may be an accountant's minus."""
    tokens = list(side.tokens)
    for index in reversed(range(len(tokens))):
        if [token.kind for token in tokens[index : index + 3]] == ["(", "number", ")"]:
            tokens.insert(index + 1, _MINUS)
    return tuple(tokens)


def _is_label(claim: Claim, value: Fraction, stated: Fraction) -> bool:
    """Whether the two sides may be a name and its reading, as in "18 - 24 = 45" or "3/15 = 45"."""
    left = claim.left
    numbers = left.numbers
    is_share = any(number.percent or number.digits == "100" for number in numbers)
    if claim.right.numbers[0].percent and not is_share and not left.uses("/"):
        return True  # "150 - 120 = 25%" skips a step
    if re.fullmatch(r"[^-–(]+ [-–] [^-–(]+", left.text) and len(numbers) == 2 and value < 0:
        only_the_sign_is_wrong = stated == -value and not _DIRECTION.search(claim.context)
        return stated >= 0 and not only_the_sign_is_wrong
    if re.fullmatch(r"[0-3]?\d/[0-3]?\d", left.text) and not claim.right.numbers[0].percent:
        return stated.denominator == 1 and (value.denominator > 1 or stated > 2 * value)
    return False


def _continues(claim: Claim, values: list[Fraction], point: str) -> bool:
    """Whether the right side rewrites the left, or carries its result into a further sum."""
    right = claim.right
    shown = [read(number.digits, point) for number in right.numbers]
    is_rounded = any(places for _, places in shown) or (right.uses("/") and claim.left.uses("/"))
    tolerance = _ROUNDED_OPERAND_TOLERANCE if is_rounded else Fraction(0)
    if _is_estimate(claim):
        tolerance = 2 * _ESTIMATE_TOLERANCE
    if any(
        number.percent or number.digits == "100" for number in claim.left.numbers + right.numbers
    ):
        values = [value * scale for value in values for scale in (1, 100, Fraction(1, 100))]
    if _DIRECTION.search(claim.context):
        values = values + [abs(value) for value in values]
    others = _values(right, point)
    return any(
        any(abs(value - other) <= tolerance * abs(value) for other in others)
        or any(_rounds_to(abs(value), number, places, claim) for number, places in shown)
        for value in values
    )


def _is_estimate(claim: Claim) -> bool:
    return claim.relation == "≈" or bool(_ESTIMATE.search(claim.context))


def _rounds_to(value: Fraction, stated: Fraction, places: int, claim: Claim) -> bool:
    unit = Fraction(1, 10**places)
    error = abs(value - stated)
    is_estimate = _is_estimate(claim)
    # A count of things may be rounded up: 10 / 3 = 4 buses.
    may_round_up = is_estimate or (not places and bool(claim.right.numbers[-1].unit))
    if error < unit and (may_round_up or math.trunc(value / unit) * unit == stated):
        return True
    if is_estimate and error <= _ESTIMATE_TOLERANCE * abs(value):
        return True
    if is_estimate or (value.denominator > 1 and claim.left.uses("/")):
        while stated and not places and stated % (unit * 10) == 0:  # 10,000 / 3 = 3,300
            unit *= 10
    return error <= unit / 2


def _correction(claim: Claim, point: str) -> Slip:
    left, stated = claim.left, claim.right.numbers[0]
    value = evaluate(left.tokens, point, Percent.CHANGE)
    in_percent = stated.percent and not claim.right.operators
    shown, places = read(stated.digits, point)
    if all(number.percent for number in left.numbers) and not left.uses("*", "/", "of"):
        value, in_percent = value * 100, True
    elif in_percent and shown**2 > 100 * value**2:  # nearer in ratio to 100 times the value
        value *= 100
    digits = _format(abs(value), places, point, claim)
    sign = "-" if value < 0 else ""
    currency = stated.text[: stated.text.index(stated.digits)]
    right = f"{sign}{currency}{digits}{'%' * in_percent}{claim.scale}"
    wrong = claim.right.text if claim.scale else _quoted(claim.right)
    return Slip(left.text, right, wrong)


def _quoted(side: Side) -> str:
    """A stated result without the word after it, which need not be its unit."""
    if side.operators or len(side.tokens) > 2:
        return side.text
    number = side.numbers[0]
    return side.text[: side.text.index(number.digits)] + number.digits + "%" * number.percent


def _format(value: Fraction, places: int, point: str, claim: Claim) -> str:
    """Write a value in the claim's own style, exactly where a few places allow."""
    exact = (p for p in range(places, _MAX_EXACT_PLACES + 1) if (value * 10**p).denominator == 1)
    leading_zeros = len(str(int(1 / value))) - 1 if 0 < value < 1 else 0
    places = next(exact, max(places, _SHOWN_PLACES + leading_zeros))
    number = Decimal(f"{round(value * 10**places)}e-{places}")
    written = "".join(n.digits for n in claim.left.numbers + claim.right.numbers)
    separator = re.sub(rf"[\d{point}]", "", written)[:1]
    return f"{number:,f}".translate({ord("."): point, ord(","): separator})
