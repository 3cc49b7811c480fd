"""An answer as comparable terms: lower-case words, and numbers however they were spelled."""

import re
import unicodedata
from decimal import Decimal

from num2words import num2words

from vlm_demo.core.numbers import CURRENCY, DIGITS, SCALES, find_numbers

Term = str | Decimal

VERBS = frozenset({"is", "are", "was", "were", "has", "have", "had", "equals", "shows", "=", ":"})
_FILLERS = VERBS | {"in", "on", "at", "of", "with", "it", "its", "there", "that", "this", "about"}
_FILLERS |= {"approximately", "around", "roughly"}
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?\.?"
_DATES = (  # not 03/05/2021, whose order depends on the country
    rf"(?P<day>\d\d?)(?:\.? | of |-){_MONTH},?[ -](?P<year>\d{{4}})",
    rf"{_MONTH} (?P<day>\d\d?),? (?P<year>\d{{4}})",
    r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)",
    r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
)
_REWRITES = (
    # A small "m" is a million only after a currency sign; elsewhere it may be metres.
    (rf"({CURRENCY} ?{DIGITS}) ?m\b|(\d)(?-i:M)\b", r"\1\2 million"),
    (rf"({CURRENCY} ?{DIGITS}) ?b\b|(\d)(?-i:B)\b", r"\1\2 billion"),
    (r"\b(?:minus|negative) (?=\d)|[−–]", "-"),
    (r"n['’]t\b", " not"),
    (r"\bat (least|most)\b|\b(up) to\b|(?<=\d)\+(?! ?[\d(])", r" \1\2 than"),
    (r"(?<=\d)[ -]thirds?\b(?!-)", "/3"),
    (r"['’]s\b|(?<=\b[a-z])\.(?=[a-z]\b)|(?<=\d)(?:st|nd|rd|th)\b|\bper ?cent\b", ""),
    (r"\b(?:the|an?) (?=\w)(?!(?:and|or|is|has)\b)", ""),
)
# Times, fractions and codes compare as written.
_WORD = re.compile(r"[^\W\d_]\w*(?:[+#]+(?!\w)|-$)?|[=:<>≤≥]|\d+(?:[.,:/]\d+)*")
_SPELLED = {num2words(n): n for n in (*range(20), *range(20, 100, 10))}
_SCALES = {"hundred": 100, "k": 1000, **SCALES}
_NAME = "|".join(_SPELLED)
_AND_MORE = rf"(?:,? |-|(?<=[dn]) and )(?:{_NAME}|hundred|thousand|[mb]illion)\b"
_IN_WORDS = re.compile(rf"\b(?:{_NAME})\b(?:{_AND_MORE}){{0,20}}", re.I)
_PRONOUN_ONE = re.compile(r"\b((?:the|this|that|which) (?:\w+ )?)one\b", re.I)


def gist(terms: list[Term]) -> list[Term]:
    return [term for term in terms if term not in _FILLERS]


def read_terms(text: str) -> list[Term]:
    text = unicodedata.normalize("NFKC", re.sub("(?<=\\d)(?=[⁰¹²³⁴-⁹¼-¾])", "^", text))
    text = re.sub(r"(?<![\w.,])\d(?:\.\d+)?e[-+]\d\d?\b", lambda n: f"{Decimal(n[0]):f}", text)
    text = _IN_WORDS.sub(_in_digits, _PRONOUN_ONE.sub(r"\1", text))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.I)
    for pattern in _DATES:
        text = re.sub(rf"\b{pattern}\b", _one_spelling, text, flags=re.I)
    terms: dict[int, Term] = {}
    others = list(text)
    for number in find_numbers(text):
        start, end = number.span
        follows = text[start].isdecimal() and re.search(r"(?:\w|\d[:/])\Z", text[:start][-2:])
        if number.values and not (
            number.is_code or follows or re.match(r"[:/]\d| \d/\d", text[end:])
        ):
            word = re.match(r" ?(\w*)", text[end : end + 12])
            scale = _SCALES.get(word[1].lower(), 1) if word else 1
            end += word.end() if word and scale > 1 else 0
            terms[start], others[start:end] = number.value * scale, " " * (end - start)
    terms |= {word.start(): word[0].casefold() for word in _WORD.finditer("".join(others))}
    return [terms[start] for start in sorted(terms)]


def _one_spelling(date: re.Match[str]) -> str:
    month = date["month"].casefold()
    number = _MONTHS.index(month) + 1 if month in _MONTHS else month
    return f"{date['year']}/{number:0>2}/{date['day']:0>2}"


def _in_digits(spelled: re.Match[str]) -> str:
    total = group = 0
    for word in re.findall(r"\w+", spelled[0].casefold()):
        if word in SCALES:
            total, group = total + group * SCALES[word], 0
        elif word in _SPELLED and group % (10 if _SPELLED[word] < 10 else 100):
            return spelled[0]  # "one, two" is a list
        else:
            group = group * 100 if word == "hundred" else group + _SPELLED.get(word, 0)
    return str(total + group)
