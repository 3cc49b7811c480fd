"""Arithmetic on picture sizes and boxes."""

import math
from collections.abc import Iterable

from PIL.Image import Transpose

Size = tuple[int, int]
Box = tuple[float, float, float, float]  # left, top, right, bottom

EXIF_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = {Transpose.ROTATE_90, Transpose.ROTATE_270, Transpose.TRANSPOSE, Transpose.TRANSVERSE}


def fit_within(size: Size, max_pixels: int | None) -> Size:
    """The largest size of this shape within the budget: never enlarged, and no side below 1."""
    width, height = size
    if max_pixels is None or width * height <= max_pixels:
        return size
    scale = math.sqrt(max_pixels / (width * height))
    # The upper bound matters when the other side was rounded up to 1.
    width, height = (max(1, min(int(side * scale), max_pixels)) for side in size)
    return width, height


def turned(size: Size, turn: Transpose | None) -> Size:
    return (size[1], size[0]) if turn in _SIDEWAYS else size


def with_square_pixels(size: Size, pixel_aspect: float) -> Size:
    """Stretch the side that has too few pixels; `pixel_aspect` is a pixel's width over height."""
    width, height = size
    if pixel_aspect >= 1:
        return round(width * pixel_aspect), height
    return width, round(height / pixel_aspect)


def bounds(boxes: Iterable[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def is_centred_in(box: Box, other: Box) -> bool:
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return other[0] <= x <= other[2] and other[1] <= y <= other[3]


def as_fractions(box: Box, width: float, height: float) -> Box:
    shares = (box[0] / width, box[1] / height, box[2] / width, box[3] / height)
    left, top, right, bottom = (min(max(share, 0.0), 1.0) for share in shares)
    return left, top, right, bottom
