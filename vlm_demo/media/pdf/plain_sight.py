"""Which text is surely in plain sight, so that most pages need no painting. Runs only in a worker.

That is dark, opaque text on white or a light fill, within a rectangular clip, with nothing drawn
over it later. Any doubt is left to the pixels.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pymupdf
from pymupdf import mupdf

from vlm_demo.media.pdf.lines import Box

_DARK, _LIGHT = 0.6, 0.75  # brightness
_HAIRLINE = 2  # points; a thinner line hides nothing
_MOST_MARKS = 5000
_NOWHERE: Box = (math.inf, math.inf, -math.inf, -math.inf)


class PlainSight:
    """Hears a page's drawing operations in order."""

    def __init__(self, rect: pymupdf.Rect) -> None:
        self.pictured = 0.0  # the area of pictures on the page
        self._rect = rect
        self._clips: list[Box] = [tuple(rect)]
        self._windows: list[Box] = []  # for each print, where it is sure to leave dark ink
        self._marks: list[tuple[Box, float]] = []  # each with the number of prints it may hide
        self._rgb, self._params = mupdf.fz_device_rgb(), mupdf.fz_color_params()

    def handlers(self) -> dict[str, Callable[..., Any]]:
        unsure = ("clip_stroke_path", "clip_image_mask", "begin_mask")
        return {
            **dict.fromkeys(unsure, lambda *_: self._clips.append(_NOWHERE)),
            **dict.fromkeys(("pop_clip", "end_group", "end_tile"), self._pop),
            **dict.fromkeys(("fill_image", "fill_image_mask"), self._picture),
            "clip_path": self._clip,
            "begin_group": self._group,
            "begin_tile": self._tile,
            "fill_path": self._fill,
            "stroke_path": self._stroke,
            "fill_shade": lambda shade, m, *_: self._mark(mupdf.ll_fz_bound_shade(shade, m)),
        }

    def hear_text(self, number: int, operation: str, arguments: tuple[Any, ...]) -> None:
        is_dark = False
        if operation == "fill_text":
            _, space, colour, alpha, _ = arguments
            is_dark = alpha == 1 and self._brightness(space, colour) < _DARK
        self._windows[number:] = [self._clips[-1] if is_dark else _NOWHERE]
        if operation.startswith("clip"):
            self._clips.append(_NOWHERE)

    def holds(self, prints: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """For glyphs with these prints and centres, each x + yj."""
        if len(self._marks) > _MOST_MARKS:
            return np.zeros(len(prints), bool)
        x, y = centres.real.copy(), centres.imag.copy()
        left, top, right, bottom = (
            np.array([*self._windows, _NOWHERE]).take(prints, 0, mode="clip").T
        )
        sure = (left < x) & (x < right) & (top < y) & (y < bottom)
        for (left, top, right, bottom), hides in self._marks:
            if hides:
                sure &= (y < top) | (bottom < y) | (x < left) | (right < x) | (prints >= hides)
        return sure

    def _pop(self) -> None:
        del self._clips[max(1, len(self._clips) - 1) :]

    def _clip(self, path: Any, _: int, matrix: Any, __: Any) -> None:
        left, top, right, bottom = self._clips[-1]
        r = mupdf.ll_fz_bound_path(path, None, matrix)
        inner = max(left, r.x0), max(top, r.y0), min(right, r.x1), min(bottom, r.y1)
        self._clips.append(inner if mupdf.ll_fz_path_is_rect(path, matrix) else _NOWHERE)

    def _group(self, *arguments: Any) -> None:
        *_, blend, alpha = arguments
        self._clips.append(self._clips[-1] if (blend, alpha) == (0, 1) else _NOWHERE)

    def _tile(self, area: Any, _: Any, __: float, ___: float, matrix: Any, *ids: int) -> int:
        self._mark(mupdf.ll_fz_transform_rect(area, matrix))
        self._clips.append(_NOWHERE)
        return 0  # not in any cache

    def _picture(self, _: Any, matrix: Any, *__: Any) -> None:
        r = mupdf.ll_fz_transform_rect(mupdf.fz_unit_rect, matrix)
        self.pictured += abs(self._rect & (r.x0, r.y0, r.x1, r.y1))
        self._mark(r)

    def _fill(self, path: Any, _: int, matrix: Any, space: Any, colour: Any, *__: Any) -> None:
        if len(self._marks) <= _MOST_MARKS:
            r = mupdf.ll_fz_bound_path(path, None, matrix)
            is_plain = self._clips[-1] is not _NOWHERE
            self._mark(r, is_light=is_plain and self._brightness(space, colour) > _LIGHT)

    def _stroke(self, path: Any, pen: Any, matrix: Any, *_: Any) -> None:
        if pen.linewidth * mupdf.ll_fz_matrix_max_expansion(matrix) >= _HAIRLINE:
            self._mark(mupdf.ll_fz_bound_path(path, pen, matrix))

    def _mark(self, r: Any, is_light: bool = False) -> None:
        """A light mark can hide only the text before it; a dark one is a ground for any."""
        self._marks.append(((r.x0, r.y0, r.x1, r.y1), len(self._windows) if is_light else math.inf))

    def _brightness(self, space: Any, colour: Any) -> float:
        rgb = mupdf.ll_fz_convert_color(space, colour, self._rgb.m_internal, None, self._params)
        return 0.3 * rgb[0] + 0.6 * rgb[1] + 0.1 * rgb[2]
