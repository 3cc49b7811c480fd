"""Laying a transparent picture on a background against which its content shows."""

import math

import numpy as np
from PIL import Image, ImageFilter

_WHITE, _GREY, _BLACK = (255, 255, 255), (128, 128, 128), (0, 0, 0)
_LOST_ON_WHITE = 215  # brightness above this
_LOST_ON_BLACK = 70  # brightness below this
_NEGLIGIBLE_SHARE = 0.05
_SAMPLE_PIXELS = 1_000_000


def flatten(image: Image.Image) -> Image.Image:
    """RGBA to RGB: on white, on black for light content, or on grey for both light and dark."""
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return image.convert("RGB")
    canvas = Image.new("RGB", image.size, _background(image))
    canvas.paste(image, mask=alpha)
    return canvas


def _background(image: Image.Image) -> tuple[int, int, int]:
    sample = image.reduce(math.ceil(math.sqrt(image.width * image.height / _SAMPLE_PIXELS)))
    brightness = np.asarray(sample.convert("L"))
    alpha = sample.getchannel("A")
    visible = np.asarray(alpha)
    # A light pixel is lost only where it meets the background, not inside a darker outline.
    exposed = visible * (np.asarray(alpha.filter(ImageFilter.BoxBlur(1))) < 255)
    if _share(exposed, brightness > _LOST_ON_WHITE) < _NEGLIGIBLE_SHARE:
        return _WHITE
    # All dark pixels count, since a GIF's dark text often has a pale fringe around it.
    return _BLACK if _share(visible, brightness < _LOST_ON_BLACK) < _NEGLIGIBLE_SHARE else _GREY


def _share(weights: np.ndarray, chosen: np.ndarray) -> float:
    return float(weights[chosen].sum()) / max(float(weights.sum()), 1)
