"""The expressions in a text: their tokens, and their exact values under each way of reading."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from fractions import Fraction

from vlm_demo.core.numbers import CURRENCY, DIGITS, find_numbers, read_digits

_BRACED = r"\{([^{}]{0,200})\}"
_MAX_NESTING = 4
_LATEX_GROUPS = (
    (re.compile(rf"\\(?:text|textbf|mathrm|mathbf|boxed){_BRACED}"), r"\1"),
    (re.compile(rf"\\[dt]?frac\{{({DIGITS})\}}\{{({DIGITS})\}}"), r"(\1/\2)"),
    (re.compile(rf"\\[dt]?frac{_BRACED}{_BRACED}"), r"((\1)/(\2))"),
)
_REWRITES = [
    (re.compile(pattern, re.M), replacement)
    for pattern, replacement in (
        (r"\\(?:times|cdot)(?![a-z])", "×"),
        (r"\\div(?![a-z])", "÷"),
        (r"\\approx(?![a-z])", "≈"),
        (r"\\(?:left|right)(?![a-z])|\\[()\[\]]|\$\$|`|&(?==)|\\(?=[%$*])", ""),
        (r"\\[,;! ]|[^\S\n]", " "),
        (r" {2,}", " "),
        (r"(?<=[\d)])(?:\*\*(?=[-\d(])| \*\* )", "^"),
        (r"\*\*|__", ""),
        (r"(?<!\S)\*([^\s*][^*\n]{0,200}[^\s*])\*(?![\w(])", r"\1"),
        (r"(?<![\w\\])\$([-(\d][^$\n]{0,200}[^\s$])\$(?!\d)", r"\1"),
        (r"^ ?(?:\d{1,2}[.)]|\(\d{1,2}\)|[*•]) (?![-+×*/÷=] )", ""),
        (r"\n ?(?=[=≈])", " "),
    )
]
_AMOUNT = rf"(?:{CURRENCY} ?)?{DIGITS}"
# Only at the start of a clause: "half the sum of 12 and 30" is something else.
_IN_WORDS = re.compile(
    r"(?:^|(?<=[-.:,;] )|(?<=\bso )|(?<=\bthat ))the (sum|total|product|difference) (?:of|between) "
    rf"((?:{_AMOUNT}, ){{0,20}}{_AMOUNT},? and {_AMOUNT})(?= (?:is|equals|=) )",
    re.I | re.M,
)
_OPERATION_WORDS = {"sum": "+", "total": "+", "product": "×", "difference": "minus"}
_NUMBER_START = rf"(?= ?(?:{CURRENCY} ?)?[\d(])"
_OPERATORS = {
    "+": r"\+|plus\b",
    "-": r"[-−–]|minus\b",
    "*": rf"[×*·⋅✕]|times\b|multiplied by\b|x{_NUMBER_START}",
    "/": r"[/÷]|divided by\b",
    "of": rf"of{_NUMBER_START}",
    "(": r"[(\[]",
    ")": r"[)\]]",
    "≈": r"(?:=|is|equals) ?(?:~|(?:about|approximately|approx\.?|roughly|around|nearly) )|[≈≃≅]",
    "=": r"==?(?![<>])|equals\b|is equal to\b",
    "is": rf"(?:is|gives|makes)(?= [-−]?(?:{CURRENCY} ?)?\d)",
}
_KINDS = list(_OPERATORS)
_OPERATOR = "|".join(f"(?P<op{index}>{form})" for index, form in enumerate(_OPERATORS.values()))
_NOT_A_UNIT = (
    r"(?:plus|minus|times|multiplied|divided|of|equals|is|gives|makes|in|on|at|for|to|and|or|so|"
    r"but|as|which|that|then|the|with|per|out|because|total|altogether|overall|each|more|fewer)\b"
    rf"|x{_NUMBER_START}|(?<= )a \w\w"
)
_TOKEN = re.compile(
    rf"(?P<sign>{CURRENCY} ?)?(?P<digits>{DIGITS}(?::{DIGITS})*+)"
    rf"(?P<percent> ?%| per ?cent\b)?(?P<late_sign> ?{CURRENCY}(?!\d))?"
    rf"(?: ?(?!{_NOT_A_UNIT})(?P<unit>°?[^\W\d_]+|°))?"
    r"(?: \([a-z][a-z ']{2,30}\))?"
    rf"|{_OPERATOR}|[^\W\d]\w*|[!<>]=|[^ ]",
    re.I,
)

MAX_TOKENS = 120  # bounds the depth of brackets and the size of every value
_MAX_DIGITS = 30

# Each family's units, by their names, with their sizes.
_FAMILIES = (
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


@dataclass(frozen=True)
class Token:
    """`kind` is "number" or the plain spelling of an operator, bracket or equals sign."""

    kind: str
    text: str
    start: int
    end: int
    digits: str = ""
    percent: bool = False
    currency: str = ""
    unit: str = ""


def plain_text(text: str) -> str:
    """The text without Markdown, LaTeX and list numbers, and with single spaces."""
    text = "\n".join(text.splitlines()).replace("{,}", ",")
    for _ in range(_MAX_NESTING):
        for pattern, replacement in _LATEX_GROUPS:
            text = pattern.sub(replacement, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _IN_WORDS.sub(_as_expression, text)


def _as_expression(found: re.Match[str]) -> str:
    name, operands = found[1].lower(), re.findall(_AMOUNT, found[2])
    if name == "difference":
        if len(operands) > 2:
            return found[0]
        operands.sort(key=lambda amount: find_numbers(amount)[0].values[:1], reverse=True)
    return f"{name}: " + f" {_OPERATION_WORDS[name]} ".join(operands)


def find_runs(text: str) -> Iterator[list[Token]]:
    """Each unbroken run of arithmetic tokens in a plain text."""
    run: list[Token] = []
    for found in _TOKEN.finditer(text):
        if token := _token(found):
            run.append(token)
        elif run:
            yield run
            run = []
    if run:
        yield run


def _token(found: re.Match[str]) -> Token | None:
    if found["digits"]:
        currency = (found["sign"] or found["late_sign"] or "").strip()
        unit = (found["unit"] or "").lower()
        percent = bool(found["percent"])
        return Token("number", found[0], *found.span(), found["digits"], percent, currency, unit)
    if found.lastgroup:
        return Token(_KINDS[int(found.lastgroup.removeprefix("op"))], found[0], *found.span())
    return None


class UnreadableError(Exception):
    """The tokens are not a whole expression with a value."""


def read(digits: str, point: str) -> tuple[Fraction, int]:
    """A number's value, where `point` is the decimal mark, and how many places it shows."""
    is_refused = len(digits) > _MAX_DIGITS or re.match(r"0\d", digits)  # a date or a code
    value = None if is_refused else read_digits(digits, point)
    if value is None:
        raise UnreadableError
    return Fraction(value), -int(value.as_tuple().exponent)


