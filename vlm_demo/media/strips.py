"""Cutting a very long picture into parts that stay legible when a model scales them."""

import math

import numpy as np
from PIL import Image

_LONGEST_ORDINARY_SHAPE = 4
_PAGE_SHAPE = math.sqrt(2)
_LEGIBLE_SIDE = 1024  # pixels; a picture or part of this length is hardly scaled at all
# As shares of a part's length:
_CUT_LEEWAY = 0.12
_LEAST_OVERLAP, _MOST_OVERLAP = 0.02, 0.08
_GAP = 0.01


def split_long_picture(image: Image.Image, max_parts: int) -> list[Image.Image]:
    """Slightly overlapping parts in reading order, or `[image]` if it is fine as it is."""
    breadth, length = sorted(image.size)
    count = min(max_parts, math.ceil(length / max(breadth * _PAGE_SHAPE, _LEGIBLE_SIDE)))
    if length <= breadth * _LONGEST_ORDINARY_SHAPE or count < 2:
        return [image]
    grey = np.asarray(image.convert("L"))
    if image.height > image.width:
        return [image.crop((0, start, breadth, end)) for start, end in _spans(grey, count)]
    return [image.crop((start, 0, end, breadth)) for start, end in _spans(grey.T, count)]


def _spans(rows: np.ndarray, count: int) -> list[tuple[int, int]]:
    step = len(rows) / count
    gap = max(1, round(step * _GAP))
    ends = [
        _blankest_row(rows, (part - _CUT_LEEWAY) * step, (part + _CUT_LEEWAY) * step, gap)
        for part in range(1, count)
    ]
    starts = [
        _blankest_row(rows, end - _MOST_OVERLAP * step, end - _LEAST_OVERLAP * step, gap)
        for end in ends
    ]
    return list(zip([0, *starts], [*ends, len(rows)], strict=True))


def _blankest_row(rows: np.ndarray, low: float, high: float, gap: int) -> int:
    """The middle of the plainest `gap` rows in a range; among equals, the most central."""
    band = rows[int(low) : int(high)].astype(np.int16)
    detail = np.abs(np.diff(band, axis=1)).sum(axis=1)
    around = np.convolve(detail, np.ones(gap, dtype=np.int64), mode="valid")
    plainest = np.flatnonzero(around == around.min())
    return int(low) + int(plainest[np.abs(plainest - len(around) / 2).argmin()]) + gap // 2
