"""What one line of a chain looks like: its marker, its title and its content."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from vlm_demo.core.numbers import CURRENCY, DIGITS
from vlm_demo.tasks.reasoning.chain_step import ANSWER_TITLE


class Marker(Enum):
    STEP = auto()
    HEADING = auto()
    NUMBER = auto()
    BULLET = auto()
    LABEL = auto()
    NONE = auto()


@dataclass(frozen=True)
class Line:
    marker: Marker
    number: int
    title: str
    content: str


_MARKERS = (
    (
        Marker.STEP,
        r"(?:[-*•] |#{1,6} ?)?(?P<bold>\*\*)?(?i:step) ?(?P<number>\d{1,3})"
        r"(?: ?[:)]|\.(?!\d)| [-–—](?= |$)|(?=\*)|$)",
    ),
    (Marker.HEADING, r"#{1,6} +(?P<bold>\*\*)?(?:(?P<number>\d{1,2})[.)] )?"),
    (Marker.NUMBER, r"(?P<bold>\*\*)?\(?(?P<number>\d{1,2})[.)](?= |\*\*|$|[A-Z][a-z])"),
    (Marker.BULLET, r"[-*•–] +"),
)
_MARKER_PATTERNS = [(marker, re.compile(pattern)) for marker, pattern in _MARKERS]
_BOLD_TITLE = re.compile(r"\*\*([^*]{1,100})(?:\*\*(:| [-–—] |$|(?<=[:.]\*\*))|\*?$)")
_PLAIN_TITLE = re.compile(r"([^\W\d_](?:[^:.!?=<>{}\[\]*|]|\.(?=\S)){0,70})(?::(?=\s|$)|：)")
_MAX_TITLE_WORDS = 10
_VALUE = re.compile(
    rf"(?:about |~)?[-−+]?(?:{CURRENCY} ?)?{DIGITS}(?::{DIGITS})*+ ?(?:%|{CURRENCY})?"
    r"(?: ?[^\W\d]{1,20}){0,2}+[.,;]?",
    re.I,
)
_NAMED_VALUE = re.compile(r"[^:=+×*/]{1,40}(?:[:=]| [-–])\** (.{1,60})")
_INLINE_MARKER = re.compile(
    r"(?<= )(?:(?:\*\*)?(?P<word>Step) (?P<step>\d{1,2})[:.]"
    r"|(?P<number>\d{1,2})(?P<closer>[.)])(?= [^\W\d_]| \*\*))"
)


def read_line(text: str) -> Line:
    for marker, pattern in _MARKER_PATTERNS:
        if found := pattern.match(text):
            parts = found.groupdict()
            rest = text[found.end() :].strip()
            if parts.get("bold"):
                rest = rest[2:].lstrip(": ") if rest.startswith("**") else f"**{rest}"
            title, content = _split_title(rest if rest.strip("*") else "")
            if text.startswith("#") and not title:
                title, content = content, ""
            return Line(marker, int(parts.get("number") or 0), title, content)
    title, content = _split_title(text)
    return Line(Marker.LABEL if title else Marker.NONE, 0, title, content)


def is_value(text: str) -> bool:
    """Whether this is a bare reading, such as "45%" or "120 bikes", rather than a thought."""
    return bool(_VALUE.fullmatch(text))


def is_heading(text: str) -> bool:
    """Whether this could be a title, such as "Read the values", rather than a statement."""
    is_reading = re.search(r"\b(?:is|are|was|were|has|had)\b.*\d|[-+×/,]$", text)
    fits = len(text.split()) <= _MAX_TITLE_WORDS and not text.endswith(".")
    return fits and not is_reading and bool(_PLAIN_TITLE.fullmatch(f"{text}:"))


def is_list_entry(line: Line) -> bool:
    named = _NAMED_VALUE.fullmatch(line.content)
    return is_value(named[1] if named and not line.title else line.content)


def split_inline_steps(text: str) -> Iterator[str]:
    """Break "1. Read it. 2. Add up." in two, but not "The value is 2. Then add"."""
    candidates = list(_INLINE_MARKER.finditer(text))
    numbers = {int(found["step"] or found["number"]) for found in candidates}
    last = read_line(text.strip()).number if candidates else 0
    start = 0
    for found in candidates:
        number = int(found["step"] or found["number"])
        before = text[max(start, found.start() - 60) : found.start()].rstrip()
        if number == last + 1 and _opens_step(found, before, number + 1 in numbers, last):
            yield text[start : found.start()]
            start, last = found.start(), number
    yield text[start:]


def _opens_step(found: re.Match[str], before: str, has_next: bool, last: int) -> bool:
    after_sentence = before.endswith((".", "!", "?", ";"))
    if not before.strip("#*-•– ") or before.lower().endswith("step"):
        return False
    if found["word"]:
        return after_sentence or before.endswith(":") or (last > 0 and found[0].endswith(":"))
    if last == 0:
        return has_next and (after_sentence or before.endswith(":"))
    if found["closer"] == ")":
        return before.count("(") <= before.count(")")
    follows_operand = re.search(r"(?:[-+×*/=:]|\b(?:is|are|was|of|to|by|and))$", before)
    return after_sentence or (not follows_operand and (has_next or last > 1))


def _split_title(text: str) -> tuple[str, str]:
    found = _BOLD_TITLE.match(text)
    if not found:
        found = _PLAIN_TITLE.match(text)
        if not found or len(found[1].split()) > _MAX_TITLE_WORDS:
            return "", text
    label, _, answer = found[1].partition(":")
    if ANSWER_TITLE.fullmatch(label):  # the bold may cover the answer too
        return label, f"{answer} {text[found.end() :]}".strip()
    return found[1].strip().removesuffix(":"), text[found.end() :].strip()
