"""A line of writing that has been cut out of a page, and what a recogniser makes of it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box

_SURE, _POOR, _NOISE = 0.9, 0.8, 0.6
_LINE_SHAPE = 1.8  # a squarer strip may be a tick, a bullet or a logo
_LONG_SHAPE = 5  # and a shorter one, a smudge or a signature
_TRIAL_SHAPE = 10
_MARGIN = 3  # pixels
# In heights of a strip:
_STROKE = 0.12  # less ink in a column is a rule or a dot leader
_REACH = 0.3  # how far a character's ink may lie from where it was reported
_SKIPPED = 0.6  # of strokes alone, which a short word has
_SKIPPED_SHARE = 0.35
_GREEK_WORD = re.compile("[α-ω]{3}")  # RapidOCR has these for formulas, and drops accented ones

Piece = tuple[str, float, float]  # a character or word, from and to a share of the strip's length


class OcrError(VlmDemoError):
    """OCR cannot run on this machine, or failed on a picture."""


@dataclass(frozen=True)
class OcrLine:
    text: str  # in the order of reading, whichever way its script runs
    box: Box  # in pixels of the upright page, like the words' boxes
    confidence: float  # up to 1
    words: tuple[Word, ...]  # what stands between spaces; in Chinese and Japanese, characters
    turn: int = 0  # degrees anticlockwise that make it upright, where it differs from the page


@dataclass(frozen=True, eq=False)
class Strip:
    image: Image.Image  # level
    corners: np.ndarray  # on the page, clockwise from the top left of `image`
    turn: int = 0  # degrees anticlockwise from the page to `image`

    @property
    def is_line(self) -> bool:
        return self.image.width > _LINE_SHAPE * self.image.height

    @property
    def is_long(self) -> bool:
        return self.image.width > _LONG_SHAPE * self.image.height

    def flipped(self) -> "Strip":
        return Strip(self.image.rotate(180), np.roll(self.corners, 2, 0), (self.turn + 180) % 360)

    def trimmed(self) -> "Strip":
        inked = np.flatnonzero(self.ink).tolist() or [0, self.image.width]
        return self.part(max(0, inked[0] - _MARGIN), min(self.image.width, inked[-1] + _MARGIN))

    def part(self, left: int, right: int) -> "Strip":
        width, height = self.image.size
        corners = self._corners_of(left / width, right / width)
        return Strip(self.image.crop((left, 0, right, height)), corners, self.turn)

    def box(self, start: float = 0, end: float = 1) -> Box:
        points = self._corners_of(start, end)
        (left, top), (right, bottom) = points.min(0).tolist(), points.max(0).tolist()
        return left, top, right, bottom

    def _corners_of(self, start: float, end: float) -> np.ndarray:
        starts, ends = self.corners[[0, 0, 3, 3]], self.corners[[1, 1, 2, 2]]
        return starts + np.array([[start], [end], [end], [start]]) * (ends - starts)

    @cached_property
    def ink(self) -> np.ndarray:
        """The inked pixels in each column, clear of the neighbouring lines."""
        grey = np.asarray(self.image.convert("L"), dtype=np.float32)
        band = grey[len(grey) // 6 : len(grey) - len(grey) // 6]
        contrast = np.abs(band - np.median(grey))
        return (contrast > contrast.max() / 2).sum(axis=0)


@dataclass(frozen=True, eq=False)
class Reading:
    strip: Strip
    text: str
    confidence: float
    pieces: tuple[Piece, ...]
    script: str = ""  # of Tesseract's model, if that read it

    @property
    def is_sure(self) -> bool:
        return self.confidence >= _SURE and not self.is_partial

    @property
    def is_poor(self) -> bool:
        return self.confidence < _POOR or self.is_partial

    @property
    def is_noise(self) -> bool:
        return not self.text or self.confidence < _NOISE or self._skipped[1] > 2 * _SKIPPED_SHARE

    @property
    def is_partial(self) -> bool:
        """RapidOCR passes over letters that it does not know, and is sure of the rest."""
        length, share = self._skipped
        return length > _SKIPPED or share > _SKIPPED_SHARE or bool(_GREEK_WORD.search(self.text))

    @property
    def is_unread(self) -> bool:
        if self.strip.is_long:
            return self.is_noise or self.is_partial
        return self.strip.is_line and self._skipped[0] > _SKIPPED

    @property
    def worth(self) -> float:
        """For comparing readings of one strip."""
        return len(self.text.replace(" ", "")) * self.confidence**4

    @cached_property
    def _skipped(self) -> tuple[float, float]:
        """The strokes that no piece accounts for: in heights, and as a share of them all."""
        width, height = self.strip.image.size
        strokes = self.strip.ink > _STROKE * height
        left, reach = strokes.copy(), _REACH * height
        for _, start, end in self.pieces:
            left[max(0, int(start * width - reach)) : int(end * width + reach)] = False
        return int(left.sum()) / height, int(left.sum()) / max(1, int(strokes.sum()))

    def as_line(self) -> OcrLine:
        words = tuple(Word(text, self.strip.box(start, end)) for text, start, end in self._words())
        return OcrLine(self.text, self.strip.box(), self.confidence, words, self.strip.turn)

    def _words(self) -> Iterator[Piece]:
        """Joins the pieces that no space divides."""
        word, first, last, position = "", 1.0, 0.0, 0
        for piece, start, end in self.pieces:
            found = self.text.find(piece, position)
            if word and (found > position or is_ideographic(piece) or is_ideographic(word)):
                yield word, first, last
                word, first, last = "", 1.0, 0.0
            word, first, last = word + piece, min(first, start), max(last, end)
            position = found + len(piece)
        if word:
            yield word, first, last


def sample(strips: Iterable[Strip], count: int) -> list[Strip]:
    """The starts of the longest, which are enough for a trial."""
    longest = sorted(strips, key=lambda each: -each.image.width)[:count]
    return [s.part(0, min(s.image.width, _TRIAL_SHAPE * s.image.height)) for s in longest]


def is_ideographic(text: str) -> bool:
    return "\u2e80" <= text[-1] <= "\u9fff"
