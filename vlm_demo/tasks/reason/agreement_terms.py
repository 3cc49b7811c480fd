"""An answer as comparable terms: lower-case words, and numbers however they were spelled."""

import re
import unicodedata
from decimal import Decimal

from vlm_demo.core.numbers import CURRENCY, DIGITS, SCALES, Number, find_numbers

Term = str | Decimal


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


VERBS = words("is are was were has have had equals = :")
_FILLERS = VERBS | words(
    "in on at of with it its there that this about approximately around roughly"
)
# A small "m" is a million only after a currency sign; elsewhere it may be metres.
_SHORT_SCALES = [
    (re.compile(rf"({CURRENCY} ?{DIGITS}) ?(?i:{m})\b|(\d)(?:{m}| ?(?i:{m}n))\b"), name)
    for m, name in (("M", "million"), ("B", "billion"))
]
# Times, fractions and codes compare as written.
_WORD = re.compile(r"[^\W\d_]\w*(?:[+#]+(?!\w)|-$)?|[=:<>≤≥]|\d+(?:[.,:/]\d+)*")
_UNIT_NAMES = {"dollar": "$", "euro": "€", "percent": "%", "per cent": "%"}
_REWRITES = [
    (re.compile(pattern, re.I), replacement)
    for pattern, replacement in (
        (r"[−–]", "-"),
        (r"n['’]t\b", " not"),
        (r"\b(it|that|there)['’]s\b", r"\1 is"),
        (r"['’]s\b", ""),
        (r"(?<=\b[a-z])\.(?=[a-z]\b)", ""),
        (r"&", " and "),
        (r"\bat (least|most)\b", r"\1 than"),
        (r"(?<=\d)\+(?!\w)", " or more"),
        (r"(?<=\d)(?:st|nd|rd|th)\b|\bper ?cent\b", ""),
        (r"\b(?:the|an?) (?=\w)(?!(?:and|or|is|has)\b)", ""),
    )
]
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?\.?"
# Not 03/05/2021, whose order depends on the country.
_DATES = [
    re.compile(rf"\b{pattern}\b", re.I)
    for pattern in (
        rf"(?P<day>\d\d?)(?:\.? | of |-){_MONTH},?[ -](?P<year>\d{{4}})",
        rf"{_MONTH} (?P<day>\d\d?),? (?P<year>\d{{4}})",
        r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
    )
]
_EXPONENT = re.compile(r"(?<![\w.,])\d(?:\.\d+)?e[-+]\d\d?\b", re.I)  # as programs save 0.00001
_RAISED = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹¼-¾])")  # or NFKC makes 2509 of 250⁹
_PRONOUN_ONE = re.compile(r"\b((?:the|this|that|which) (?:\w+ )?)one\b", re.I)
_SMALL_NAMES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS_NAMES = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL_NAMES.split())} | {
    word: 10 * value for value, word in enumerate(_TENS_NAMES.split(), start=2)
}
_SCALES = {"hundred": 100, "k": 10**3, **SCALES}
_MAX_SPELLED_WORDS = 20


def gist(terms: list[Term]) -> list[Term]:
    return [term for term in terms if term not in _FILLERS]


def is_value(term: Term) -> bool:
    """Whether it is a number or a date."""
    return isinstance(term, Decimal) or bool(re.fullmatch(r"\d{4}/\d\d/\d\d", term))


def units_in(text: str) -> set[str]:
    """The currencies of its numbers, and their percent signs."""
    named = {unit for name, unit in _UNIT_NAMES.items() if re.search(rf"\d {name}s?\b", text, re.I)}
    return named | {number.unit for number in find_numbers(text) if number.unit}


def read_terms(text: str, point: str = "") -> list[Term]:
    """`point` is the decimal mark, if known."""
    for pattern, name in _SHORT_SCALES:
        text = pattern.sub(rf"\1\2 {name}", text)
    text = _PRONOUN_ONE.sub(r"\1", unicodedata.normalize("NFKC", _RAISED.sub("^", text)))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    for pattern in _DATES:
        text = pattern.sub(_one_spelling, text)
    text = _EXPONENT.sub(lambda found: f"{Decimal(found[0]):f}", text)
    terms: dict[int, Term] = {}
    others = list(text)
    for number in find_numbers(text, point):
        if _stands_alone(number, text):
            terms[number.span[0]] = number.value
            others[slice(*number.span)] = " " * len(number.written)
    terms |= {word.start(): word[0].casefold() for word in _WORD.finditer("".join(others))}
    return _join_numbers([terms[start] for start in sorted(terms)])


def _one_spelling(date: re.Match[str]) -> str:
    month = date["month"].casefold()
    number = _MONTHS.index(month) + 1 if month in _MONTHS else month
    return f"{date['year']}/{number:0>2}/{date['day']:0>2}"


def _stands_alone(number: Number, text: str) -> bool:
    start, end = number.span
    follows = number.written[0].isdecimal() and re.search(
        r"(?:\w|\d[:/])\Z", text[max(0, start - 2) : start]
    )
    is_joined = follows or re.match(r"[:/]\d| \d/\d", text[end : end + 4])
    return bool(number.values) and not (number.is_code or is_joined)


def _join_numbers(terms: list[Term]) -> list[Term]:
    joined: list[Term] = []
    index = 0
    while index < len(terms):
        number, used = _leading_number(terms[index : index + _MAX_SPELLED_WORDS])
        is_signed = joined[-1:] in (["minus"], ["negative"])
        if used and is_signed and not any(isinstance(term, Decimal) for term in joined[-2:]):
            joined[-1] = number.copy_negate()
        else:
            joined.append(number if used else terms[index])
        index += used or 1
    return joined


def _leading_number(terms: list[Term]) -> tuple[Decimal, int]:
    """The number that `terms` begin with, and how many of them spell it."""
    if isinstance(terms[0], Decimal):
        scale = _SCALES.get(str(terms[1])) if len(terms) > 1 else None
        return (terms[0] * scale, 2) if scale and terms[0].adjusted() < 20 else (terms[0], 1)
    total = group = used = 0
    room = 100  # the next word must be below this: "twenty one" is one number, "one two" is not
    for index, word in enumerate(map(str, terms)):
        if _NUMBER_WORDS.get(word, room) < room:
            group += _NUMBER_WORDS[word]
            room = 10 if _NUMBER_WORDS[word] >= 20 else 0
        elif word == "hundred":
            group, room = (group or 1) * 100, 100
        elif word in SCALES and (used or word == "thousand" or word.endswith("illion")):
            total, group, room = total + (group or 1) * _SCALES[word], 0, 100
        elif word == "and" and used and room == 100:
            continue
        else:
            break
        used = index + 1
    return Decimal(total + group), used
