"""A step of a chain, and how lines make steps: the first marker sets the style."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from vlm_demo.core.numbers import CURRENCY, DIGITS

ANSWER_TITLE = re.compile(r"(?:the |my )?(?:final[ _]?|correct |short )?answer(?: is)?", re.I)


@dataclass(frozen=True)
class Step:
    """`title` is empty where the chain gave none."""

    title: str
    content: str


class Marker(Enum):
    STEP = auto()
    HEADING = auto()
    NUMBER = auto()
    BULLET = auto()
    LABEL = auto()
    NONE = auto()


@dataclass(frozen=True)
class MarkedLine:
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


def _read_line(text: str) -> MarkedLine:
    for marker, pattern in _MARKER_PATTERNS:
        if found := pattern.match(text):
            parts = found.groupdict()
            rest = text[found.end() :].strip()
            if parts.get("bold"):
                rest = rest[2:].lstrip(": ") if rest.startswith("**") else f"**{rest}"
            title, content = _split_title(rest if rest.strip("*") else "")
            if text.startswith("#") and not title:
                title, content = content, ""
            return MarkedLine(marker, int(parts.get("number") or 0), title, content)
    title, content = _split_title(text)
    return MarkedLine(Marker.LABEL if title else Marker.NONE, 0, title, content)


def is_value(text: str) -> bool:
    """Whether this is a bare reading, such as "45%" or "120 bikes", rather than a thought."""
    return bool(_VALUE.fullmatch(text))


def _is_heading(text: str) -> bool:
    """Whether this could be a title, such as "Read the values", rather than a statement."""
    is_reading = re.search(r"\b(?:is|are|was|were|has|had)\b.*\d|[-+×/,]$", text)
    fits = len(text.split()) <= _MAX_TITLE_WORDS and not text.endswith(".")
    return fits and not is_reading and bool(_PLAIN_TITLE.fullmatch(f"{text}:"))


def _is_list_entry(line: MarkedLine) -> bool:
    named = _NAMED_VALUE.fullmatch(line.content)
    return is_value(named[1] if named and not line.title else line.content)


def _split_inline_steps(text: str) -> Iterator[str]:
    """Break "1. Read it. 2. Add up." in two, but not "The value is 2. Then add"."""
    candidates = list(_INLINE_MARKER.finditer(text))
    numbers = {int(found["step"] or found["number"]) for found in candidates}
    last = _read_line(text.strip()).number if candidates else 0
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


_FENCE = re.compile(r"```(\w*)")
_PROSE_FENCES = ("jsonl", "text", "txt", "markdown", "md")
_RULE = re.compile(r"-{3,}|\*{3,}|_{3,}")
_CUT_MARKER = re.compile(r"`{1,2}|[-•]|#{0,6} ?\*{0,2}(?:Step)?|(?:#{1,6} |\*\*)(?:S|St|Ste|\d)")
_BANNER = re.compile(r"(?:reasoning|reason process|steps|solution|thoughts)", re.I)
_INTRODUCTION = re.compile(r"\b(?:steps?|reasoning|think|solution|solve|let|here)\b", re.I)
_STAGE = re.compile(
    r"conclu\w+|result|summary|calculat\w+|comput\w+|compar\w+|check|verif\w+|reasoning", re.I
)
_NESTED_INDENT = 2


@dataclass
class _Draft:
    opening: MarkedLine
    indent: int
    lines: list[str] = field(default_factory=list)
    last_text: str = ""
    nested_number: int = 0

    @property
    def is_answer(self) -> bool:
        return bool(ANSWER_TITLE.fullmatch(self.opening.title))

    @property
    def expects_more(self) -> bool:
        return not self.last_text or self.last_text.endswith(":")

    @property
    def is_introduction(self) -> bool:
        title = self.opening.title
        if self.opening.marker not in (Marker.LABEL, Marker.HEADING) or self.opening.number:
            return False
        return title.lower() == "question" or (
            not self.last_text and bool(_INTRODUCTION.search(title))
        )

    def finish(self) -> Step:
        rest = textwrap.dedent("\n".join(self.lines))
        title, content = self.opening.title, self.opening.content
        if self.opening.marker is Marker.STEP and not title and rest and _is_heading(content):
            return Step(content, rest.strip())
        return Step(title, f"{content}\n{rest}".strip())


@dataclass
class _Reader:
    drafts: list[_Draft] = field(default_factory=list)
    style: Marker = Marker.NONE
    number: int = 0
    after_blank: bool = False
    in_code: bool = False

    def read(self, raw: str) -> None:
        text = raw.strip()
        if self._is_code(text):
            self._append(raw)
        elif not text or _RULE.fullmatch(text) or _FENCE.fullmatch(text):
            self.after_blank = True
        else:
            indent = len(raw.expandtabs(4)) - len(raw.expandtabs(4).lstrip())
            for piece in [raw] if self._is_nested(indent) else _split_inline_steps(raw):
                self._place(piece, indent)

    def _is_code(self, text: str) -> bool:
        was_code = self.in_code
        if fence := _FENCE.fullmatch(text):
            is_prose = any(name.startswith(fence[1].lower()) for name in _PROSE_FENCES)
            self.in_code = not was_code and not is_prose
        return was_code or self.in_code

    def _is_nested(self, indent: int) -> bool:
        if not self.drafts or self.drafts[-1].is_introduction:
            return False
        draft = self.drafts[-1]
        leads_in = draft.opening.marker is Marker.NONE and self.style is Marker.NONE
        return indent >= draft.indent + _NESTED_INDENT and not (leads_in and draft.expects_more)

    def _place(self, raw: str, indent: int) -> None:
        line = _read_line(raw.strip())
        if line.marker is Marker.NUMBER and not self._is_list_number(line):
            line = MarkedLine(Marker.NONE, 0, "", raw.strip())
        if self.drafts and (self._is_nested(indent) or not self._opens_step(line)):
            self._append(raw)
            if line.marker is Marker.NUMBER:
                self.drafts[-1].nested_number = line.number
            return
        if self.drafts and self.drafts[-1].is_introduction:
            self.style = Marker.NONE
        if self.style is Marker.NONE or line.marker in (Marker.STEP, Marker.HEADING):
            self.style = line.marker
        self.number = line.number or self.number
        self.drafts.append(_Draft(line, indent, last_text=line.content))
        self.after_blank = False

    def _is_list_number(self, line: MarkedLine) -> bool:
        """A lone "42." is a number, unless it is the next step about to begin."""
        return bool(line.title or line.content) or line.number == self.number + 1

    def _append(self, raw: str) -> None:
        if not self.drafts:
            self.drafts.append(_Draft(MarkedLine(Marker.NONE, 0, "", ""), 0))
        draft = self.drafts[-1]
        draft.lines += ["", raw.rstrip()] if self.after_blank else [raw.rstrip()]
        draft.last_text = raw.strip() or draft.last_text
        self.after_blank = False

    def _opens_step(self, line: MarkedLine) -> bool:
        draft = self.drafts[-1]
        if line.marker in (Marker.STEP, Marker.HEADING) or ANSWER_TITLE.fullmatch(line.title):
            return True
        if draft.is_answer:
            is_item = line.marker in (Marker.NUMBER, Marker.BULLET) and bool(draft.lines)
            return not draft.expects_more and not is_item
        if line.marker is Marker.LABEL:
            return self._label_opens_step(line, draft)
        if line.marker is Marker.NONE:
            in_paragraphs = self.style in (Marker.NONE, Marker.LABEL)
            return in_paragraphs and self.after_blank and not draft.expects_more
        return self._item_opens_step(line, draft)

    def _label_opens_step(self, line: MarkedLine, draft: _Draft) -> bool:
        is_stage = bool(_STAGE.fullmatch(line.title))
        if self.style not in (Marker.NONE, Marker.LABEL) and not draft.is_introduction:
            return is_stage and self.after_blank and self.style in (Marker.NUMBER, Marker.BULLET)
        if is_stage or not is_value(line.content):
            return True
        if self.after_blank:
            return not draft.last_text.endswith(":")
        return is_value(draft.opening.content)

    def _item_opens_step(self, line: MarkedLine, draft: _Draft) -> bool:
        if self.style is Marker.NONE or draft.is_introduction:
            return not _is_list_entry(line)
        if line.marker is not self.style:
            return False
        if line.marker is Marker.BULLET:
            return not _is_list_entry(line) or _is_list_entry(draft.opening)
        if line.number == draft.nested_number + 1 and (draft.nested_number or draft.expects_more):
            return line.number == self.number + 1 and not _is_list_entry(line)
        return line.number > self.number or not _is_list_entry(line)


def read_lines(text: str) -> list[Step]:
    lines = text.split("\n")
    if _CUT_MARKER.fullmatch(lines[-1].strip()):
        lines.pop()
    reader = _Reader()
    for line in lines:
        reader.read(line)
    steps = (draft.finish() for draft in reader.drafts)
    return [step for step in steps if step.content or _is_worth_showing(step.title)]


def _is_worth_showing(title: str) -> bool:
    return bool(title) and not _BANNER.fullmatch(title)
