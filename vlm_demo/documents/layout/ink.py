"""How strongly a page is marked, whatever the colour of its paper."""

from typing import Literal

import numpy as np
from PIL import Image

Ink = Literal["none", "slight", "clear"]  # slight: faint, or no more than dust and punched holes

_SIDE = 1200
_CELL = 16  # pixels, over which paper and lighting are even
_EDGE = 0.03  # of each side, where a scanner leaves shadows
# Shares of the paper's brightness. Print on the other side of a sheet stays under the second.
_FAINT, _CLEAR = 0.12, 0.35
_DIMMEST_PAPER = 96  # on a darker ground, noise would pass for contrast
_SPECK = 10  # pixels in a cell
_DUST = 60  # pixels in four cells; the shortest word has more
_PUNCHED = 0.08  # of each side
_DIRTY_SHARE = 0.005  # of the cells


def measure_ink(image: Image.Image) -> Ink:
    grey = _inner_grey(image)
    rows, columns = (side // _CELL for side in grey.shape)
    cells = grey[: rows * _CELL, : columns * _CELL].reshape(rows, _CELL, columns, _CELL)
    ground = np.median(cells, axis=(1, 3), keepdims=True)
    contrast = np.abs(cells - ground) / np.maximum(ground, _DIMMEST_PAPER)
    inked = (contrast > _CLEAR).sum(axis=(1, 3))
    if (inked > _SPECK).mean() > _DIRTY_SHARE or _largest_mark(inked) > _DUST:
        return "clear"
    return "slight" if ((contrast > _FAINT).sum(axis=(1, 3)) > _SPECK).any() else "none"


def _largest_mark(inked: np.ndarray) -> int:
    """Away from the edges. OCR alone cannot be asked, as it may miss a word on an empty page."""
    top, left = (int(side * _PUNCHED) for side in inked.shape)
    inner = inked[top : inked.shape[0] - top, left : inked.shape[1] - left]
    pairs = inner[1:] + inner[:-1]
    return int((pairs[:, 1:] + pairs[:, :-1]).max(initial=0))


def _inner_grey(image: Image.Image) -> np.ndarray:
    scale = min(1.0, _SIDE / min(image.size))
    size = [max(2 * _CELL, round(side * scale)) for side in image.size]
    grey = np.asarray(image.convert("L").resize((size[0], size[1])), dtype=np.float32)
    edge = int(min(size) * _EDGE)
    return grey[edge : size[1] - edge, edge : size[0] - edge]
