"""A page's words as lines, each cut at its wide gaps into runs: a phrase, or a table's cell."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box, bounds

# In heights of the line:
_WIDE_GAP, _GAP_BETWEEN_VALUES = 0.8, 0.4
_LEADER = re.compile(r"[.…·_]{3,}|^[.…]+$")
_OPENS = re.compile(r"[$€£¥₹(•·◦▪■●○\ue000-\uf8ff]+")
_CLOSES = re.compile(r"[%)]+|[€₽]")
_FRACTION = re.compile(r"\d+[.,]\d")
_CURRENCY = re.compile("[$£¥₹]")
_AMOUNT = r"\W{0,4}(?:[A-Z]{3} ?|RM ?)?\d[\d\W]*(?:[^\W\d]{1,2}\W{0,2})?|[-–—]"
_VALUE = re.compile(rf"(?:{_AMOUNT})(?: [^\W\d]+){{0,2}}")  # with its unit


class Run(NamedTuple):
    text: str
    box: Box  # turned so that the text runs across, and with one unit for both sides
    shown: Box  # in fractions of the page

    @property
    def height(self) -> float:
        return self.box[3] - self.box[1]

    @property
    def size(self) -> int:
        """In bytes, which track a small model's tokens in any script."""
        return len(self.text.encode(errors="replace"))

    @property
    def is_value(self) -> bool:
        return bool(_VALUE.fullmatch(self.text))


Line = list[Run]


def lines_of(words: Sequence[Word], size: tuple[float, float]) -> list[Line]:
    """The words come in reading order, which keeps the columns of a page apart."""
    lines: list[Line] = []
    for word in _level(words, size):
        last = lines[-1][-1] if lines else None
        if last is None or not _abreast(last, word):
            lines.append([word])
        elif _goes_on(last, word):
            lines[-1][-1] = joined([last, word])
        else:
            lines[-1].append(word)
    return lines


def joined(runs: Sequence[Run]) -> Run:
    text = " ".join(run.text for run in runs)
    return Run(text, bounds(run.box for run in runs), bounds(run.shown for run in runs))


def overlap(first: Box, second: Box) -> float:
    """From left to right; negative for a gap."""
    return min(first[2], second[2]) - max(first[0], second[0])


def _level(words: Sequence[Word], size: tuple[float, float]) -> list[Run]:
    width, height = size
    runs = [
        Run(text, (left * width, top * height, right * width, bottom * height), word.box)
        for word in words
        if (text := _LEADER.sub(" ", word.text).strip())
        for left, top, right, bottom in [word.box]
    ]
    long = [n for n, run in enumerate(runs) if len(run.text) > 3]
    tall = [n for n in long if runs[n].height > runs[n].box[2] - runs[n].box[0]]
    if len(tall) <= len(long) / 2:
        return runs
    rises = sum(runs[n].box[1] < runs[n - 1].box[1] for n in tall) > len(tall) / 2
    return [
        run._replace(box=(-bottom, left, -top, right) if rises else (top, -right, bottom, -left))
        for run in runs
        for left, top, right, bottom in [run.box]
    ]


def _abreast(first: Run, second: Run) -> bool:
    shared = min(first.box[3], second.box[3]) - max(first.box[1], second.box[1])
    return shared > min(first.height, second.height) / 2


def _goes_on(run: Run, word: Run) -> bool:
    """Accounts set a currency's sign far from its amount, and close to the amount before."""
    if _OPENS.fullmatch(run.text) or _CLOSES.fullmatch(word.text):
        return True
    if _CURRENCY.fullmatch(word.text):
        return False
    widest = _WIDE_GAP
    if re.fullmatch(_AMOUNT, run.text) and word.is_value:
        are_fractions = _FRACTION.match(run.text) and _FRACTION.match(word.text)
        widest = 0 if are_fractions else _GAP_BETWEEN_VALUES  # 1 250 is one number
    return -overlap(run.box, word.box) < widest * min(run.height, word.height)
