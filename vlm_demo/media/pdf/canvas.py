"""A page that can be painted with some of its text left out. Runs only in a worker.

A "print" is one drawing operation that sets text. Prints are numbered in the order of drawing.
"""

import math
from collections.abc import Callable, Container
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymupdf
from pymupdf import _mupdf, mupdf

from vlm_demo.media.pdf.plain_sight import PlainSight

_ZOOM = 1.5  # the narrowest letter of small print still has a pixel to itself
_MOST_PIXELS = 6_000_000
_FLAGS = pymupdf.TEXT_PRESERVE_WHITESPACE | pymupdf.TEXT_PRESERVE_LIGATURES
_FAR = 1e6
_TEXT = ("fill_text", "stroke_text", "clip_text", "clip_stroke_text", "ignore_text")
_GRAPHICS = """
    fill_path stroke_path clip_path clip_stroke_path fill_shade fill_image fill_image_mask
    clip_image_mask pop_clip begin_mask begin_group end_group end_tile set_default_colorspaces
"""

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
