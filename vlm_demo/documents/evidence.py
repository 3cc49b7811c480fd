"""Where an answer's words and numbers stand on a page, and which numbers stand nowhere."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate

from vlm_demo.documents.words import Box, Word

Span = tuple[int, int]

_CJK = "\u3040-\u30ff\u3400-\u9fff"
_SPACES = " \u00a0\u2009\u202f"
_DIGITS = re.compile(r"\d+(?:[.,'’．]\d+)*|(?<![\w.)])\.\d+")
_SPACED = re.compile(rf"\d{{1,3}}(?:[{_SPACES}]\d{{3}}){{1,6}}(?:[.,]\d+)?(?!\d)")
_GROUPED = re.compile(r"(?!0)\d{1,3}(?:([.,'’])\d{3}(?:\1\d{3})*|(?:,\d\d)+,\d{3})")  # Indian too
_CURRENCIES = """
    AED ARS AUD BDT BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR JPY KES KRW
    MXN MYR NGN NOK NTD NZD PHP PKR PLN QAR RMB RON RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR
    Dh Fr Ft Kr KSh RM Rp Rs Sh Tk TL
"""
# Q3 and CO2 are names. A longer number, or one with a currency, fraction or scale, is an amount.
_NAME = (
    rf"\b(?!(?:{'|'.join(_CURRENCIES.split())}|FY|R\d)\d)"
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
class Number:
    span: Span
    written: str
    values: frozenset[Decimal]  # "1,234" has two readings
    parts: tuple["Number", ...] = ()  # "120 185" may be two numbers

    def among(self, values: set[Decimal]) -> bool:
        if self.values & values:
            return True
        return bool(self.parts) and all(part.among(values) for part in self.parts)


@dataclass(frozen=True)
class Highlight:
    box: Box
    text: str
    is_number: bool


def claimed_numbers(answer: str) -> list[Number]:
    """The numbers that an answer asserts: not its list numbering, page references or names."""
    for pattern in (_PAGE_LIST, _NOT_A_CLAIM):
        answer = pattern.sub(lambda match: "_" * len(match[0]), answer)
    numbers: list[Number] = []
    for number in _readings(answer):
        if not numbers or number.span[0] >= numbers[-1].span[1]:
            numbers.append(number)
    return numbers


def numbers_not_found(answer: str, pages: Iterable[Sequence[Word]]) -> list[str]:
    """As the answer writes them. With no text on any page there is nothing to go by."""
    texts = [_text_of(words) for words in pages if words]
    values = {value for text in texts for number in _readings(text) for value in number.values}
    missing = [n.written for n in claimed_numbers(answer) if not n.among(values)]
    return list(dict.fromkeys(missing)) if texts else []


def highlights(answer: str, words: Sequence[Word]) -> list[Highlight]:
    text = _text_of(words)
    on_page = list(_readings(text))
    present = {value for number in on_page for value in number.values}
    wanted = {
        value
        for number in claimed_numbers(answer)
        for each in ([number] if number.values & present else number.parts)
        for value in each.values
    }
    terms = {term for _, term in _terms(answer)}
    spans = [(number.span, True) for number in on_page if number.values & wanted]
    spans += [(span, False) for span in _joined(s for s, term in _terms(text) if term in terms)]

    starts = [0, *accumulate(len(word.text) + 1 for word in words)]
    found: dict[Box, Highlight] = {}
    for (start, end), is_number in spans:
        for index in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
            box, part = _part_of(words[index], start - starts[index], end - starts[index])
            found.setdefault(box, Highlight(box, part, is_number))
    return list(found.values())


def _text_of(words: Sequence[Word]) -> str:
    return " ".join(word.text for word in words)


def _readings(text: str) -> Iterator[Number]:
    """Every number in order of its start, the longest reading first."""
    plain = [number for match in _DIGITS.finditer(text) for number in _split(match)]
    for index, number in enumerate(plain):
        if spaced := _SPACED.match(text, number.span[0]):
            groups = re.split(f"[{_SPACES}]", spaced[0])
            for count in range(len(groups), 1, -1):
                parts = tuple(plain[index : index + count])
                span = (number.span[0], parts[-1].span[1])
                values = _values("".join(groups[:count]))
                yield Number(span, text[slice(*span)], values, parts)
        yield number


def _split(match: re.Match[str]) -> Iterator[Number]:
    """A date or a list, such as 24.12.2020 or 1,2,3, is several numbers."""
    if values := _values(match[0]):
        yield Number(match.span(), match[0], values)
        return
    for part in re.finditer(r"\d+", match[0]):
        span = (match.start() + part.start(), match.start() + part.end())
        yield Number(span, part[0], _values(part[0]))


def _values(written: str) -> frozenset[Decimal]:
    written = written.replace("．", ".")
    readings = [(written, "")]
    if point := re.fullmatch(r"(.*)([.,])(\d+)", written):
        readings += [(point[1] or "0", point[3])] * (point[2] not in point[1])
    return frozenset(
        Decimal(re.sub(r"\D", "", whole) + "." + fraction)
        for whole, fraction in readings
        if whole.isdecimal() or _GROUPED.fullmatch(whole)
    )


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
