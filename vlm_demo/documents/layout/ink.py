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
_DIRTY_SHARE = 0.005  # of the cells


def measure_ink(image: Image.Image) -> Ink:
    grey = _inner_grey(image)
    rows, columns = (side // _CELL for side in grey.shape)
    cells = grey[: rows * _CELL, : columns * _CELL].reshape(rows, _CELL, columns, _CELL)
    ground = np.median(cells, axis=(1, 3), keepdims=True)
    contrast = np.abs(cells - ground) / np.maximum(ground, _DIMMEST_PAPER)
    if ((contrast > _CLEAR).sum(axis=(1, 3)) > _SPECK).mean() > _DIRTY_SHARE:
        return "clear"
    return "slight" if ((contrast > _FAINT).sum(axis=(1, 3)) > _SPECK).any() else "none"


def _inner_grey(image: Image.Image) -> np.ndarray:
    scale = min(1.0, _SIDE / min(image.size))
    size = [max(2 * _CELL, round(side * scale)) for side in image.size]
    grey = np.asarray(image.convert("L").resize((size[0], size[1])), dtype=np.float32)
    edge = int(min(size) * _EDGE)
    return grey[edge : size[1] - edge, edge : size[0] - edge]
