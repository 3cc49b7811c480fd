"""Pieces of a page that may be a value, with the labels that are printed beside them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rapidfuzz import fuzz

from vlm_demo.core.amounts import find_amounts
from vlm_demo.core.numbers import find_numbers
from vlm_demo.media.geometry import bounds
from vlm_demo.tasks.extract.dates import find_dates
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import Detail
from vlm_demo.tasks.extract.page import Phrase
from vlm_demo.tasks.extract.values import readings, squeezed

_MOST_PHRASES = 5  # of one value, such as an address
_PROSE = 56  # characters; a longer phrase is running text
_LEAST_LIKE = 70  # of 100
_COLON = re.compile(r"(?<!\d)[:：#]+\s*(?!//)")
ASIDE = re.compile(r" ?\([^()]*\d[^()]*\)\Z")
_CODE = re.compile(r"(?<!\S)[^\s:：#]*\d\d\S*")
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
    def size(self) -> float:
        """As a number, on its likeliest reading."""
        return next(iter(readings(Field("", "number"), self.text).values()), 0)

    @property
    def extent(self) -> tuple[float, float]:
        """Its left and right, roughly."""
        step = (self.phrase.right - self.phrase.left) / len(self.phrase.text)
        return self.phrase.left + step * self.start, self.phrase.left + step * self.end

    @cached_property
    def lead(self) -> str:
        """The nearest words before it in its row."""
        text, phrase = self.phrase.text[: self.start], self.phrase.before
        while not (label := as_label(text)) and phrase:
            text, phrase = phrase.text, phrase.before
        return label

    @cached_property
    def heading(self) -> str:
        """The words above it, unless they are a value or have one, or it has its own label."""
        above, is_labelled = self.phrase.above, as_label(self.phrase.text[: self.start])
        if not above or is_labelled or re.search(r"\d|[:：].", above.text):
            return ""
        has_value = above.after and (above.after.text[0] in ":：" or not as_label(above.after.text))
        return "" if has_value else as_label(above.text)

    @property
    def follows_colon(self) -> bool:
        beside = [each.text for each in (self.phrase.before, self.phrase.above) if each]
        before = [self.phrase.text[: self.start]] if self.start else beside
        return any(text.rstrip().endswith((":", "：", "#")) for text in before)

    @property
    def is_cut_short(self) -> bool:
        """Whether it leaves out words of a short phrase, besides a label or an aside."""
        text, end = self.phrase.text, self.end
        is_labelled = _COLON.search(text[: self.start]) or _CODE.match(text, self.start)
        rest = f"{'' if is_labelled else text[: self.start]} {text[end:]}".partition("(")[0]
        return len(text) < _PROSE and bool(_WORD.search(rest))

    @property
    def source(self) -> Detail:
        boxes = (each.phrase.box(each.start, each.end) for each in (self, *self.further))
        page, box = self.phrase.page, [round(side, 4) for side in bounds(boxes)]
        return {"text": self.text, "file": page.name, "page": page.number, "box": box}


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
    for number in find_amounts(text):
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
    """What follows each label in it and the part most like `reading`, also with what follows."""
    text = phrase.text
    starts = [found.end() for found in _COLON.finditer(text)] or [0]
    starts += [code.start() for code in _CODE.finditer(text, starts[-1]) if code.end() == len(text)]
    spans = [*(Span(phrase, start, len(text)) for start in starts), *most_like(phrase, reading)]
    spans += [replace(span, end=found.start()) for span in spans if (found := ASIDE.search(text))]
    if text.endswith(")"):
        spans = [s if "(" in s.text else replace(s, end=min(s.end, len(text) - 1)) for s in spans]
    for span in dict.fromkeys(each for each in spans if squeezed(each.text)):
        yield span
        if span.end == len(text):
            yield from _longer(span, reading)


def _longer(span: Span, reading: str) -> Iterator[Span]:
    """For as long as the next phrase, along or below, brings it nearer to `reading`."""
    is_begun = fuzz.partial_ratio(squeezed(span.text), squeezed(reading)) >= _LEAST_LIKE
    if not is_begun or len(span.further) == _MOST_PHRASES:
        return
    last = (span, *span.further)[-1].phrase
    for phrase in filter(None, [last.after, last.below]):
        longer = replace(span, further=(*span.further, Span.whole(phrase)))
        if resemblance(longer.text, reading) >= resemblance(span.text, reading):
            yield longer
            yield from _longer(longer, reading)


def resemblance(text: str, other: str) -> float:
    return fuzz.ratio(squeezed(text), squeezed(other)) / 100


def most_like(phrase: Phrase, reading: str) -> Iterator[Span]:
    """Widened to whole words."""
    text = "".join(character.lower()[0] for character in phrase.text)
    if found := fuzz.partial_ratio_alignment(reading.lower(), text, score_cutoff=_LEAST_LIKE):
        colons = [m.end() for m in _COLON.finditer(text, 0, found.dest_start + 1)]
        words = [w for w in phrase.words if w[0] < found.dest_end and found.dest_start < w[1]]
        if words:
            end = len(text[: words[-1][1]].rstrip(",;"))
            yield Span(phrase, max([words[0][0], *colons]), end)


def agreement(field: Field, text: str, reading: str) -> float:
    if field.type in ("text", "any"):
        return resemblance(text, reading)
    own, read = (readings(field, each).values() for each in (text, reading))
    return float(any(value in read for value in own))


def candidates(field: Field, reading: str, phrases: Sequence[Phrase]) -> Iterator[Span]:
    for phrase in phrases:
        if field.type == "date":
            yield from dates(phrase)
        elif field.type in ("number", "money"):
            yield from numbers(phrase)
        else:
            yield from texts(phrase, reading)
