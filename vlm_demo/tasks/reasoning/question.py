"""What a question asks for, by English wording: a calculation, an explanation or neither."""

import re
from dataclasses import replace
from decimal import Decimal

from vlm_demo.core.numbers import FALLING, parse_number
from vlm_demo.tasks.reasoning.calculation import Calculation, Operation
from vlm_demo.tasks.reasoning.calculation_operands import listed_values, spelled_out, value_name

_MAX_CHARACTERS = 300  # a longer question has conditions that a few patterns would miss
_FORMAT_REQUEST = re.compile(
    r"(?:\n|(?<=[?.]) ) {0,4}(?:please )?(?:answer|reply|respond)\b.{0,200}\Z", re.I
)
_OPEN = re.compile(
    r"\s*(?:please |(?:can|could) you )?(?:describe|explain|summari[sz]e|compare|tell me about|why"
    r"|how (?:do|does|can|could|should|would|to)|what(?: is|['’]s) (?:happening|going on))\b",
    re.I,
)
_ASKING = re.compile(
    r"\A(?:(?:please|can you|could you) )?"
    r"(?:(?:what|how much)(?:['’]?s| is| was| are| were| will be| would be)?"
    r"|find(?: out)?|calculate|compute|work out|give(?: me)?) ",
    re.I,
)
_THE_PICTURE = re.compile(
    r",? (?:shown )?(?:in|of|on|from) (?:the|this) (?:\w+ )?(?:chart|graph|picture|image|table)\b",
    re.I,
)
_MORE = "more|greater|higher|larger|bigger|taller|longer"
_LESS = "less|fewer|lower|smaller|shorter|cheaper"
_BE = "is|are|was|were"
_THAN = f"(?P<way>{_MORE}|{_LESS})"
_CHANGE = r"(?P<way>(?:increase|decrease|change|decline)d?|risen?|fall(?:en)?|drop(?:ped)?|grow\w*)"
_PERCENT = "(?:percent(?:age)?|per cent|%)"
_DONE = rf"(?:{_BE}) (?:\w+ed|sold|made|built|bought|there)"
_TOGETHER = "(?:(?:added |put )?together|combined|in total|altogether)"
_SPAN = r"(?P<span>from|between) (?P<a>.+?) (?:to|and) (?P<b>.+)"
# A pattern gives a list of values as `all`, or two as `a` and `b`; `what` is said of each.
_FORMS: list[tuple[Operation, str]] = [
    ("gap", r"(?:absolute |value )?(?:difference|gap) (?:in|of) (?P<what>.+?) " + _SPAN),
    ("gap", r"(?:absolute |value )?(?:difference|gap) (?:between|of|in) (?P<all>.+)"),
    ("percent", rf"{_PERCENT} {_CHANGE}(?: (?:in|of) (?P<what>.+?))? {_SPAN}"),
    ("percent", rf"(?:by )?what {_PERCENT} (?:did|has|have) (?P<what>.+?) {_CHANGE} {_SPAN}"),
    ("percent", rf"(?:by )?what {_PERCENT} {_THAN} (?:{_BE}) (?P<a>.+?) than (?P<b>.+)"),
    ("percent", rf"(?:by )?what {_PERCENT} (?:{_BE}) (?P<a>.+?) {_THAN} than (?P<b>.+)"),
    ("difference", rf"{_CHANGE}(?: (?:in|of) (?P<what>.+?))? {_SPAN}"),
    ("difference", rf"(?:by )?how much (?:did|has|have) (?P<what>.+?) {_CHANGE} {_SPAN}"),
    ("difference", rf"how many {_THAN} (?P<a>.+?) {_DONE} than (?P<b>.+)"),
    (
        "difference",
        rf"(?:by )?how (?:much|many) {_THAN} (?:(?P<what>.+?) )??"
        rf"(?:{_BE}|did|does|do) (?:there )?(?P<a>.+?) (?:than|compared (?:to|with)) (?P<b>.+)",
    ),
    ("difference", rf"(?:by )?how much (?:{_BE}) (?P<a>.+?) {_THAN} than (?P<b>.+)"),
    ("difference", rf"how many {_THAN} (?P<a>.+?) than (?P<b>.+)"),
    ("difference", r"(?:subtract|deduct) (?P<b>.+?) from (?P<a>.+)"),
    ("difference", rf"(?:{_ASKING.pattern})?(?P<a>.+?) minus (?P<b>.+)"),
    ("ratio", r"ratio (?:of|between) (?P<a>.+?) (?:to|and) (?P<b>.+)"),
    ("ratio", r"ratio (?:of|between) (?P<all>.+)"),
    (
        "ratio",
        rf"how many times (?:{_THAN} )?(?:(?:{_BE}) )?(?P<a>.+?)(?: (?:{_BE}))?"
        rf"(?: (?P<late_way>{_MORE}|{_LESS}))? than (?P<b>.+)",
    ),
    ("ratio", r"divide (?P<a>.+?) by (?P<b>.+)"),
    ("ratio", rf"(?:{_ASKING.pattern})?(?P<a>.+?) divided by (?P<b>.+)"),
    ("product", r"(?:product of|multiply) (?P<all>.+)"),
    ("average", r"(?:average|mean) (?:(?:value )?(?:of|between) )?(?P<all>.+)"),
    ("sum", r"(?:total sum|sum total|sum|total|combined|add)(?: up)? (?:of )?(?P<all>.+)"),
    ("sum", rf"how (?:many|much(?: do| did)) (?P<all>.+?)(?: {_DONE}| cost)? {_TOGETHER}"),
    ("sum", rf"(?P<all>.+?) {_TOGETHER}"),
]
_COMPARISON = re.compile(
    rf"(?:{_BE}|does|do) (?P<a>.+?) (?:(?:{_BE}) )?(?:(?P<more>(?:{_MORE}) than|exceed)"
    rf"|(?P<less>(?:{_LESS}) than)|equals?(?: to)?|(?:the )?same as) (?P<b>.+)",
    re.I,
)
_YEAR = re.compile(r"(?:1[89]|20)\d\d")
_IN_PERCENT = re.compile(rf",? \(?(?:in|as a) {_PERCENT}(?: terms)?[,)]?(?= (?:{_BE})\b|\Z)", re.I)
_WORKING = (
    "sum|median|mode|difference|ratio|product of|twice|double|times|than|together|combined"
    "|divided?|multiply|subtract|add|(?:average|mean|total) of"
)
# Such a name is no single value to be read, but more of the question.
_NOT_ONE_VALUE = re.compile(
    rf"\b(?:{_WORKING}|average|all|half|or|then|what|which|how|between|two|three)\b|[?;]|\. ", re.I
)


