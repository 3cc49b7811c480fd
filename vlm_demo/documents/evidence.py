"""Where an answer's words and numbers stand on a page, and which numbers stand nowhere."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import accumulate

from vlm_demo.core.numbers import CURRENCY, Number, direction, find_numbers, parse_number
from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box

Span = tuple[int, int]

_CJK = "\u3040-\u30ff\u3400-\u9fff"
_MOST_GROUPS = 7
# Q3 and CO2 are names. A longer number, or one with a currency, fraction or scale, is an amount.
_NAME = (
    rf"\b(?!(?:{CURRENCY}|FY|R\d)\d)"
    r"[a-z]{1,12}\d{1,2}(?![.,'’]?\d|\ ?(?:[mb]illion|bn|m|k)\b)"
)
_NOT_A_CLAIM = re.compile(
    r"""^[ \t>*#-]*\(?\d{1,2}[.)]\**[ \t]+(?=\S)  # a list's numbering
    | \b(?:pages?|pp?\.|pg\.?|slides?|steps?|seiten?|p[áa]ginas?)[ *]*\d+
      (?:(?:\ ?[-–]\ ?|,\ and\ |\ (?:and|to|of|&)\ )\d+(?![\d%]|[.,]\d))*
    | 第\ ?\d+\ ?[页頁] | \d+\ ?ページ
    | (?<![\w.-])[\w.-]{1,100}\.(?:pdf|tiff?|png|jpe?g)\b
    | """
    + _NAME,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_PAGE_LIST = re.compile(r"\b(?:pages|pp\.) \d+(?:(?:, |,? and |[-–])\d+)+", re.IGNORECASE)
# On a page, "Net result (7)" is a row of accounts, but "seven (7) days" and "120 (25%)" are not.
_PROSE_GOES_ON = re.compile(r"[,;]| (?!thousand|\w+illion|[mb]n?\b)[a-zà-ÿ]")
_TERM = re.compile(rf"(?=([{_CJK}]{{2}}))|([^\W\d_{_CJK}][^\W_{_CJK}]*)")
_HIRAGANA = re.compile("[\u3040-\u309f]+")  # endings and particles
_FILLER_WORDS = """
    a about above according after all also an and answer any are as at based be because been
    before being below between both but by can could did do document does each for from given had
    has have he her here his how however i if image in indicates into is it its may mentioned
    mentions more most my no not of on one only or other our over page pages pdf per picture
    provided said says shall she should show shown shows so some stated states such text than
    that the their them then there therefore these they this those through thus to under up us
    was we were what when where which while who why will with would yes you your
    al como con de del el en es la las los para por que se un una
    au aux ce dans des du est et il le les par pour qui sont sur une
    auf das dem den der die ein eine fur im ist mit sind und von zu
"""
_FILLER = frozenset(_FILLER_WORDS.split())


@dataclass(frozen=True)
class Highlight:
    box: Box
    text: str
    is_number: bool


def claimed_numbers(answer: str) -> list[Number]:
    """The numbers that an answer asserts: not its list numbering, page references or names."""
    for pattern in (_PAGE_LIST, _NOT_A_CLAIM):
        answer = pattern.sub(lambda match: re.sub(r"\S", "x", match[0]), answer)
    return [_bare(each) for number in find_numbers(answer) for each in _as_meant(number, answer)]


def numbers_not_found(answer: str, pages: Iterable[Sequence[Word]]) -> list[str]:
    """As the answer writes them. With no text on any page there is nothing to go by."""
    texts = [_text_of(words) for words in pages if words]
    values = {value for text in texts for number in _printed(text) for value in number.values}
    missing = [n.written for n in claimed_numbers(answer) if not _is_among(n, values)]
    return list(dict.fromkeys(missing)) if texts else []


def highlights(answer: str, words: Sequence[Word]) -> list[Highlight]:
    text = _text_of(words)
    on_page = list(_printed(text))
    present = {value for number in on_page for value in number.values}
    wanted = {
        value
        for number in claimed_numbers(answer)
        for each in ([number] if present.intersection(number.values) else number.parts)
        for value in each.values
    }
    terms = content_words(answer)
    spans = [(number.span, True) for number in on_page if wanted.intersection(number.values)]
    spans += [(span, False) for span in _joined(s for s, term in _terms(text) if term in terms)]

    starts = [0, *accumulate(len(word.text) + 1 for word in words)]
    found: dict[Box, Highlight] = {}
    for (start, end), is_number in spans:
        for index in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
            box, part = _part_of(words[index], start - starts[index], end - starts[index])
            found.setdefault(box, Highlight(box, part, is_number))
    return list(found.values())


def content_words(text: str) -> set[str]:
    return {term for _, term in _terms(text)}


def _text_of(words: Sequence[Word]) -> str:
    return " ".join(word.text for word in words)


def _bare(number: Number) -> Number:
    """Only the digits are marked, unless the sign may be what is wrong."""
    if number.sign and number.value < 0:
        return number
    start = number.span[0] + number.written.index(number.digits)
    return replace(number, span=(start, start + len(number.digits)), written=number.digits)


def _is_among(number: Number, values: set[Decimal]) -> bool:
    if values.intersection(number.values):
        return True
    return bool(number.parts) and all(_is_among(part, values) for part in number.parts)


def _as_meant(number: Number, text: str) -> Sequence[Number]:
    """A date is its parts, and "a loss of 7" is -7 as well as 7."""
    if not number.values:
        return number.parts
    if not number.sign and direction(number, text) < 0:
        return [replace(number, values=(*number.values, *(-value for value in number.values)))]
    return [number]


def _printed(text: str) -> Iterator[Number]:
    """Every number that a page may mean. Its cells run together, so 5 120 185 may hold 5 120."""
    for number in find_numbers(text):
        if _is_in_accounts(number, text):
            number = replace(number, values=tuple(v for v in number.values if v <= 0))
        yield from _as_meant(number, text)
        parts = number.parts if number.values else ()
        for index, first in enumerate(parts):
            yield first
            for last in parts[index + 1 : index + _MOST_GROUPS]:
                span = (first.span[0], last.span[1])
                if joined := parse_number(text[slice(*span)]):
                    yield replace(joined, span=span)


def _is_in_accounts(number: Number, text: str) -> bool:
    start, end = number.span
    is_share = number.unit == "%" and text[start - 2 : start - 1].isdecimal()
    is_year = re.fullmatch(r"\((?:1[89]|20)\d\d\)", number.written)
    return number.sign == "(" and not (is_share or is_year or _PROSE_GOES_ON.match(text, end))


def _terms(text: str) -> Iterator[tuple[Span, str]]:
    """Words without case, accents or a plural's s; pairs of characters where there are no words."""
    for match in _TERM.finditer(text):
        if match[1] and not _HIRAGANA.fullmatch(match[1]):
            yield match.span(1), match[1]
        elif match[2]:
            letters = unicodedata.normalize("NFKD", match[2].casefold())
            word = "".join(letter for letter in letters if not unicodedata.combining(letter))
            if len(word) > 1 and word not in _FILLER:
                yield match.span(2), word.removesuffix("s") if len(word) > 3 else word


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in spans:
        if joined and start <= joined[-1][1]:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _part_of(word: Word, start: int, end: int) -> tuple[Box, str]:
    """A "word" of Chinese can be a whole line, so a match takes only its share of the box."""
    left, top, right, bottom = word.box
    if not re.search(rf"[\s{_CJK}]", word.text):
        return word.box, word.text
    start, end = max(0, start), min(len(word.text), end)
    widths = [2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in word.text]
    first, last = (sum(widths[:edge]) / sum(widths) for edge in (start, end))
    width, height = right - left, bottom - top
    if height > width:
        return (left, top + first * height, right, top + last * height), word.text[start:end]
    return (left + first * width, top, left + last * width, bottom), word.text[start:end]
