"""A calculation over values that are read one at a time, worked out exactly and shown as steps."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from vlm_demo.core.numbers import SCALES, decimal_mark, find_numbers
from vlm_demo.tasks.reason.agreement_terms import read_terms
from vlm_demo.tasks.reason.chain import Chain, Step

Operation = Literal[
    "sum", "gap", "difference", "percent", "average", "ratio", "product", "more", "less", "equal"
]

CALCULATE = "Calculate"
_COMPARISONS = {"more": "more than", "less": "less than", "equal": "equal to"}
_SCALE = re.compile(rf"(?<=[\d ])(?:{'|'.join(SCALES)})\b", re.I)
_MAX_DIGITS = 20


@dataclass(frozen=True)
class Calculation:
    """An operand is a calculation, a number, or words for a value to read: "the value in May"."""

    operation: Operation
    operands: tuple["Calculation | Decimal | str", ...]
    way: int = 0  # 1 if the question expects more or a rise, and -1 if less or a fall
    over_time: bool = False  # "from May to June" names the starting value first

    @property
    def compares(self) -> bool:
        return self.operation in _COMPARISONS

    @property
    def readings(self) -> dict[str, str]:
        """The title of each step that reads a value, and the words for that value."""
        return {f"Read value {n}": name for n, name in enumerate(dict.fromkeys(self._names()), 1)}

    def finish(self, steps: Sequence[Step]) -> Chain | None:
        """The steps with the calculation after them, or None if they lack a usable value."""
        before = [step for step in steps if step.title != CALCULATE]
        said = {self.readings.get(step.title): _value_part(step.content) for step in before}
        texts = {name: said.get(name, "") for name in self.readings.values()}
        # Values that are all in millions stay in millions, as the picture gives them.
        if len({tuple(_SCALE.findall(text.lower())) for text in texts.values()}) == 1:
            texts = {name: _SCALE.sub("", text) for name, text in texts.items()}
        point = decimal_mark(n.digits for text in texts.values() for n in find_numbers(text))
        values = {name: n for name in texts if (n := number_in(texts[name], point)) is not None}
        if len(values) < len(texts):
            return None
        lines: list[str] = []
        try:
            answer = self._compare(values, lines) if self.compares else self._work(values, lines)
        except ArithmeticError:
            return None
        shown = answer if isinstance(answer, str) else _show(answer) + self._unit
        return Chain((*before, Step(CALCULATE, " ".join(lines))), shown)

    def result_of(self, chain: Chain) -> str:
        """The answer, if the chain ends with just the calculation that its readings give."""
        worked = self.finish(chain.steps)
        is_ours = worked and worked.steps == chain.steps and chain.answer in ("", worked.answer)
        return worked.answer if worked and is_ours else ""

    @property
    def _unit(self) -> str:
        return "%" if self.operation == "percent" else ""

    def _names(self) -> Iterator[str]:
        for operand in self.operands:
            if isinstance(operand, Calculation):
                yield from operand._names()
            elif isinstance(operand, str):
                yield operand

    def _numbers(self, values: Mapping[str, Decimal], lines: list[str]) -> Iterator[Decimal]:
        for operand in self.operands:
            if isinstance(operand, Calculation):
                yield operand._work(values, lines)
            else:
                yield values[operand] if isinstance(operand, str) else operand

    def _compare(self, values: Mapping[str, Decimal], lines: list[str]) -> str:
        left, right = self._numbers(values, lines)
        found = "more" if left > right else "less" if left < right else "equal"
        answer = "Yes" if found == self.operation else "No"
        relation = f"{_show(left)} is {_COMPARISONS[found]} {_show(right)}"
        lines.append(f"{relation}, so the answer is {answer.lower()}.")
        return answer

    def _work(self, values: Mapping[str, Decimal], lines: list[str]) -> Decimal:
        numbers = list(self._numbers(values, lines))
        base = abs(numbers[0 if self.over_time else -1])
        if self.operation == "gap":
            numbers.sort(reverse=True)
        elif self.over_time != (self.way < 0):
            numbers.reverse()
        terms = [f"({_show(n)})" if n < 0 else _show(n) for n in numbers]
        total = sum(numbers, Decimal(0))
        match self.operation:
            case "sum":
                written, exact = " + ".join(terms), total
            case "average":
                written, exact = f"({' + '.join(terms)}) ÷ {len(terms)}", total / len(terms)
            case "percent":
                written = f"({' − '.join(terms)}) ÷ {_show(base)} × 100"
                exact = (numbers[0] - numbers[1]) / base * 100
            case "gap" | "difference":
                written, exact = " − ".join(terms), numbers[0] - numbers[1]
            case "ratio":
                written, exact = " ÷ ".join(terms), numbers[0] / numbers[1]
            case _:
                written, exact = " × ".join(terms), math.prod(numbers, start=Decimal(1))
        divides = self.operation in ("average", "ratio", "percent")
        result = round(exact, max(3, 2 - exact.adjusted())) if divides else exact
        lines.append(f"{written} {'=' if result == exact else '≈'} {_show(result)}{self._unit}.")
        if result < 0 and self.way and self.operation != "ratio":
            other = ("a fall of {}", "a rise of {}") if self.over_time else ("{} less", "{} more")
            lines.append(f"That is {other[self.way < 0].format(_show(-result) + self._unit)}.")
        return result


def number_in(text: str, point: str = "") -> Decimal | None:
    """The first number, in digits or in words."""
    terms = read_terms(text, point)
    number = next((term for term in terms if isinstance(term, Decimal)), None)
    return number if number is not None and number.adjusted() < _MAX_DIGITS else None


def reading_step(title: str, name: str, value: str) -> Step:
    return Step(title, f"{name[0].upper()}{name[1:]} is {value}.")


def _value_part(content: str) -> str:
    """What follows the verb, since a name such as "the value in 2019" has numbers of its own."""
    return re.split(r"\b(?:is|are|was|were|be)\b|[=:]", content)[-1]


def _show(number: Decimal) -> str:
    return f"{number.normalize() + 0:f}"  # adding 0 turns -0 into 0
