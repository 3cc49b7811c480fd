"""A page's words as rows of phrases, so that a value can be told by what stands beside it."""

import cmath
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from vlm_demo.documents.ocr.strips import is_ideographic
from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box, bounds
from vlm_demo.media.pdf.bidi import leans_right
from vlm_demo.prompt.files import OpenFile

# In heights of a word:
_WORD_GAP = 0.9  # a wider one parts two phrases
_SAME_ROW = 0.55
_NEXT_ROW = 2.4


@dataclass(eq=False)
class Phrase:
    """Words that run on. It is placed as if the writing were level and ran to the right."""

    page: "Page"
    left: float
    right: float
    middle: float
    height: float
    text: str = ""
    words: list[tuple[int, int, Box]] = field(default_factory=list)  # each one's place in `text`
    before: "Phrase | None" = None  # in its row
    after: "Phrase | None" = None
    above: "Phrase | None" = None
    below: "Phrase | None" = None

    def box(self, start: int, end: int) -> Box:
        return bounds(box for first, last, box in self.words if first < end and start < last)

    def overlap(self, other: "Phrase") -> float:
        """Seen from above. It is negative for the gap between them."""
        return min(self.right, other.right) - max(self.left, other.left)


class Page:
    def __init__(self, file: OpenFile, number: int, words: Sequence[Word]) -> None:
        self.file, self.name, self.number = file, file.attachment.name, number
        self.is_scan = not any(word.font.name for word in words)
        self.rows: list[list[Phrase]] = []
        phrases = self._phrases([word for word in words if word.text.strip()])
        for phrase in sorted(phrases, key=lambda each: each.middle):
            row = self.rows[-1] if self.rows else []
            is_clear = all(phrase.overlap(other) < phrase.height for other in row)
            if not (row and is_clear and _is_level(phrase, row[0])):
                self.rows.append([])
            self.rows[-1].append(phrase)
        for index, row in enumerate(self.rows):
            row.sort(key=lambda each: each.left)
            for before, phrase in pairwise(row):
                phrase.before, before.after = before, phrase
            for phrase in row:
                _stack(phrase, self.rows[max(0, index - 3) : index])
        self.phrases = [phrase for row in self.rows for phrase in row]
        self.text = "\n".join(" ".join(each.text for each in row) for row in self.rows)

    def _phrases(self, words: Sequence[Word]) -> list[Phrase]:
        width, height = self.file.media.size(self.number)
        corners = [
            [complex(w.box[n] * width, w.box[n + 1] * height) for n in (0, 2)] for w in words
        ]
        way = _direction([(start + end) / 2 for start, end in corners])
        down = -1 if leans_right("".join(word.text for word in words)) else 1
        phrases: list[Phrase] = []
        for word, (start, end) in zip(words, corners, strict=True):
            centre, size = (start + end) / 2 / way, (end - start) / way
            half = abs(size.real) / 2
            new = Phrase(
                self, centre.real - half, centre.real + half, centre.imag * down, abs(size.imag)
            )
            last = phrases[-1] if phrases else None
            if last and _is_level(new, last) and -last.overlap(new) < _WORD_GAP * last.height:
                is_joined = is_ideographic(last.text[-1]) or is_ideographic(word.text[0])
                last.text += "" if is_joined else " "
                last.left, last.right = min(last.left, new.left), max(last.right, new.right)
            else:
                phrases.append(last := new)
            last.words.append((len(last.text), len(last.text) + len(word.text), word.box))
            last.text += word.text
        return phrases


def _direction(centres: Sequence[complex]) -> complex:
    """Of the writing, as a unit vector: a scan may be askew or lie on its side."""
    steps = [after - before for before, after in pairwise(centres) if after != before]
    quarter = max((1, 1j, -1, -1j), key=lambda q: sum(abs(cmath.phase(s / q)) < 0.2 for s in steps))
    slopes = [slope for step in steps if abs(slope := cmath.phase(step / quarter)) < 0.2]
    return quarter * cmath.rect(1, median(slopes or [0]))


def _is_level(one: Phrase, other: Phrase) -> bool:
    return abs(one.middle - other.middle) < _SAME_ROW * max(one.height, other.height)


def _stack(phrase: Phrase, rows_above: Sequence[list[Phrase]]) -> None:
    for row in reversed(rows_above):
        other = max(row, key=phrase.overlap)
        reach = _NEXT_ROW * max(phrase.height, other.height)
        if phrase.overlap(other) > 0 and phrase.middle - other.middle < reach:
            phrase.above, other.below = other, other.below or phrase
            return
