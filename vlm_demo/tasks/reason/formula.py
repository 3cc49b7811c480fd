"""A calculation as steps: the values by letter, then a formula over them, which we work out."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from vlm_demo.core.amounts import find_amounts
from vlm_demo.core.numbers import Number, find_numbers
from vlm_demo.documents.values import YEAR
from vlm_demo.tasks.reason.arithmetic import corrected
from vlm_demo.tasks.reason.chain import Chain, Step

CALCULATE, _NO_WORKING = "Calculate", "the answer is "
_FORMULA = re.compile(r"(?:[a-z]{3,7}\(|[A-F)]|, | (?:[-/<>]|==) ){1,30}")


class _Item(NamedTuple):
    label: str
    number: Decimal


def reading_step(letter: str, how: str, lines: Sequence[str]) -> Step:
    return Step(f"Value {letter}" + f" ({how})" * bool(how), "; ".join(lines))


def formula_in(steps: Sequence[Step]) -> str:
    """That of a last step which we wrote."""
    formula = steps[-1].content.partition(": ")[0] if steps else ""
    return formula if _FORMULA.fullmatch(formula) and steps[-1].title == CALCULATE else ""


def worked(steps: Sequence[Step], formula: str) -> Chain | None:
    """The steps with the calculation after them, or None if their values do not fit it."""
    groups = _groups([step for step in steps if re.match(r"Value [A-F]\b", step.title)])
    lines: list[str] = []
    with suppress(ArithmeticError, LookupError, SyntaxError, ValueError):
        answer = _answer(ast.parse(formula, mode="eval").body, groups, lines)
        working = f"{formula}: {' '.join(lines) or f'{_NO_WORKING}{answer}.'}"
        return Chain(
            (*(s for s in steps if s.title != CALCULATE), Step(CALCULATE, working)), answer
        )
    return None


def explained(chain: Chain) -> str:
    """A worked chain in one paragraph, without its letters."""
    *readings, last = chain.steps
    said = [f"{s.content.rstrip('.')}{s.title[len('Value A') :]}." for s in readings]
    working = last.content.partition(": ")[2]
    return " ".join(["From the picture:", *said, *[working] * (_NO_WORKING not in working)])


def _groups(steps: Sequence[Step]) -> dict[str, list[_Item]]:
    """By letter. "Million" is dropped, as a chart drops it, unless the values differ in scale."""
    plain, full = (
        {s.title[6]: _read(s, find) for s in steps} for find in (find_numbers, find_amounts)
    )
    pairs = (pair for key in plain for pair in zip(plain[key], full[key], strict=False))
    scales = {
        b.number / a.number for a, b in pairs if a.number and (a != b or abs(a.number) >= 1000)
    }
    return full if len(scales) > 1 else plain


def _read(step: Step, find: Callable[[str], list[Number]]) -> list[_Item]:
    """Each value follows its label, which may have numbers of its own."""
    content = corrected(step.content)  # never build on a sum that is flagged
    items = []
    for entry in content.split("; "):
        label, _, said = entry.rpartition(": ")
        result = re.sub(r" \([^\W\d].*?\)", "", said.rpartition("=")[2])  # less any aside
        numbers = [number for number in find(result) if number.values]
        numbers = [n for n in numbers if not YEAR.fullmatch(n.written)] or numbers
        items += [_Item(label, numbers[0].value)] if len(numbers) == 1 else []
    return items if len(items) == len(content.split("; ")) else []


def _answer(node: ast.expr, groups: dict[str, list[_Item]], lines: list[str]) -> str:
    def items(node: ast.expr) -> list[_Item]:
        match node:
            case ast.Name(letter) if groups[letter]:
                return groups[letter]
            case ast.Call(ast.Name("max" | "min" as name), operands):
                every = [item for operand in operands for item in items(operand)]
                return [(max if name == "max" else min)(every, key=lambda item: item.number)]
            case ast.Call(ast.Name(name), operands):
                return _calculate(name, [n for each in operands for _, n in items(each)], lines)
            case ast.BinOp(left, sign, right):
                (a,), (b,) = items(left), items(right)
                return _calculate(type(sign).__name__, [a.number, b.number], lines)
            case ast.Compare(left, [sign], [right]):
                tested, ((_, limit),) = items(left), items(right)
                way = {ast.Gt: 1, ast.Lt: -1, ast.Eq: 0}[type(sign)]
                kept = [item for item in tested if item.number.compare(limit) == way]
                listed = ", ".join(_show(number) for _, number in kept or tested)
                verb = ("are" if len(kept or tested) > 1 else "is") + ("" if kept else " not")
                lines.append(f"{listed} {verb} {('equal to', 'above', 'below')[way]} {limit}.")
                return kept
        raise ValueError(node)

    match node:
        case ast.Call(ast.Name("count"), [operand]):
            return str(len(items(operand)))
        case ast.Call(ast.Name("name"), [operand]):
            ((label, _),) = items(operand)
            return label
        case ast.Compare(left) if len(items(left)) == 1:
            lines.clear()
            return "Yes" if items(node) else "No"
    ((_, number),) = items(node)
    return _show(number) + "%" * ast.unparse(node).startswith(("percent", "drop"))


def _calculate(name: str, numbers: list[Decimal], lines: list[str]) -> list[_Item]:
    if name == "median":
        name, numbers = "mean", sorted(numbers)[(len(numbers) - 1) // 2 : len(numbers) // 2 + 1]
    elif name in ("gap", "rise", "percent"):  # what is taken away comes second
        numbers = sorted(numbers, reverse=True) if name == "gap" else numbers[::-1]
    terms, total = [f"({_show(n)})" if n < 0 else _show(n) for n in numbers], Decimal(sum(numbers))
    match name, numbers:
        case "sum" | "mean", [_]:
            return [_Item("", total)]
        case "sum", _:
            written, exact = " + ".join(terms), total
        case "mean", _:
            written, exact = f"({' + '.join(terms)}) ÷ {len(terms)}", total / len(terms)
        case "product", [first, *rest] if rest:
            written, exact = " × ".join(terms), math.prod(rest, start=first)
        case "gap" | "rise" | "Sub", [a, b]:
            written, exact = " − ".join(terms), a - b
        case "Div", [a, b]:
            written, exact = " ÷ ".join(terms), a / b
        case "percent" | "drop", [a, b]:
            base = abs(b if name == "percent" else a)  # the earlier value
            written, exact = f"({' − '.join(terms)}) ÷ {base} × 100", (a - b) / base * 100
        case _:
            raise ValueError(name)
    result = round(exact, max(3, 2 - exact.adjusted())) if "÷" in written else exact
    lines.append(f"{written} {'=' if result == exact else '≈'} {_show(result)}.")
    fall = f"That is a fall of {_show(-result)}{'%' * (name == 'percent')}."
    lines += [fall] * (result < 0 and name in ("rise", "percent"))
    return [_Item("", result)]


def _show(number: Decimal) -> str:
    return f"{number.normalize() + 0:f}"  # adding 0 turns -0 into 0
