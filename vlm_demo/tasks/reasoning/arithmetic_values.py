"""The exact value of an expression, under each way of reading its numbers and percent signs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from fractions import Fraction

from vlm_demo.core.numbers import read_digits
from vlm_demo.tasks.reasoning.arithmetic_tokens import Token

MAX_TOKENS = 120  # bounds the depth of brackets and the size of every value
_MAX_DIGITS = 30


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
