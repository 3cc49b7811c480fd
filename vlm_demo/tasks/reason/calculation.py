"""The calculation that a question asks for in English, over values read one at a time."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal

from vlm_demo.core.numbers import FALLING, SCALES, decimal_mark, find_numbers, parse_number
from vlm_demo.tasks.reason.agreement_terms import read_terms
from vlm_demo.tasks.reason.arithmetic import find_slips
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
    value = re.split(r"\b(?:is|are|was|were|be)\b|[=:]", content)[-1]
    for slip in find_slips(content)[-1:]:  # never build on a sum that is flagged
        value = value.replace(slip.wrong, slip.right)
    return value


def _show(number: Decimal) -> str:
    return f"{number.normalize() + 0:f}"  # adding 0 turns -0 into 0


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
_YEAR = r"(?:1[89]|20)\d\d"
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
    names = _spelled_out(sides) if worked == [None, None] else map(_value_name, sides)
    operands = (name if part is None else part for part, name in zip(worked, names, strict=True))
    operation: Operation = "more" if found["more"] else "less" if found["less"] else "equal"
    return Calculation(operation, tuple(operands))


def _given(words: str) -> Decimal | None:
    number = parse_number(words)
    return number.value if number and not re.fullmatch(_YEAR, words) else None


def _arithmetic(text: str) -> Calculation | None:
    for operation, pattern in _FORMS:
        if not (found := re.fullmatch(rf"(?:the )?(?:{pattern})", text, re.I)):
            continue
        parts = found.groupdict()
        if "all" in parts:
            operands: list[Decimal | str] = list(_listed_values(parts["all"]))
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
        return [_value_name(words) if number is None else number for words, number in sides]
    if what and not re.match(r"(?:\w+ )?(?:in|on|at) ", first):
        first = f"{what} {'in' if first[0].isdigit() else 'for'} {first}"
    elif what:
        first = f"{what} {first}"
    return list(_spelled_out([first, second]))


# Naming each value of "the highest and lowest bar" or "sales in 2019 and 2020" in full.
_MAX_VALUES = 6
_COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "2": 2, "3": 3, "4": 4, "5": 5}
_ORDINALS = ("", "second ", "third ", "fourth ", "fifth ")
_COUNT = "|".join(_COUNTS)
_RANK = (
    "largest|biggest|highest|greatest|tallest|longest|maximum|max|top|"
    "smallest|lowest|least|shortest|minimum|min|bottom|first|last|leftmost|rightmost"
)
_RANK_SYNONYMS = {"top": "largest", "bottom": "smallest", "least": "smallest"}
_SEVERAL_RANKS = re.compile(
    rf"(?:.*\b(?:of|between) )?(?:the )?"
    rf"(?:({_COUNT}) ({_RANK})|({_RANK}) ({_COUNT}))(?: ([\w ]*?\w)s?)?( (?:in|of|for) .+)?",
    re.I,
)
_ALL_OF_A_FEW = re.compile(
    r"(?:(?:the )?values? of )?(?:all (?:of )?)?(?:the )?(two|three|both) (bar|segment|value)s",
    re.I,
)
_YEARS = re.compile(rf"(.*?) ?(?:\b(?:from|between|in|during) )?({_YEAR}) (?:to|till) ({_YEAR})")
_AND = re.compile(r",? (?:and|&|plus) |, ", re.I)
_PREPOSITION = re.compile(r"\b(?:of|in|for|from|on|at|by|among|during|who) ", re.I)
_SETTING = re.compile(r" (?:in|for|during|among) .+", re.I)
_LONE_ADJECTIVE = re.compile(
    rf"(?:the )?(?:(?:second|third|light|dark) )?(?:{_RANK}|second|third|"
    r"red|orange|yellow|green|blue|purple|pink|brown|gr[ae]y|black)\b",
    re.I,
)
_MEASURE = re.compile(
    r"\b(?:values?|number|share|percent(?:age)?|amount|price|cost|rate|count|score|total)\b", re.I
)
_EMPTY_LEAD = re.compile(r"\A(?:(?:the|both) )*(?:years? (?=\d))?", re.I)


def _listed_values(phrase: str) -> list[str]:
    """Each value that the phrase lists; none if it does not say which they are."""
    names = _ranked(phrase) or _yearly(phrase) or _spelled_out(_AND.split(phrase))
    return names if 2 <= len(set(names)) == len(names) <= _MAX_VALUES else []


def _spelled_out(items: list[str]) -> list[str]:
    """Each item with the words that they share, which English gives only once."""
    items = [item.strip() for item in items]
    if not all(items):
        return []
    first, last = items[0], items[-1]
    lead = setting = ""
    if (shared := _SETTING.search(last)) and not _says_where(first, last):
        setting, last = shared[0], last[: shared.start()]
    if (places := list(_PREPOSITION.finditer(first))) and not _MEASURE.search(last):
        if _PREPOSITION.match(last):
            lead, first = first[: places[-1].start()], first[places[-1].start() :]
        elif not _PREPOSITION.search(last):
            lead, first = first[: places[-1].end()], first[places[-1].end() :]
    noun = last[found.end() :] if (found := _LONE_ADJECTIVE.match(last)) else ""
    parts = [first, *items[1:-1], last] if len(items) > 1 else [items[0]]
    parts = [part + noun if _LONE_ADJECTIVE.fullmatch(part) else part for part in parts]
    return [_value_name(f"{lead}{part}{setting}") for part in parts]


def _value_name(words: str) -> str:
    """Words that fit both "What is …?" and "… is 5."."""
    bare = _EMPTY_LEAD.sub("", words.strip())
    bare = re.sub(r"\b(value|bar|segment)s\b", r"\1", bare)
    if re.fullmatch(_YEAR, bare):
        return f"the value in {bare}"
    if _PREPOSITION.match(bare):
        return f"the value {bare}"
    if re.fullmatch(_RANK, bare, re.I):
        return f"the {bare} value"
    if _MEASURE.search(bare):
        return f"the {bare}"
    has_article = words.lower().startswith("the ") or _LONE_ADJECTIVE.match(bare)
    return f"the value of {'the ' if has_article else ''}{bare}"


def _says_where(first: str, last: str) -> bool:
    """Whether both have a setting of their own, as in "cars in 2019 and vans in 2020"."""
    ours, theirs = (re.findall(r" (in|for|during|among) (\d?)", side) for side in (first, last))
    return bool(ours) and (ours[-1][0], bool(ours[-1][1])) == (theirs[-1][0], bool(theirs[-1][1]))


def _ranked(phrase: str) -> list[str]:
    if few := _ALL_OF_A_FEW.fullmatch(phrase):
        middle = ["second largest"] if few[1].lower() == "three" else []
        return [_value_name(f"{rank} {few[2]}") for rank in ("largest", *middle, "smallest")]
    found = _SEVERAL_RANKS.fullmatch(phrase)
    if not found:
        return []
    count, rank = _COUNTS[(found[1] or found[4]).lower()], (found[2] or found[3]).lower()
    rank = _RANK_SYNONYMS.get(rank, rank)
    ranks = [f"{ordinal}{rank}".replace(" first", "") for ordinal in _ORDINALS[:count]]
    noun = re.sub(r"ie\Z", "y", found[5] or "value")
    return [_value_name(f"{each} {noun}") + (found[6] or "") for each in ranks]


def _yearly(phrase: str) -> list[str]:
    found = _YEARS.fullmatch(phrase)
    years = range(int(found[2]), int(found[3]) + 1) if found else ()
    return [_value_name(f"{found[1]} in {year}") for year in years] if found else []
