"""A page that can be painted with some of its text left out. Runs only in a worker.

A "print" is one drawing operation that sets text. Prints are numbered in the order of drawing.
"""

import math
from collections.abc import Callable, Container
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pymupdf
from pymupdf import _mupdf, mupdf

from vlm_demo.media.geometry import Box

_ZOOM = 1.5  # the narrowest letter of small print still has a pixel to itself
_MOST_PIXELS = 6_000_000
_FLAGS = pymupdf.TEXT_PRESERVE_WHITESPACE | pymupdf.TEXT_PRESERVE_LIGATURES
_FAR = 1e6
_TEXT = ("fill_text", "stroke_text", "clip_text", "clip_stroke_text", "ignore_text")
_GRAPHICS = """
    fill_path stroke_path clip_path clip_stroke_path fill_shade fill_image fill_image_mask
    clip_image_mask pop_clip begin_mask begin_group end_group end_tile set_default_colorspaces
"""
_DARK, _LIGHT = 0.6, 0.75  # brightness
_HAIRLINE = 2  # points; a thinner line hides nothing
_MOST_MARKS = 5000
_NOWHERE: Box = (math.inf, math.inf, -math.inf, -math.inf)

Handler = Callable[..., Any]


class Canvas:
    """Coordinates are points on the page as it is shown: cropped and rotated."""

    def __init__(self, page: pymupdf.Page) -> None:
        self.rect = page.rect
        self.zoom = min(_ZOOM, math.sqrt(_MOST_PIXELS / max(1.0, abs(self.rect))))
        self.size = math.ceil(self.rect.height * self.zoom), math.ceil(self.rect.width * self.zoom)
        self.unpainted: set[int] = set()  # prints that ask for no ink
        self.plain_sight = PlainSight(self.rect)
        self._list = page.get_displaylist()
        self._print, self._last_text = -1, 0
        self.blocks = self._read()  # as in PyMuPDF's "rawdict", with a span's print as its colour

    @property
    def picture_share(self) -> float:
        return min(1.0, self.plain_sight.pictured / max(1.0, abs(self.rect)))

    @cached_property
    def bare(self) -> np.ndarray:
        """The page without any text."""
        everywhere = mupdf.FzRect(-_FAR, -_FAR, _FAR, _FAR)
        return self._paint(
            lambda device: mupdf.fz_new_culling_device_with_rects2(device, [everywhere.internal()])
        )

    def paint(self, prints: Container[int] | None = None) -> np.ndarray:
        """RGB pixels by row and column, with only these prints. Choosing them is slower."""
        return self._paint(lambda device: device if prints is None else self._sieve(device, prints))

    def sample(self, pixels: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The colours at these points, each x + yj; white beyond the page's edge."""
        points = np.nan_to_num(points) * self.zoom
        row, column = (np.floor(axis).clip(-1, _FAR) for axis in (points.imag, points.real))
        height, width = self.size
        index = (row * width + column).astype(np.intp)
        colours = pixels.reshape(-1, 3).take(index, axis=0, mode="clip").astype(np.int16)
        colours[(row < 0) | (row >= height) | (column < 0) | (column >= width)] = 255
        return colours

    def _read(self) -> list[dict[str, Any]]:
        sheet = mupdf.FzStextPage(mupdf.FzRect(mupdf.FzRect.Fixed_INFINITE))
        device = mupdf.fz_new_stext_device(sheet, mupdf.FzStextOptions(_FLAGS))
        target, rgb, params = device.m_internal, mupdf.fz_device_rgb(), mupdf.fz_color_params()

        def on_text(name: str, text: Any, *rest: Any) -> None:
            number, matrix = self._number(text), rest["stroke" in name]
            self.plain_sight.hear_text(number, name, rest)
            if name == "ignore_text":
                self.unpainted.add(number)
            colour = (number >> 16) / 255, (number >> 8 & 255) / 255, (number & 255) / 255, 0
            mupdf.ll_fz_fill_text2(target, text, matrix, rgb.m_internal, *colour, 1, params)

        handlers = {n: _call(n, target) for n in ("begin_metatext", "end_metatext")}
        handlers |= {name: partial(on_text, name) for name in _TEXT}
        self._replay(_Device(handlers | self.plain_sight.handlers()))
        mupdf.fz_close_device(device)
        return pymupdf.TextPage(sheet).extractRAWDICT()["blocks"]

    def _paint(self, before: Callable[[Any], Any]) -> np.ndarray:
        height, width = self.size
        pixmap = mupdf.fz_new_pixmap(mupdf.fz_device_rgb(), width, height, mupdf.FzSeparations(), 0)
        mupdf.fz_clear_pixmap_with_value(pixmap, 255)
        device = mupdf.fz_new_draw_device(mupdf.fz_scale(self.zoom, self.zoom), pixmap)
        self._replay(before(device))
        mupdf.fz_close_device(device)
        return np.array(mupdf.fz_pixmap_samples_memoryview(pixmap)).reshape(height, width, 3)

    def _sieve(self, device: Any, prints: Container[int]) -> "_Device":
        target, nothing = device.m_internal, mupdf.FzText()

        def on_text(name: str, text: Any, *rest: Any) -> None:
            if self._number(text) in prints:
                _call(name, target)(text, *rest)
            elif name.startswith("clip"):  # the clip's end will follow
                _call(name, target)(nothing.m_internal, *rest)

        handlers = {name: _call(name, target) for name in _GRAPHICS.split()}
        handlers |= {name: partial(on_text, name) for name in _TEXT}
        handlers["begin_tile"] = lambda *tile: mupdf.ll_fz_begin_tile(target, *tile[:5]) or 0
        handlers["end_mask"] = _call("end_mask_tr", target)
        return _Device(handlers)

    def _replay(self, device: Any) -> None:
        self._print, self._last_text = -1, 0
        everywhere = mupdf.FzRect(mupdf.FzRect.Fixed_INFINITE)
        cookie = mupdf.FzCookie()
        mupdf.fz_run_display_list(self._list.this, device, mupdf.FzMatrix(), everywhere, cookie)
        mupdf.fz_close_device(device)

    def _number(self, text: Any) -> int:
        """Filling the letters and then outlining them is one print."""
        address = int(text.this)
        self._print += address != self._last_text
        self._last_text = address
        return self._print


class PlainSight:
    """Hears a page's drawing operations, to spare the painting of text that is surely seen.

    That is dark, opaque text on white or a light fill, within a rectangular clip, with nothing
    drawn over it later. Any doubt is left to the pixels.
    """

    def __init__(self, rect: pymupdf.Rect) -> None:
        self.pictured = 0.0  # the area of pictures on the page
        self.has_paths = False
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
        is_rectangle = mupdf.ll_fz_path_is_rect(path, matrix) or (
            mupdf.ll_fz_is_rectilinear(matrix) and _Outline(path).is_rectangle()
        )
        self._clips.append(inner if is_rectangle else _NOWHERE)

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
        self.has_paths = True
        if len(self._marks) <= _MOST_MARKS:
            r = mupdf.ll_fz_bound_path(path, None, matrix)
            is_plain = self._clips[-1] is not _NOWHERE
            self._mark(r, is_light=is_plain and self._brightness(space, colour) > _LIGHT)

    def _stroke(self, path: Any, pen: Any, matrix: Any, *_: Any) -> None:
        self.has_paths = True
        if pen.linewidth * mupdf.ll_fz_matrix_max_expansion(matrix) >= _HAIRLINE:
            self._mark(mupdf.ll_fz_bound_path(path, pen, matrix))

    def _mark(self, r: Any, is_light: bool = False) -> None:
        """A light mark can hide only the text before it; a dark one is a ground for any."""
        self._marks.append(((r.x0, r.y0, r.x1, r.y1), len(self._windows) if is_light else math.inf))

    def _brightness(self, space: Any, colour: Any) -> float:
        rgb = mupdf.ll_fz_convert_color(space, colour, self._rgb.m_internal, None, self._params)
        return 0.3 * rgb[0] + 0.6 * rgb[1] + 0.1 * rgb[2]


class _Outline(mupdf.FzPathWalker2):
    """MuPDF knows no rectangle whose last side is drawn, and whole documents are clipped by one."""

    def __init__(self, path: Any) -> None:
        super().__init__()
        self.points: list[tuple[float, float]] = []
        self._other_steps = 0
        for step in ("moveto", "lineto", "curveto", "closepath"):
            getattr(self, f"use_virtual_{step}")()
        mupdf.ll_fz_walk_path(path, self.m_internal, self.m_internal)

    def moveto(self, _: Any, *numbers: float) -> None:
        self._other_steps += 1
        self.lineto(_, *numbers[-2:])

    curveto = moveto

    def lineto(self, _: Any, x: float, y: float) -> None:
        self.points.append((x, y))

    def closepath(self, _: Any) -> None:
        pass

    def is_rectangle(self) -> bool:
        is_closed = self._other_steps == 1 and self.points[4:] == self.points[:1]
        is_square = all(a[0] == b[0] or a[1] == b[1] for a, b in pairwise(self.points))
        return is_closed and is_square and len(set(self.points)) == 4


class _Device(mupdf.FzDevice2):
    def __init__(self, handlers: dict[str, Handler]) -> None:
        super().__init__()
        for name, handler in handlers.items():
            setattr(self, name, partial(_without_context, handler))
            getattr(self, f"use_virtual_{name}")()


def _without_context(handler: Handler, _: Any, *arguments: Any) -> Any:
    return handler(*arguments)


def _call(operation: str, device: Any) -> Handler:
    """MuPDF's own function, as the Python wrapper for text cannot pass a colour on."""
    return partial(getattr(_mupdf, f"ll_fz_{operation}"), device)