def without_format_request(question: str) -> str:
    """Less a closing "Answer in one word", which is meant for the answer and not for the steps."""
    return _FORMAT_REQUEST.sub("", question.strip()).strip() or question


def is_open(question: str) -> bool:
    """Whether a word or a number would be no answer."""
    return bool(_OPEN.match(question)) and without_format_request(question) == question.strip()


def needs_working(question: str) -> bool:
    """Whether the answer is worked out from the picture, rather than found in it."""
    return bool(re.search(rf"\b(?:{_WORKING})\b", question, re.I))


def calculation_in(question: str) -> Calculation | None:
    """The calculation that is asked for, if the question names every value that it needs."""
    text = without_format_request(question)
    if len(text) > _MAX_CHARACTERS or "\n" in text:
        return None
    text = _THE_PICTURE.sub("", " ".join(text.split()).rstrip("?.! "))
    text, in_percent = _IN_PERCENT.subn("", text)
    found = _comparison(text) or _arithmetic(text) or _arithmetic(_ASKING.sub("", text))
    if found and in_percent and found.operation in ("difference", "ratio"):
        found = replace(found, operation="percent") if found.operation != "ratio" else None
    names = found.readings.values() if found else ()
    return found if names and not any(map(_NOT_ONE_VALUE.search, names)) else None


def _comparison(text: str) -> Calculation | None:
    if not (found := _COMPARISON.fullmatch(text)):
        return None
    sides = [found["a"], found["b"]]
    worked = [_arithmetic(side) or _given(side) for side in sides]
    names = spelled_out(sides) if worked == [None, None] else map(value_name, sides)
    operands = (name if part is None else part for part, name in zip(worked, names, strict=True))
    operation: Operation = "more" if found["more"] else "less" if found["less"] else "equal"
    return Calculation(operation, tuple(operands))


def _given(words: str) -> Decimal | None:
    number = parse_number(words)
    return number.value if number and not _YEAR.fullmatch(words) else None


def _arithmetic(text: str) -> Calculation | None:
    for operation, pattern in _FORMS:
        if not (found := re.fullmatch(rf"(?:the )?(?:{pattern})", text, re.I)):
            continue
        parts = found.groupdict()
        if "all" in parts:
            operands: list[Decimal | str] = list(listed_values(parts["all"]))
        else:
            operands = _pair(parts["a"], parts["b"], parts.get("what"))
        if len(operands) == 2 or (operands and operation in ("sum", "average", "product")):
            word = parts.get("way") or parts.get("late_way") or ""
            way = -1 if re.fullmatch(f"{_LESS}|{FALLING.pattern}", word, re.I) else int(bool(word))
            return Calculation(operation, tuple(operands), way, "span" in parts)
    return None


def _pair(first: str, second: str, what: str | None) -> list[Decimal | str]:
    given = [_given(first), _given(second)]
    if given.count(None) == 1 and not what:
        sides = zip((first, second), given, strict=True)
        return [value_name(words) if number is None else number for words, number in sides]
    if what and not re.match(r"(?:\w+ )?(?:in|on|at) ", first):
        first = f"{what} {'in' if first[0].isdigit() else 'for'} {first}"
    elif what:
        first = f"{what} {first}"
    return list(spelled_out([first, second]))