class Percent(Enum):
    CHANGE = auto()  # 80 + 10% is 88
    HUNDREDTH = auto()  # 0.5 + 10% is 0.6
    UNIT = auto()  # 45 + 10% is 55%


def evaluate(tokens: Sequence[Token], point: str, percent: Percent) -> Fraction:
    if len(tokens) > MAX_TOKENS:
        raise UnreadableError
    parser = _Parser(tokens, point, percent)
    value = parser.sum()
    if parser.position < len(tokens):
        raise UnreadableError
    return value


@dataclass
class _Parser:
    tokens: Sequence[Token]
    point: str
    percent: Percent
    position: int = 0

    def sum(self) -> Fraction:
        start = self.position
        value = self._product()
        while operator := self._take("+", "-"):
            term_start = self.position
            term = self._product()
            if self._is_change(start, term_start):
                term *= value
            value += term if operator.kind == "+" else -term
        return value

    def _is_change(self, start: int, term_start: int) -> bool:
        """Whether the term just read is a lone percentage, added to something that is not one."""
        return (
            self.percent is Percent.CHANGE
            and self.position == term_start + 1
            and self.tokens[term_start].percent
            and not self.tokens[start].percent
        )

    def _product(self) -> Fraction:
        value = self._share()
        while operator := self._take("*", "/", "of"):
            if operator.kind == "of" and not self._follows_fraction():
                raise UnreadableError
            factor = self._share()
            if operator.kind == "/" and not factor:
                raise UnreadableError
            value = value / factor if operator.kind == "/" else value * factor
        return value

    def _follows_fraction(self) -> bool:
        return any(token.kind == "/" for token in self.tokens[: self.position][-4:])

    def _share(self) -> Fraction:
        """In "12 / 15% of 80", the share is one operand."""
        value = self._operand()
        if self.tokens[self.position - 1].percent and self._take("of"):
            return value * self._share() / (100 if self.percent is Percent.UNIT else 1)
        return value

    def _operand(self) -> Fraction:
        sign = -1 if self._take("-") else 1
        if self._take("("):
            value = self.sum()
            if not self._take(")"):
                raise UnreadableError
            return sign * value
        number = self._take("number")
        if not number:
            raise UnreadableError
        value, _ = read(number.digits, self.point)
        return sign * (value / 100 if number.percent and self.percent != Percent.UNIT else value)

    def _take(self, *kinds: str) -> Token | None:
        if self.position < len(self.tokens) and self.tokens[self.position].kind in kinds:
            self.position += 1
            return self.tokens[self.position - 1]
        return None


def is_convertible(unit: str) -> bool:
    return bool(_factors(unit))


def conversions(value: Fraction, unit: str) -> list[Fraction]:
    """`value` in `unit`, for each unit that it may have been in."""
    values = [value * factor for factor in _factors(unit)]
    if unit.removesuffix("s") in ("°", "degree"):  # a full turn, or a temperature
        values += [value % 360, value * 9 / 5 + 32, (value - 32) * 5 / 9]
    return values


def _factors(unit: str) -> list[Fraction]:
    return [
        Fraction(str(other)) / Fraction(str(size))
        for family in _FAMILIES
        for names, size in family.items()
        if unit.removesuffix("s") in names.split()
        for other in family.values()
        if other != size
    ]
