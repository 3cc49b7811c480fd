"""Arithmetic on picture sizes. Only `redraw` touches pixels."""

import math

from PIL import Image

from vlm_demo.backends.contract import Scaled, Size

WHITE = (255, 255, 255)
MAX_ASPECT = 32  # a thinner picture would shrink to less than one row of patches

# Processors copy a picture several times at full size, and padding multiplies its area.
_MAX_PIXELS = 64_000_000
_MAX_PADDED_SIDE = 4096


def padded(size: Size, max_aspect: float, fill: tuple[int, int, int] = WHITE) -> Scaled:
    """The picture on a canvas no thinner than `max_aspect`; unchanged if it needs none."""
    if max(size) <= max_aspect * min(size):
        size = times(size, min(1, math.sqrt(_MAX_PIXELS / math.prod(size))))
        return Scaled(size, size, fill)
    size = times(size, min(1, _MAX_PADDED_SIDE / max(size)))
    least = math.ceil(max(size) / max_aspect)
    return Scaled(size, (max(size[0], least), max(size[1], least)), fill)


def resized(shape: Scaled, canvas: Size) -> Scaled:
    """What becomes of `shape` when its canvas is resized."""
    width = max(1, round(shape.size[0] * canvas[0] / shape.canvas[0]))
    height = max(1, round(shape.size[1] * canvas[1] / shape.canvas[1]))
    return Scaled((width, height), canvas, shape.fill)


def fitted(shape: Scaled, box: Size) -> Scaled:
    """`shape` made as large as fits in the box, keeping its proportions."""
    return resized(shape, times(shape.canvas, scale_to_fit(shape.canvas, box)))


def scale_to_fit(size: Size, box: Size) -> float:
    return min(box[0] / size[0], box[1] / size[1])


def times(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def redraw(image: Image.Image, shape: Scaled) -> Image.Image:
    return image if image.size == shape.size == shape.canvas else shape.draw(image)
