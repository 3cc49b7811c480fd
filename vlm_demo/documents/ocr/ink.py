"""How strongly a page is marked, whatever the colour of its paper; and faint marks made clear."""

from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter, ImageOps

# slight: dust, punched holes, or blurs such as the print on the other side of a sheet makes.
Ink = Literal["none", "slight", "faint", "clear"]

_SIDE = 1200
_CELL = 16  # pixels, over which paper and lighting are even
_EDGE = 0.03  # of each side, where a scanner leaves shadows
# Shares of the paper's brightness. Print on the other side of a sheet stays under the second.
_FAINT, _CLEAR = 0.015, 0.35
_ABOVE_GRAIN = 5  # times the paper's usual unevenness
_STRONG = 0.7  # what faint marks are raised to
_EVEN_PAPER = 200  # leaves room for marks that are lighter than their paper
_DIMMEST_PAPER = 96  # on a darker ground, noise would pass for contrast
_SPECK = 10  # pixels in a cell
_DUST = 60  # pixels in four cells; the shortest word has more
_DIRTY_SHARE = 0.005  # of the cells
_SHARP = 0.4  # of a stroke's contrast is lost when it is blurred, unless it was a blur before


class _Sheet:
    """A picture in square cells, each with its paper and the contrast of its pixels to that."""

    def __init__(self, image: Image.Image) -> None:
        scale = min(1.0, _SIDE / min(image.size))
        width, height = (max(2, round(side * scale / _CELL)) * _CELL for side in image.size)
        self.grey = image.convert("L").resize((width, height))
        cells = self.cells(self.grey)
        self.ground = np.median(cells, axis=2)
        self.brightness = np.maximum(self.ground, _DIMMEST_PAPER)
        self.contrast = np.abs(cells - self.ground[..., None]) / self.brightness[..., None]
        self.peak = np.partition(self.contrast, -_SPECK, axis=2)[..., -_SPECK]
        grain = np.median(self.contrast, axis=2)
        self.is_marked = self.peak > np.maximum(_FAINT, _ABOVE_GRAIN * grain)
        # A stroke has the same paper on both sides; the edge of a sheet or a shadow has not.
        step = np.ptp(_around(self.ground, 3), axis=(2, 3)) / self.brightness
        self.is_faint = self.is_marked & (self.peak <= _CLEAR) & (step < self.peak / 2)
        self.is_faint[[0, -1]] = self.is_faint[:, [0, -1]] = False  # which have only one side
        self.is_clear = self.has_strokes((self.contrast > _CLEAR).sum(axis=2))

    @staticmethod
    def cells(grey: Image.Image) -> np.ndarray:
        rows, columns = grey.height // _CELL, grey.width // _CELL
        pixels = np.asarray(grey, dtype=np.float32).reshape(rows, _CELL, columns, _CELL)
        return pixels.swapaxes(1, 2).reshape(rows, columns, -1)

    def has_strokes(self, inked: np.ndarray) -> bool:
        """Apart from dust and holes. OCR cannot be asked: it may miss a word on an empty page."""
        paper = np.median(self.ground)
        solid = np.abs(self.ground - paper) > _CLEAR * max(paper, _DIMMEST_PAPER)
        marks = _around(inked * ~_around(solid, 5).any(axis=(2, 3)), 2).sum(axis=(2, 3))
        return bool((inked > _SPECK).mean() > _DIRTY_SHARE or marks.max() > _DUST)


def measure_ink(image: Image.Image) -> Ink:
    sheet = _Sheet(ImageOps.crop(image, int(min(image.size) * _EDGE)))
    if sheet.is_clear:
        return "clear"
    if not sheet.is_marked.any():
        return "none"
    fine, coarse = (sheet.cells(sheet.grey.filter(ImageFilter.GaussianBlur(r))) for r in (0.7, 3))
    detail = np.abs(fine - coarse).max(axis=2) / sheet.brightness
    is_sharp = sheet.is_faint & (detail > _SHARP * sheet.peak)
    inked = (sheet.contrast > sheet.peak[..., None] / 2).sum(axis=2) * is_sharp
    return "faint" if sheet.has_strokes(inked) else "slight"


def strengthened(image: Image.Image) -> Image.Image:
    """At full contrast. A faint page loses its shading first, or that would take up the range."""
    sheet = _Sheet(image)
    if sheet.is_clear or not sheet.is_faint.any():
        return ImageOps.autocontrast(image, preserve_tone=True)
    paper = np.asarray(Image.fromarray(sheet.ground).resize(image.size, Image.Resampling.BILINEAR))
    contrast = (np.asarray(image.convert("L")) - paper) / np.maximum(paper, _DIMMEST_PAPER)
    gain = _STRONG / np.quantile(sheet.peak[sheet.is_faint], 0.75)
    grey = _EVEN_PAPER * (1 + gain * contrast)
    return Image.fromarray(grey.clip(0, 255).astype(np.uint8)).convert("RGB")


def is_faint(line: Image.Image) -> bool:
    grey = np.asarray(line.convert("L"), dtype=np.float32)
    paper = float(np.median(grey))
    return bool(np.quantile(np.abs(grey - paper), 0.99) < _CLEAR * max(paper, _DIMMEST_PAPER))


def _around(cells: np.ndarray, side: int) -> np.ndarray:
    return sliding_window_view(np.pad(cells, side // 2, "edge"), (side, side))
