"""Picking out the equations that are surely meant as arithmetic, and were read whole."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from vlm_demo.core.numbers import CURRENCY, DIGITS, SCALES, find_numbers

_MAX_TOKENS = 120  # bounds the depth of brackets and the size of every value
_MAX_NESTING = 4
_CONTEXT_CHARS = 80
_MAX_YEARS_APART = 50

_BRACED = r"\{([^{}]{0,200})\}"
_AMOUNT = rf"(?:{CURRENCY} ?)?{DIGITS}"
_BRACKETED = rf"\(({_AMOUNT}%?)\)"
_YEAR = r"1[89]\d\d|20\d\d|2100"
_FUNCTIONS = r"sqrt|root|log\w*|ln|sin|cos|tan|exp|abs|mod|modulo|twice|double|triple|half|negative"
_LABEL = rf"(?!(?:{_FUNCTIONS}|plus|minus|times|by|of|is)\b)(?:[^\W\d]\w{{1,30}}|{_YEAR})"
_LATEX_GROUPS = (
    (rf"\\(?:text|textbf|mathrm|mathbf|boxed){_BRACED}", r"\1"),
    (rf"\\[dt]?frac\{{({DIGITS})\}}\{{({DIGITS})\}}", r"(\1/\2)"),
    (rf"\\[dt]?frac{_BRACED}{_BRACED}", r"((\1)/(\2))"),
)
_REWRITES = (
    (r"\{,\}", ","),
    *_LATEX_GROUPS * _MAX_NESTING,
    (r"\\(?:times|cdot)(?![a-z])", "×"),
    (r"\\div(?![a-z])", "÷"),
    (r"\\approx(?![a-z])", "≈"),
    (r"\\(?:left|right)(?![a-z])|\\[()\[\]]|\$\$|`|&(?==)|\\(?=[%$*])", ""),
    (r"(?:\\[,;! ]|[^\S\n])+", " "),
    (r"(?<=[\d)])(?:\*\*(?=[-\d(])| \*\* )", "^"),
    (r"\*\*|__", ""),
    (r"(?<!\S)\*([^\s*][^*\n]{0,200}[^\s*])\*(?![\w(])", r"\1"),
    (r"(?<![\w\\])\$([-(\d][^$\n]{0,200}[^\s$])\$(?!\d)", r"\1"),
    (r"^ ?(?:\d{1,2}[.)]|\(\d{1,2}\)|[*•]) (?![-+×*/÷=] )", ""),
    (r"\n ?(?=[=≈])", " "),
    # March (120) + June (310). Before a plain number, "Profit was (30) + 100" may be a loss.
    (rf"\b{_LABEL} {_BRACKETED}(?= [-−–+×*/÷] (?:{_LABEL} ){{1,4}}\()", r"\1"),
    (rf"(?<=[-−–+×*/÷] )(?:{_LABEL} ){{1,4}}{_BRACKETED}", r"\1"),
)
# Only at the start of a clause: "half the sum of 12 and 30" is something else.
_CLAUSE = r"(?:^|(?<=[-.:,;] )|(?<=\bso )|(?<=\bthat ))"
_IN_WORDS = re.compile(
    rf"{_CLAUSE}the (sum|total|product|difference) (?:of|between) "
    rf"((?:{_AMOUNT}, ){{0,20}}{_AMOUNT},? and {_AMOUNT})(?= (?:is|equals|=) )",
    re.I | re.M,
)
_OPERATION_WORDS = {"sum": "+", "total": "+", "product": "×", "difference": "minus"}

_NUMBER_START = rf"(?= ?(?:{CURRENCY} ?)?[\d(])"
_SYMBOLS = {
    "+": r"\+|plus\b",
    "-": r"[-−–]|minus\b",
    "*": rf"[×*·⋅✕]|times\b|multiplied by\b|x{_NUMBER_START}",
    "/": r"[/÷]|divided by\b",
    "@": rf"of{_NUMBER_START}",
    "(": r"[(\[]",
    ")": r"[)\]]",
    "≈": r"(?:=|is|equals) ?(?:~|(?:about|approximately|approx\.?|roughly|around|nearly) )|[≈≃≅]",
    "=": r"==?(?![<>])|equals\b|is equal to\b",
    ":": rf"(?:is|gives|makes)(?= [-−]?(?:{CURRENCY} ?)?\d)",
}
_NOT_A_UNIT = (
    r"(?:plus|minus|times|multiplied|divided|of|equals|is|gives|makes|in|on|at|for|to|and|or|so|"
    r"but|as|which|that|then|the|with|per|out|because|total|altogether|overall|each|more|fewer)\b"
    rf"|x{_NUMBER_START}|(?<= )a \w\w"
)
_TOKEN = re.compile(
    rf"(?P<sign>{CURRENCY} ?)?(?P<digits>{DIGITS}(?::{DIGITS})*+)"
    rf"(?P<percent> ?%| per ?cent\b)?(?P<late_sign> ?{CURRENCY}(?!\d))?"
    rf"(?: ?(?!{_NOT_A_UNIT})(?P<unit>°?[^\W\d_]+|°))?"
    r"(?: \([a-z][a-z ']{2,30}\))?|"
    + "".join(f"(?P<symbol{index}>{form})|" for index, form in enumerate(_SYMBOLS.values()))
    + r"[^\W\d]\w*|[!<>]=|[^ ]",
    re.I,
)

_CLEAN_START = re.compile(r"(?:^|[\n:,.;?!|\"“>→⇒=≈—(]|[^\W\d]\w )\s*\Z")
_PARTIAL_START = re.compile(
    rf"""(?:
    (?:[+×*/÷^]|\S\ [-−–]\s|\b(?:plus|minus|times|divided\ by))\s*(?:[^\W\d]+\ ){{0,4}} # a + June 5
    |\d%?\ (?!(?:and|so|then|but|while|is|was|gives)\b)[^\W\d]+\ (?:of\ )?      # 5 ft 3
    |\d\ :\s*|\d:|\w\.|\.\.\.\s*|\w\(|^[^=]*(?<![\d,])\d{{1,3}},\s*
    |\b(?:{_FUNCTIONS}|average|mean|median|square|cube|power|pi|than|from|between|over|off|not)\ \(?
    |\bof\s
    )\Z""",
    re.I | re.X,
)
# Here "of" introduces the amount itself, where in "half of" it is an operation.
_AMOUNT_OF = re.compile(
    r"\b(sum|total|result|product|difference|an? (?:\w+ )?(?:increase|decrease|rise|drop|gain|loss|"
    r"change|gap|cost|price|profit|saving|balance|value|amount|count|area|perimeter|volume|length|"
    r"distance|weight)) of(?= \Z)",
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
_MULTIPLE = re.compile("|".join(["[kmb]", *SCALES]))
_SCALE = re.compile(
    rf"\b(?:{'|'.join(SCALES)}|hundred|dozen|half|halves|third|quarter|fifth|tenth|squared|cubed|"
    r"factorial|pi|am|pm|remainder|rem|mmn|mil|st|nd|rd|th)s?\b",
    re.I,
)
MEASURE = re.compile(
    r"(?:[kcm]?[gml]|[kmgt]b|mp|[hs]|hr|min|sec|ms|lb|oz|ft|yd|mi|k?wh?|°[cf]?|second|minute|hour|"
    r"day|week|month|year|decade|cent|dollar|euro|pound|pence|ounce|ton|tonne|inch|inche|foot|feet|"
    r"yard|mile|pair|degree|radian|acre|hectare|gallon|sq|square|cubic|"
    r"\w*(?:gram|met(?:er|re)|lit(?:er|re)|byte|pixel|watt))s?"
)
# Dates; "6 ÷ 2/3" and "10% + 80", which have no one meaning; scores and sizes.
_NO_SUM = re.compile(
    r"\d+([-/–])\d+\1\d+|\b(?:1[89]|20)\d\d[-/–]\d\d?\b|\b\d\d?[-/](?:19|20)\d\d\b"
    rf"|(?:÷|/ |divided by) ?{DIGITS}/\d|^{DIGITS}% ?\+ ?[^%]+$|^\d[-–]\d$|\d[xX]\d"
)
_TIGHT_RANGE = re.compile(rf"({DIGITS})%?[-–](?:{CURRENCY})?({DIGITS})")

Token = re.Match[str]


@dataclass(frozen=True)
class Expression:
    """`shape` has a letter for each token: "n+p@n" is a number plus a percentage of a number."""

    text: str
    shape: str
    numbers: tuple[Token, ...]

    @property
    def operators(self) -> str:
        """Those between two operands; a sign is none."""
        return "".join(re.findall(r"(?<=[np)])[-+*/@]", self.shape))

    @property
    def units(self) -> list[str]:
        return [(number["unit"] or "").lower() for number in self.numbers]

    @property
    def currencies(self) -> set[str]:
        return {(n["sign"] or n["late_sign"] or "").strip() for n in self.numbers} - {""}


@dataclass(frozen=True)
class Equation:
    """That `left` comes to `right`. `context` is the sentence around it."""

    left: Expression
    relation: str  # "=", "≈", or ":" for a verb
    right: Expression
    context: str

    @property
    def numbers(self) -> tuple[Token, ...]:
        return self.left.numbers + self.right.numbers

    @property
    def scale(self) -> str:
        """The "k" or " million", as written, of a sum in which every number has it."""
        unit, *others = {*self.left.units, *self.right.units}
        is_sum = not (self.left.operators + self.right.operators).strip("+-")
        last = self.numbers[-1]
        if is_sum and _MULTIPLE.fullmatch(unit) and not others:
            return last.string[last.end("digits") : last.end("unit")]
        return ""

    @property
    def new_unit(self) -> str:
        """The unit of a result whose operands have none."""
        return "" if self.right.operators or any(self.left.units) else self.right.units[0]


def find_equations(text: str) -> Iterator[Equation]:
    text = _plain_text(text)
    for is_run, tokens in groupby(_TOKEN.finditer(text), key=lambda token: bool(token.lastgroup)):
        if is_run:
            yield from filter(_is_arithmetic, _equations(list(tokens), text))


def _plain_text(text: str) -> str:
    """The text without Markdown, LaTeX, labels and list numbers, and with single spaces."""
    text = "\n".join(text.splitlines())
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.M)
    return _IN_WORDS.sub(_as_expression, text)


def _as_expression(found: re.Match[str]) -> str:
    name, operands = found[1].lower(), re.findall(_AMOUNT, found[2])
    if name == "difference":
        if len(operands) > 2:
            return found[0]
        operands.sort(key=lambda amount: find_numbers(amount)[0].values[:1], reverse=True)
    return f"{name}: " + f" {_OPERATION_WORDS[name]} ".join(operands)


def _letter(token: Token) -> str:
    if token["digits"]:
        return "p" if token["percent"] else "n"
    return list(_SYMBOLS)[int(str(token.lastgroup).removeprefix("symbol"))]


def _equations(run: list[Token], text: str) -> Iterator[Equation]:
    shape = "".join(map(_letter, run))
    spans = [list(found.span()) for found in re.finditer(r"(?<![^=≈:])[^=≈:]*", shape)]
    first, last = (shape[start:end] for start, end in (spans[0], spans[-1]))
    # The brackets of "Both (12 + 30 = 42) count" belong to the sentence.
    spans[0][0] += first[:1] == "@" or (first[:1] == "(" and first.count("(") > first.count(")"))
    spans[-1][1] -= last[-1:] == "(" or (last[-1:] == ")" and last.count(")") > last.count("("))
    for (start, middle), (resume, end) in pairwise(spans):
        if not (0 < middle - start <= _MAX_TOKENS and 0 < end - resume <= _MAX_TOKENS):
            continue
        before = text[max(0, run[start].start() - _CONTEXT_CHARS) : run[start].start()]
        after = text[run[end - 1].end() : run[end - 1].end() + _CONTEXT_CHARS]
        if start == spans[0][0] and _began_earlier(before, run[start]):
            continue
        if end == spans[-1][1] and _goes_on(run[end - 1], after):
            continue
        left, right = _side(run[start:middle]), _side(run[resume:end])
        whole = text[run[start].start() : run[end - 1].end()]
        context = re.split(r"\. |\n", before)[-1] + whole + re.split(r"\. |\n", after)[0]
        opens_clause = re.search(rf"{_CLAUSE}\Z", before, re.I | re.M)
        is_result = not (left.operators or re.fullmatch(_YEAR, left.text)) and shape[middle] != ":"
        if len(spans) == 2 and is_result and opens_clause:  # 450 = 120 + 310
            left, right = right, left
        yield Equation(left, shape[middle], right, context)


def _side(tokens: list[Token]) -> Expression:
    text = tokens[0].string[tokens[0].start() : tokens[-1].end()]
    return Expression(text, "".join(map(_letter, tokens)), tuple(t for t in tokens if t["digits"]))


def _began_earlier(before: str, first: Token) -> bool:
    before = _AMOUNT_OF.sub(r"\1", before)
    if len((first["digits"] or "").partition(" ")[0]) <= 2 and _NAMING_WORD.search(before):
        return True
    if _letter(first) == "-":
        is_spaced = first.string.startswith(" ", first.end())
        continues_column = re.search(rf"(?:^|\n)(?:[-+ ]|{CURRENCY})*{DIGITS} ?\n ?\Z", before)
        follows_word = re.search(r"\w ?\Z", before) and (is_spaced or not before.endswith(" "))
        if continues_column or follows_word:
            return True
    return not _CLEAN_START.search(before) or bool(_PARTIAL_START.search(before))


def _goes_on(last: Token, after: str) -> bool:
    after = after.rstrip(" ")
    if len(last["digits"] or "") > 1:  # too large to be meant as a factorial
        after = after.removeprefix("!")
    return not _CLEAN_END.match(after) or bool(_PARTIAL_END.match(after))


def _is_arithmetic(equation: Equation) -> bool:
    left, right = equation.left, equation.right
    if not left.operators or not right.numbers or _OTHER_SYSTEM.search(equation.context):
        return False
    if _NO_SUM.search(left.text) or _NO_SUM.search(right.text) or _names_years(equation):
        return False
    if not right.shape.startswith("-") and (_has_range(left) or _has_range(right)):
        return False
    if equation.relation == ":":  # "12 + 30 is 10 short of 52" and "3 - 1 is 45" state no result
        after = equation.context.rpartition(right.text)[2]
        compares = right.operators or equation.new_unit or re.match(r" (?!and|so|in)\w", after)
        if compares or not re.search(r"[+×*·⋅✕÷−]|\b(?:x|plus|minus|times|by|of)\b", left.text):
            return False
    return _units_agree(equation)


def _names_years(equation: Equation) -> bool:
    """Whether year-like operands may stand for those years' values, as in "2019 + 2020 = 305"."""
    left = equation.left
    if not all(re.fullmatch(_YEAR, number[0]) for number in left.numbers):
        return False
    years = [int(number[0]) for number in left.numbers]
    if left.operators == "-":
        return years[0] <= years[1] or equation.new_unit not in ("year", "years")
    results = find_numbers(equation.right.numbers[0]["digits"])[0].values
    could_be_their_sum = set(left.operators) == {"+"} and any(1000 <= n < 10_000 for n in results)
    return not could_be_their_sum or max(years) - min(years) <= _MAX_YEARS_APART


def _has_range(side: Expression) -> bool:
    ranges = (find_numbers(" to ".join(ends)) for ends in _TIGHT_RANGE.findall(side.text))
    return any(low.values[:1] < high.values[:1] for low, high in ranges)


def _units_agree(equation: Equation) -> bool:
    """Whether the numbers can be compared as they stand, with nothing to convert."""
    left, right = equation.left, equation.right
    units = {unit.removesuffix("s") or "s" for unit in left.units + right.units if unit}
    if len(units) > 1 or len(left.currencies | right.currencies) > 1:
        return False
    if equation.scale:
        return True
    if any(_SCALE.search(number[0].partition(number["digits"])[2]) for number in equation.numbers):
        return False
    if not units:
        return True
    if MEASURE.fullmatch(unit := units.pop()):
        # A sign on the operands and a name on the result may be two currencies.
        return any(right.units) and (any(left.units) or not left.currencies)
    is_variable = len(unit) == 1
    return not is_variable and (any(right.units) or all(left.units))
