"""How strongly a page is marked, whatever the colour of its paper."""

from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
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
_DIRTY_SHARE = 0.005  # of the cells


def measure_ink(image: Image.Image) -> Ink:
    grey = _inner_grey(image)
    rows, columns = (side // _CELL for side in grey.shape)
    cells = grey[: rows * _CELL, : columns * _CELL].reshape(rows, _CELL, columns, _CELL)
    ground = np.median(cells, axis=(1, 3), keepdims=True)
    contrast = np.abs(cells - ground) / np.maximum(ground, _DIMMEST_PAPER)
    inked = (contrast > _CLEAR).sum(axis=(1, 3))
    if (inked > _SPECK).mean() > _DIRTY_SHARE or _largest_mark(inked, ground[:, 0, :, 0]) > _DUST:
        return "clear"
    return "slight" if ((contrast > _FAINT).sum(axis=(1, 3)) > _SPECK).any() else "none"


def _largest_mark(inked: np.ndarray, ground: np.ndarray) -> int:
    """Apart from punched holes. OCR cannot be asked, as it may miss a word on an empty page."""
    paper = np.median(ground)
    solid = np.abs(ground - paper) > _CLEAR * max(paper, _DIMMEST_PAPER)
    near_solid = sliding_window_view(np.pad(solid, 2), (5, 5)).any(axis=(2, 3))
    strokes = np.pad(inked * ~near_solid, 1)
    return int(sliding_window_view(strokes, (2, 2)).sum(axis=(2, 3)).max())


def _inner_grey(image: Image.Image) -> np.ndarray:
    scale = min(1.0, _SIDE / min(image.size))
    size = [max(2 * _CELL, round(side * scale)) for side in image.size]
    grey = np.asarray(image.convert("L").resize((size[0], size[1])), dtype=np.float32)
    edge = int(min(size) * _EDGE)
    return grey[edge : size[1] - edge, edge : size[0] - edge]
