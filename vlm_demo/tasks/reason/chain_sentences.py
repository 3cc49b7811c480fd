"""Where sentences end, in whole text and in text that is still being written."""

import re
from collections.abc import Iterator
from itertools import pairwise

from vlm_demo.core.numbers import CURRENCY

_STOP = re.compile(r"[.!?][*\"”]{0,3}(?=\s)|。")
_CLOSING_MARK = re.compile(r"[.!?。][*\"”]{0,3}\Z")
_REACH = 32  # a stop is judged by this many characters on each side, and no more

_OPENERS = (
    "The|It|Its|This|That|These|Those|There|They|Their|We|You|He|His|She|Her|I|An?|In|On|At|As|"
    "So|Therefore|Thus|Hence|Then|Next|But|However|Because|Both|According|Based|Explanation"
)
_SAME_SENTENCE = rf"(?! +(?:{_OPENERS})\b(?!\.)) +\S"
_DOTTED = r"(?:\b[A-Za-z]\.[A-Za-z]|\b(?:Inc|Ltd|Co|Corp|Bros|Jr|Sr|Ph\.D|etc))"
_SHORT_FORMS = "Mrs?|Ms|Dr|Prof|Rev|Gen|Sen|Gov|Capt|Lt|Sgt|St|Mt|Ft|Ave|Rd|Blvd|Dept|Univ|vs?|cf"
_BEFORE_NUMBERS = (
    "jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|approx|ca|est|avg|figs?|vol|pp?|ch|art|apt|"
    "ref|tel|ext|rs|fr|nr|nos"
)
# What comes before a stop, and what must follow for that stop to be inside a sentence.
_INNER_STOPS = [
    (re.compile(rf"(?:{before})\Z"), re.compile(after))
    for before, after in (
        (rf"{_DOTTED}|\b(?:{_SHORT_FORMS})", _SAME_SENTENCE),
        (rf"\b(?i:{_BEFORE_NUMBERS})|\w (?i:no)", rf" +(?:#|{CURRENCY})?\d"),
        (r"\b(?i:no)", r" +\d\S*+(?! [-+×=a-z])"),  # "No. 42", but not "No. 12 is less."
        (r"(?<![\w°.])(?<!\d )[A-Z]", rf"(?={_SAME_SENTENCE}) +[A-Z]"),  # an initial
        (r"\A\s*[A-H]", _SAME_SENTENCE),  # an option's letter
        (r"\n *\d{1,2}", " "),  # a list's number
        (r"\A\s*1", r" +(?:\w+\s*\Z|.*\n+ *2\.)"),
    )
]
_KEEPS_ITS_STOP = re.compile(rf"{_DOTTED}\.\Z")


def sentence_ends(text: str) -> Iterator[int]:
    """The position after each closing mark that has a space or line break behind it."""
    for stop in _STOP.finditer(text):
        following = text[stop.end() : stop.end() + _REACH]
        if not any(after.match(following) for after in _doubts(text, stop)):
            yield stop.end()


def settled(text: str) -> str:
    """As much of an unfinished text as splits the same way, whatever is written next."""
    for stop in _STOP.finditer(text, max(0, len(text) - _REACH)):
        if _doubts(text, stop):
            return text[: stop.end()]
    return text


def split_sentences(text: str) -> list[str]:
    """A line break ends a sentence too. Closing marks go, but "U.S." keeps its stop."""
    ends = [0, *sentence_ends(text), len(text)]
    pieces = (text[start:end] for start, end in pairwise(ends))
    lines = (line.strip() for piece in pieces for line in piece.split("\n"))
    return [_without_mark(line) for line in lines if line]


def first_sentence(text: str) -> str:
    return next(iter(split_sentences(text)), "")


def _without_mark(sentence: str) -> str:
    if _KEEPS_ITS_STOP.search(sentence[-_REACH:]):
        return sentence
    return _CLOSING_MARK.sub("", sentence).rstrip()


def _doubts(text: str, stop: re.Match[str]) -> list[re.Pattern[str]]:
    if stop[0] != ".":
        return []
    start = max(0, stop.start() - _REACH)
    return [after for before, after in _INNER_STOPS if before.search(text, start, stop.start())]
