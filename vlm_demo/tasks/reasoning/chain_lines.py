"""Grouping lines into steps. The first marker sets the style; lesser ones stay in their step."""

import re
import textwrap
from dataclasses import dataclass, field

from vlm_demo.tasks.reasoning.chain_markers import (
    Line,
    Marker,
    is_heading,
    is_list_entry,
    is_value,
    read_line,
    split_inline_steps,
)
from vlm_demo.tasks.reasoning.chain_step import ANSWER_TITLE, Step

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
    opening: Line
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
        if self.opening.marker is Marker.STEP and not title and rest and is_heading(content):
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
            for piece in [raw] if self._is_nested(indent) else split_inline_steps(raw):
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
        line = read_line(raw.strip())
        if line.marker is Marker.NUMBER and not self._is_list_number(line):
            line = Line(Marker.NONE, 0, "", raw.strip())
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

    def _is_list_number(self, line: Line) -> bool:
        """A lone "42." is a number, unless it is the next step about to begin."""
        return bool(line.title or line.content) or line.number == self.number + 1

    def _append(self, raw: str) -> None:
        if not self.drafts:
            self.drafts.append(_Draft(Line(Marker.NONE, 0, "", ""), 0))
        draft = self.drafts[-1]
        draft.lines += ["", raw.rstrip()] if self.after_blank else [raw.rstrip()]
        draft.last_text = raw.strip() or draft.last_text
        self.after_blank = False

    def _opens_step(self, line: Line) -> bool:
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

    def _label_opens_step(self, line: Line, draft: _Draft) -> bool:
        is_stage = bool(_STAGE.fullmatch(line.title))
        if self.style not in (Marker.NONE, Marker.LABEL) and not draft.is_introduction:
            return is_stage and self.after_blank and self.style in (Marker.NUMBER, Marker.BULLET)
        if is_stage or not is_value(line.content):
            return True
        if self.after_blank:
            return not draft.last_text.endswith(":")
        return is_value(draft.opening.content)

    def _item_opens_step(self, line: Line, draft: _Draft) -> bool:
        if self.style is Marker.NONE or draft.is_introduction:
            return not is_list_entry(line)
        if line.marker is not self.style:
            return False
        if line.marker is Marker.BULLET:
            return not is_list_entry(line) or is_list_entry(draft.opening)
        if line.number == draft.nested_number + 1 and (draft.nested_number or draft.expects_more):
            return line.number == self.number + 1 and not is_list_entry(line)
        return line.number > self.number or not is_list_entry(line)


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
