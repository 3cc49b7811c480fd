"""Picking out the equations that are surely meant as arithmetic, and were read whole."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from vlm_demo.core.numbers import CURRENCY, DIGITS, find_numbers
from vlm_demo.tasks.reason.expressions import (
    MAX_TOKENS,
    Token,
    find_runs,
    is_convertible,
    plain_text,
)

_CONTEXT_CHARS = 80
_OPERATIONS = ("+", "-", "*", "/", "of")

_CLEAN_START = re.compile(r"(?:^|[\n:,.;?!|\"“>→⇒=≈—(]|[^\W\d]\w )\s*\Z")
_PARTIAL_START = re.compile(
    r"""(?:
    (?:[+×*/÷^]|\S\ [-−–]\s|\b(?:plus|minus|times|divided\ by))\s*(?:[^\W\d]+\ ){0,4} # a + June 5
    |\d%?\ (?!(?:and|so|then|but|while|is|was|gives)\b)[^\W\d]+\ (?:of\ )?      # 5 ft 3
    |\d\ :\s*|\d:|\w\.|\.\.\.\s*|\w\(|^[^=]*(?<![\d,])\d{1,3},\s*
    |\b(?:sqrt|root|log\w*|ln|sin|cos|tan|exp|abs|mod|modulo|twice|double|triple|half|negative
        |average|mean|median|square|cube|power|pi|than|from|between|over|off|not)\ \(?
    |(?<!sum\ )(?<!total\ )(?<!result\ )(?<!product\ )(?<!difference\ )\bof\s
    )\Z""",
    re.I | re.X,
)
# Here "of" introduces the amount itself, where in "half of" it is an operation.
_AMOUNT_OF = re.compile(
    r"(\ban? (?:\w+ )?(?:increase|decrease|rise|drop|gain|loss|change|gap|cost|price|profit|saving|"
    r"balance|value|amount|count|area|perimeter|volume|length|distance|weight) )of \Z",
    re.I,
)
# After these, a small number names something: "rows 1 + 2", "May 5 - 3", "won 3 - 1".
_NAMING_WORD = re.compile(
    r"\b(?:version|scored?|won|lost|beat|aged?|page|step|row|column|group|item|day|week|month|"
    r"quarter|bar|figure|question|chapter|size|grade|jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|"
    r"apr(?:il)?|may|june?|july?|aug(?:ust)?|(?:sep|sept|oct|nov|dec)(?:[eo]m?ber)?)s? \Z",
    re.I,
)
_OTHER_SYSTEM = re.compile(r"\b(?:mod|modulo|binary|hex|hexadecimal|octal|base \d+|clock)\b", re.I)
_CLEAN_END = re.compile(r"$|[\n.,;:)\]\"”|]| [^\W\d]| [(|→⇒—✓✔]| ?\\\\| \n")
_PARTIAL_END = re.compile(
    r" \(\w ?[-+*/)]| (?:and|point) (?:a|one|two|three) | (?:to|or|in|out of|per) \d{1,3}\b"
    r"| (?:per|in a) (?:hundred|thousand|million|1,0)| (?:more|fewer|\w+er|less) than \d"
    r"|(?:,| with| and)? ?(?:a )?\(?(?:remainder|rem\b|r ?\d)|[^.\n]{0,20}left over"
    r"| (?!a \w\w)[^\W\d]\b",
    re.I,
)
_SCALE = re.compile(
    r"\b(?:hundred|thousand|million|billion|trillion|lakh|crore|dozen|half|halves|third|quarter|"
    r"fifth|tenth|squared|cubed|factorial|pi|am|pm|remainder|rem|bn|mn|mm?n|mil|st|nd|rd|th)s?\b",
    re.I,
)
_MULTIPLE = re.compile(r"[kmb]|[mb]n|thousand|[mb]illion|trillion|lakh|crore")
_MEASURE = re.compile(
    r"(?:[kcm]?[gml]|[kmgt]b|mp|[hs]|hr|min|sec|ms|lb|oz|ft|yd|mi|k?wh?|°[cf]?|second|minute|hour|"
    r"day|week|month|year|decade|cent|dollar|euro|pound|pence|ounce|ton|tonne|inch|inche|foot|feet|"
    r"yard|mile|pair|degree|radian|acre|hectare|gallon|sq|square|cubic|"
    r"\w*(?:gram|met(?:er|re)|lit(?:er|re)|byte|pixel|watt))s?"
)
_YEAR = re.compile(r"1[89]\d\d|20\d\d|2100")
_MAX_YEARS_APART = 50
_DATE = re.compile(r"\d+([-/–])\d+\1\d+|\b(?:1[89]|20)\d\d[-/–]\d\d?\b|\b\d\d?[-/](?:19|20)\d\d\b")
_TIGHT_RANGE = re.compile(rf"({DIGITS})%?[-–](?:{CURRENCY})?({DIGITS})")
# "6 ÷ 2/3" and "10% + 80" have no one meaning.
_AMBIGUOUS = re.compile(rf"(?:÷|/ |divided by) ?{DIGITS}/\d|^{DIGITS}% ?\+ ?[^%]+$")
_SCORE_OR_SIZE = re.compile(r"^\d[-–]\d$|\dx\d", re.I)


@dataclass(frozen=True)
class Side:
    tokens: tuple[Token, ...]
    text: str

    @property
    def numbers(self) -> list[Token]:
        return [token for token in self.tokens if token.kind == "number"]

    @property
    def operators(self) -> list[Token]:
        """Those between two operands; a sign is none."""
        pairs = zip(self.tokens, self.tokens[1:], strict=False)
        return [b for a, b in pairs if b.kind in _OPERATIONS and a.kind in ("number", ")")]

    @property
    def is_negative(self) -> bool:
        return self.tokens[0].kind == "-"

    def uses(self, *kinds: str) -> bool:
        return any(operator.kind in kinds for operator in self.operators)


@dataclass(frozen=True)
class Claim:
    """That `left` comes to `right`. `context` is the sentence around it."""

    left: Side
    relation: str
    right: Side
    context: str

    @property
    def scale(self) -> str:
        """The "k" or " million", as written, of a sum in which every number has it."""
        numbers = self.left.numbers + self.right.numbers
        unit, last = numbers[0].unit, numbers[-1]
        is_sum = not any(side.uses("*", "/", "of") for side in (self.left, self.right))
        if is_sum and _MULTIPLE.fullmatch(unit) and all(n.unit == unit for n in numbers):
            return last.text.partition(last.digits)[2].partition(" (")[0]
        return ""

    @property
    def new_unit(self) -> str:
        """The unit of a result whose operands have none."""
        is_new = not self.right.operators and not any(n.unit for n in self.left.numbers)
        return self.right.numbers[0].unit if is_new else ""


def find_claims(text: str) -> Iterator[Claim]:
    text = plain_text(text)
    for run in find_runs(text):
        sides, relations = _split_at_equals(run)
        if not relations:
            continue
        sides[0], sides[-1] = _first_side(sides[0], text), _last_side(sides[-1], text)
        for left, relation, right in zip(sides, relations, sides[1:], strict=False):
            if 0 < len(left) <= MAX_TOKENS and 0 < len(right) <= MAX_TOKENS:
                context = _sentence(text, left[0].start, right[-1].end)
                claim = Claim(_side(left, text), relation, _side(right, text), context)
                if _is_arithmetic(claim) and _units_agree(claim):
                    yield claim


def _split_at_equals(run: list[Token]) -> tuple[list[list[Token]], list[str]]:
    sides: list[list[Token]] = [[]]
    relations = []
    for token in run:
        if token.kind in ("=", "≈", "is"):
            sides.append([])
            relations.append(token.kind)
        else:
            sides[-1].append(token)
    return sides, relations


def _side(tokens: list[Token], text: str) -> Side:
    return Side(tuple(tokens), text[tokens[0].start : tokens[-1].end])


def _before(text: str, position: int) -> str:
    return text[max(0, position - _CONTEXT_CHARS) : position]


def _sentence(text: str, start: int, end: int) -> str:
    before = re.split(r"\. |\n", _before(text, start))[-1]
    after = re.split(r"\. |\n", text[end : end + _CONTEXT_CHARS])[0]
    return before + text[start:end] + after


def _unclosed(tokens: list[Token]) -> int:
    return sum((token.kind == "(") - (token.kind == ")") for token in tokens)


def _first_side(tokens: list[Token], text: str) -> list[Token]:
    """The tokens of the opening expression, or none if it may have begun earlier."""
    if tokens and (tokens[0].kind == "of" or (tokens[0].kind == "(" and _unclosed(tokens) > 0)):
        tokens = tokens[1:]
    if not tokens:
        return []
    before = _AMOUNT_OF.sub(r"\1", _before(text, tokens[0].start))
    if len(tokens[0].digits.partition(" ")[0]) <= 2 and _NAMING_WORD.search(before):
        return []
    if tokens[0].kind == "-":
        is_spaced = text[tokens[0].end : tokens[0].end + 1] == " "
        continues_column = re.search(rf"(?:^|\n)(?:[-+ ]|{CURRENCY})*{DIGITS} ?\n ?\Z", before)
        follows_word = re.search(r"\w ?\Z", before) and (is_spaced or not before.endswith(" "))
        if continues_column or follows_word:
            return []
    return tokens if _CLEAN_START.search(before) and not _PARTIAL_START.search(before) else []


def _last_side(tokens: list[Token], text: str) -> list[Token]:
    """The tokens of the closing expression, or none if it may go on."""
    if tokens and (tokens[-1].kind == "(" or (tokens[-1].kind == ")" and _unclosed(tokens) < 0)):
        tokens = tokens[:-1]
    if not tokens:
        return []
    after = text[tokens[-1].end : tokens[-1].end + _CONTEXT_CHARS].rstrip(" ")
    if len(tokens[-1].digits) > 1:  # too large to be meant as a factorial
        after = after.removeprefix("!")
    return tokens if _CLEAN_END.match(after) and not _PARTIAL_END.match(after) else []


def _is_arithmetic(claim: Claim) -> bool:
    left, right = claim.left, claim.right
    if not left.operators or not right.numbers or _OTHER_SYSTEM.search(claim.context):
        return False
    if all(_YEAR.fullmatch(number.text) for number in left.numbers) and _names_years(claim):
        return False
    if _SCORE_OR_SIZE.search(left.text) or any(
        pattern.search(side.text) for pattern in (_DATE, _AMBIGUOUS) for side in (left, right)
    ):
        return False
    if not right.is_negative and (_has_range(left) or _has_range(right)):
        return False
    is_in_words = claim.relation == "is"
    only_dashes = all(operator.text in "-–/" for operator in left.operators)
    return not (is_in_words and (only_dashes or _is_comparison(claim)))


def _names_years(claim: Claim) -> bool:
    """Whether year-like operands may stand for those years' values, as in "2019 + 2020 = 305"."""
    years = [int(number.digits) for number in claim.left.numbers]
    kinds = [operator.kind for operator in claim.left.operators]
    if kinds == ["-"]:
        return years[0] <= years[1] or claim.new_unit not in ("year", "years")
    results = find_numbers(claim.right.numbers[0].digits)[0].values
    could_be_their_sum = set(kinds) == {"+"} and any(1000 <= n < 10_000 for n in results)
    return not could_be_their_sum or max(years) - min(years) <= _MAX_YEARS_APART


def _is_comparison(claim: Claim) -> bool:
    """As in "12 + 30 is 10 short of 52"."""
    after = claim.context.rpartition(claim.right.text)[2]
    has_new_word = claim.right.numbers[0].unit and not any(n.unit for n in claim.left.numbers)
    return bool(claim.right.operators or has_new_word or re.match(r" (?!and|so|in)\w", after))


def _has_range(side: Side) -> bool:
    ranges = (find_numbers(" to ".join(ends)) for ends in _TIGHT_RANGE.findall(side.text))
    return any(low.values[:1] < high.values[:1] for low, high in ranges)


def _units_agree(claim: Claim) -> bool:
    """Whether the numbers can be compared as they stand, with nothing to convert."""
    left, right = claim.left.numbers, claim.right.numbers
    numbers = left + right
    units = {number.unit.removesuffix("s") or "s" for number in numbers if number.unit}
    if len(units) > 1 or len({number.currency for number in numbers} - {""}) > 1:
        return False
    if claim.scale:
        return True
    if any(_SCALE.search(number.text.partition(number.digits)[2]) for number in numbers):
        return False
    if not units:
        return True
    unit = units.pop()
    on_left, on_right = (any(number.unit for number in side) for side in (left, right))
    if _MEASURE.fullmatch(unit):
        # A sign on the operands and a name on the result may be two currencies.
        is_plain = claim.new_unit and not any(number.currency for number in left)
        return (on_left and on_right) or bool(is_plain and is_convertible(unit))
    is_variable = len(unit) == 1
    return not is_variable and (on_right or all(number.unit for number in left))
