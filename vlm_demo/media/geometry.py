"""Arithmetic on picture sizes."""

import math

from PIL.Image import Transpose

Size = tuple[int, int]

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
