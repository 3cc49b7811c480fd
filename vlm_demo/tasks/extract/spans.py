"""Pieces of a page that may be a value, with the labels that are printed beside them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rapidfuzz import fuzz

from vlm_demo.core.numbers import find_numbers
from vlm_demo.media.geometry import bounds
from vlm_demo.tasks.extract.dates import find_dates
from vlm_demo.tasks.extract.habits import Detail
from vlm_demo.tasks.extract.page import Phrase
from vlm_demo.tasks.extract.values import squeezed

_MOST_LINES = 5  # of one value, such as an address
_LEAST_LIKE = 70  # of 100
_COLON = re.compile(r"(?<!\d)[:：#]\s*(?!//)")
_WORD = re.compile(r"[^\W\d_]{2}")
# What joins digits into a time, a code or a telephone number.
_JOINED_BEFORE, _JOINED_AFTER = re.compile(r"(?:\d[:/-]|[A-Z]-?)\Z"), re.compile(r"[:/-]\w|[A-Z]")


@dataclass(frozen=True)
class Span:
    phrase: Phrase
    start: int
    end: int
    further: tuple["Span", ...] = ()  # the lines that it runs on to

    @classmethod
    def whole(cls, phrase: Phrase) -> "Span":
        return cls(phrase, 0, len(phrase.text))

    @property
    def text(self) -> str:
        own = self.phrase.text[self.start : self.end]
        return " ".join([own, *(each.text for each in self.further)]).strip()

    @property
    def extent(self) -> tuple[float, float]:
        """Its left and right, roughly."""
        step = (self.phrase.right - self.phrase.left) / len(self.phrase.text)
        return self.phrase.left + step * self.start, self.phrase.left + step * self.end

    @property
    def lead(self) -> str:
        """The nearest words before it in its row."""
        text, phrase = self.phrase.text[: self.start], self.phrase.before
        while not (label := as_label(text)) and phrase:
            text, phrase = phrase.text, phrase.before
        return label

    @property
    def heading(self) -> str:
        return as_label(self.phrase.above.text) if self.phrase.above else ""

    @property
    def source(self) -> Detail:
        boxes = (each.phrase.box(each.start, each.end) for each in (self, *self.further))
        page, box = self.phrase.page, [round(side, 4) for side in bounds(boxes)]
        return {
            "text": self.text,
            "file": page.file.attachment.name,
            "page": page.number,
            "box": box,
        }


def as_label(text: str) -> str:
    """Without its figures, which say nothing of what it names."""
    for found in reversed([*find_numbers(text)]):
        text = f"{text[: found.span[0]]} {text[found.span[1] :]}"
    last = next((part for part in reversed(re.split("[:：]", text)) if _WORD.search(part)), "")
    return " ".join(last.lower().split()).strip(" .,-/*=()")


def dates(phrase: Phrase) -> list[Span]:
    return [Span(phrase, *found.span) for found in find_dates(phrase.text)]


def numbers(phrase: Phrase) -> Iterator[Span]:
    text, taken = phrase.text, dates(phrase)
    for number in find_numbers(text):
        start, end = number.span
        is_code = _JOINED_BEFORE.search(text[:start]) or _JOINED_AFTER.match(text, end)
        is_free = not any(each.start < end and start < each.end for each in taken)
        if number.values and is_free and (is_amount(number.written) or not is_code):
            yield Span(phrase, start, end)


def is_amount(text: str) -> bool:
    """Whether it is written as money is: with a currency, or with two decimals."""
    found = find_numbers(text)
    return any(n.unit != "%" and (n.unit or n.digits[-3:-2] in (".", ",")) for n in found)


def texts(phrase: Phrase, reading: str) -> Iterator[Span]:
    """What follows each label in it, the part most like `reading`, and those with further lines."""
    text = phrase.text
    starts = [found.end() for found in _COLON.finditer(text)] or [0]
    spans = [Span(phrase, start, len(text)) for start in starts]
    for span in {*spans, *_most_like(phrase, reading)}:
        further: list[Span] = []
        while squeezed(span.text) and len(further) < _MOST_LINES:
            yield (longer := Span(phrase, span.start, span.end, tuple(further)))
            below = (further[-1] if further else span).phrase.below
            if not below or span.end < len(text) or len(longer.text) >= len(reading):
                break
            further.append(Span.whole(below))


def _most_like(phrase: Phrase, reading: str) -> Iterator[Span]:
    """Widened to whole words."""
    text = "".join(character.lower()[0] for character in phrase.text)
    if found := fuzz.partial_ratio_alignment(reading.lower(), text, score_cutoff=_LEAST_LIKE):
        colons = [m.end() for m in _COLON.finditer(text, 0, found.dest_start + 1)]
        words = [w for w in phrase.words if w[0] < found.dest_end and found.dest_start < w[1]]
        if words:
            end = len(text[: words[-1][1]].rstrip(",;"))
            yield Span(phrase, max([words[0][0], *colons]), end)
