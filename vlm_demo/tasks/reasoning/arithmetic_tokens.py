"""Finding the stretches of a text that are made of numbers, operators and brackets."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from vlm_demo.core.numbers import CURRENCY, DIGITS, find_numbers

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
