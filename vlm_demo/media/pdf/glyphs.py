"""The characters that a page shows. Runs only in a worker.

A glyph counts if painting it changes the page. That one test rules out white, unpainted, covered,
clipped and cropped text, and keeps white on dark and text under a translucent highlight.
"""

import math
from collections.abc import Iterator
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import pymupdf

from vlm_demo.media.file import Font, Glyph
from vlm_demo.media.pdf.bidi import RIGHT_TO_LEFT
from vlm_demo.media.pdf.canvas import Canvas
from vlm_demo.media.pdf.lines import Run

# Differences between pixels, out of 255:
_TRACE, _LEGIBLE, _INKED = 2, 12, 32
# Heights over the baseline, in ems. Other lines' ascenders and descenders miss a letter's core.
_LETTER_CORE, _MARK_CORE, _STRIKE_BAND = (0.05, 0.6), (-0.25, 0.85), (0.14, 0.52)
_COARSE, _FINE = (2, 3), (8, 24)  # points to sample along a glyph and up it
_MOST_COATS = 4
_TINY, _SPECK = 2, 1.01  # points; the second is unreadable in any picture of an A4 page
_A4_HEIGHT = 842
_SCAN_SHARE = 0.6  # of the page's area
_ALIGNED_SHARE = 0.8  # of an OCR layer's words, which lie on the scan's ink
_SAME_PLACE = 0.4, 0.15  # of a glyph's advance along the line, and of its size across it
_THICKEST_STRIKE = 0.25  # ems
_STRUCK_SHARE = 0.6  # of a strike's length; a rule that happens to cross a label is far longer
_LEVEL = 0.95  # the cosine of a line's slope
_DINGBATS = str.maketrans("345678lmnoq", "✓✔✕✖✗✘●❍■❏❑")
_SYMBOLS = {  # tick marks that come with the font's code instead of a Unicode value
    "zapfdingbats": _DINGBATS,
    "zadb": _DINGBATS,
    "wingdings": str.maketrans("\uf06f\uf0a8\uf0fb\uf0fc\uf0fd\uf0fe", "☐☐✗✓☒☑"),
}


class _Table:
    """All of a page's glyphs, with an array for each property."""

    def __init__(self, blocks: list[dict[str, Any]]) -> None:
        self.text: list[str] = []
        self.fonts: list[Font] = []  # by span
        chars: list[dict[str, Any]] = []
        spans: list[tuple[float, ...]] = []
        for block_number, block in enumerate(blocks):
            for line in block.get("lines", ()):
                first = len(spans)
                for span in line["spans"]:
                    chars += span["chars"]
                    self.text += _characters(span)
                    self.fonts.append(_font(span))
                    where = block_number, first, len(spans), span["color"], line["wmode"]
                    spans.append((len(span["chars"]), *where, span["size"], *line["dir"]))
        by_span = np.array(spans).reshape(-1, 9)
        columns = by_span.repeat(by_span[:, 0].astype(int), axis=0).T
        self.block, self.line, self.span, self.print, vertical = columns[1:6].astype(int)
        size = columns[6]
        x, y = _numbers(chars, "origin", 2)
        left, top, right, bottom = _numbers(chars, "bbox", 4)
        # Points and directions are complex numbers, so that turning them is a multiplication.
        self.origin, self.along = x + 1j * y, columns[7] + 1j * columns[8]
        self.along = np.where(self.along == 0, 1, self.along)
        self.corners = np.array([left + 1j * top, right + 1j * bottom])
        centre = (self.corners.mean(axis=0) - self.origin) / self.along
        self.advance = 2 * np.abs(centre.real)
        height = np.abs(((self.corners[1] - self.corners[0]) / self.along).imag)
        # Bitmap fonts and vertical writing tell no true size or baseline; their boxes must do.
        is_square = np.abs((self.along**2).imag) < 0.01
        odd = (vertical > 0) | is_square & ((height > 3 * size) | (height < size / 2))
        self.size = np.where(odd & (height > 0), height, size).clip(0.1)
        self.origin += np.where(odd, 1j * self.along * (centre.imag + 0.3 * self.size), 0)
        self.array = np.array(self.text, "U1")
        self.is_letter = np.char.isalnum(self.array) & (self.advance > 0)
        self.is_space = np.char.isspace(self.array)
        self.word = np.cumsum(self.is_space | (np.diff(self.line, prepend=0) != 0))

    def points(self, which: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        """A row of points for each glyph, clear of its neighbours."""
        across, up = np.meshgrid(np.linspace(-0.3, 0.3, grid[0]), np.linspace(0, 1, grid[1]))
        size, advance = self.size[which, None], self.advance[which, None]
        low, high = np.where(self.is_letter[which, None], _LETTER_CORE, _MARK_CORE).T[..., None]
        x = advance / 2 + across.ravel() * np.where(advance > 0, advance, 0.7 * size)
        y = (low + up.ravel() * (high - low)) * size
        return self.origin[which, None] + (x - 1j * y) * self.along[which, None]


def shown_glyphs(
    page: pymupdf.Page, canvas: Canvas, drawings: list[dict[str, Any]]
) -> tuple[list[Run], int, bool]:
    """Runs on the upright page, the turn that makes it so, and whether they are a scan's layer."""
    table = _Table(canvas.blocks)
    shown = _painted(canvas, table)
    layer = _scan_layer(canvas, table, shown)
    shown |= layer
    turns = np.round(np.angle(table.along[shown], deg=True) / 90).astype(int) % 4
    turn = 90 * int(np.bincount(turns, minlength=1).argmax())
    shown &= ~_repeats(table, shown)
    struck = _struck(canvas, table, shown, list(_strokes(drawings, page.rotation_matrix)))
    runs = list(_runs(table, shown, struck, upright_matrix(page.rect, turn)))
    return runs, turn, bool(layer.any())


def upright_matrix(rect: pymupdf.Rect, turn: int) -> pymupdf.Matrix:
    corner = (rect * pymupdf.Matrix(-turn)).top_left
    return pymupdf.Matrix(-turn) * pymupdf.Matrix(1, 0, 0, 1, -corner.x, -corner.y)


def _numbers(chars: list[dict[str, Any]], key: str, count: int) -> np.ndarray:
    flat = np.fromiter(chain.from_iterable(map(itemgetter(key), chars)), float, count * len(chars))
    return flat.reshape(-1, count).T


def _font(span: dict[str, Any]) -> Font:
    bold, italic = span["flags"] & pymupdf.TEXT_FONT_BOLD, span["flags"] & pymupdf.TEXT_FONT_ITALIC
    return Font(span["font"], bool(bold), bool(italic))


def _characters(span: dict[str, Any]) -> str:
    text, font = "".join(map(itemgetter("c"), span["chars"])), span["font"].lower()
    for name, codes in _SYMBOLS.items():
        if name in font:
            return text.translate(codes)
    return text


def _painted(canvas: Canvas, table: _Table) -> np.ndarray:
    change = np.zeros(len(table.text))
    inked = ~table.is_space & ~np.isin(table.print, list(canvas.unpainted))
    centres = table.origin + (table.advance / 2 - 0.3j * table.size) * table.along
    is_sure = inked & canvas.plain_sight.holds(table.print, centres) & (table.size > _TINY)
    change[is_sure] = 255
    coats = _coats(canvas, table, inked) if (inked & ~is_sure).any() else []
    for prints in coats:
        todo = np.flatnonzero(inked & ~is_sure & np.isin(table.print, list(prints)))
        if not len(todo):
            continue
        pixels = canvas.paint(prints if len(coats) > 1 else None)
        for grid in (_COARSE, _FINE):
            points = table.points(todo, grid)
            with_text, without = canvas.sample(pixels, points), canvas.sample(canvas.bare, points)
            change[todo] = np.abs(with_text - without).max(axis=(1, 2))
            todo = todo[change[todo] < _LEGIBLE]
    shown = (change >= _TRACE) & (_most(change, table.span) >= _LEGIBLE)
    extent = np.maximum(table.size, table.advance / 2)  # a bitmap font may understate its size
    shown &= _most(extent, table.span) > _SPECK * min(1, max(canvas.rect) / _A4_HEIGHT)
    # Punctuation is looked for so high and low that other lines' ink can pass for it.
    has_letters, shows_letters = (_most(table.is_letter & x, table.word) for x in (True, shown))
    return shown & (shows_letters >= has_letters)


def _coats(canvas: Canvas, table: _Table, inked: np.ndarray) -> list[set[int]]:
    """Sets of prints that do not overlap, or a correction's ink would vouch for what it covers."""
    which = np.flatnonzero(inked)
    starts = np.flatnonzero(np.diff(table.span[which], prepend=-1))
    points = table.points(which, (2, 2)) * canvas.zoom
    # Only a letter's core is sure to stay clear of the next line.
    points = np.where(table.is_letter[which, None], points, points.mean(axis=1, keepdims=True))
    edges = [
        pick.reduceat(pick.reduce(axis, axis=1), starts).clip(0, 1e6).astype(int).tolist()
        for pick in (np.minimum, np.maximum)
        for axis in (points.real, points.imag)
    ]
    depth = np.zeros(canvas.size, np.uint8)
    coats: list[set[int]] = [set() for _ in range(_MOST_COATS)]
    spans = sorted(zip(table.print[which][starts].tolist(), *edges, strict=True))
    for number, group in groupby(spans, lambda span: span[0]):
        areas = [depth[top : bottom + 1, left : right + 1] for _, left, top, right, bottom in group]
        coat = min(max(area.max(initial=0) for area in areas), _MOST_COATS - 1)
        coats[coat].add(number)
        for area in areas:
            area[:] = coat + 1
    return [prints for prints in coats if prints]


def _scan_layer(canvas: Canvas, table: _Table, shown: np.ndarray) -> np.ndarray:
    """Unseen text stands for a scan if it lies on the scan's ink and is most of the page's text.

    Scanners leave it unpainted, or draw the scan over it.
    """
    unseen = ~table.is_space & ~_most(shown, table.word)
    if canvas.picture_share < _SCAN_SHARE:
        unseen &= np.isin(table.print, list(canvas.unpainted))
    if unseen.sum() <= shown.sum():
        return np.zeros_like(shown)
    contrast = np.zeros(len(shown))
    colours = canvas.sample(canvas.bare, table.points(np.flatnonzero(unseen), _FINE))
    contrast[unseen] = np.ptp(colours, axis=1).max(axis=1)
    on_ink = unseen & (_most(contrast, table.word) >= _INKED)
    return on_ink & (on_ink.sum() >= _ALIGNED_SHARE * unseen.sum())


def _repeats(table: _Table, shown: np.ndarray) -> np.ndarray:
    """Further prints of a glyph in nearly the same place, which imitate bold or a shadow."""
    repeats, originals = np.zeros_like(shown), np.zeros_like(shown)
    codes, place = table.array.view(np.int32), table.origin / table.along
    for shift in (0, 0.5):  # two glyphs that are nearly level share a row in one of the passes
        which = np.flatnonzero(shown & ~repeats & (table.advance > 0))
        row = np.floor(
            place.imag[which] / (2 * _SAME_PLACE[1] * table.size[which].round().clip(1)) + shift
        )
        which = which[np.lexsort((place.real[which], row, codes[which]))]
        step = np.diff(place[which], prepend=np.inf)
        is_new = np.diff(codes[which], prepend=-1) != 0
        is_new |= np.abs(step.real) > _SAME_PLACE[0] * table.advance[which]
        is_new |= np.abs(step.imag) > _SAME_PLACE[1] * table.size[which]
        first = -_most(-which, np.cumsum(is_new))
        repeats[which] = which != first
        originals[first[which != first]] = True
    # A copy goes whole, though its narrowest letters stand clear of their originals.
    copied, kept, total = (np.bincount(table.span, x) for x in (repeats, originals, shown))
    return repeats | ((copied > total / 2) & (kept == 0))[table.span]


def _strokes(drawings: list[dict[str, Any]], m: pymupdf.Matrix) -> Iterator[tuple[complex, ...]]:
    """The ends of each drawn line, and opposite corners of each filled shape."""
    for drawing in drawings:
        items = drawing["items"]
        ends = [item[1] for item in items if item[0] == "re"]
        if drawing["type"] == "s":
            ends += [(*item[1], *item[-1]) for item in items if item[0] in ("l", "c")]
        else:
            ends = ends or [drawing["rect"]]
        for x0, y0, x1, y1 in ends:
            if abs(x1 - x0) + abs(y1 - y0) > 3:
                yield tuple(
                    complex(x * m.a + y * m.c + m.e, x * m.b + y * m.d + m.f)
                    for x, y in ((x0, y0), (x1, y1))
                )


def _struck(
    canvas: Canvas, table: _Table, shown: np.ndarray, strokes: list[tuple[complex, ...]]
) -> np.ndarray:
    """Glyphs with a visible line through their middle, be it drawn or an annotation."""
    struck = np.zeros_like(shown)
    if not strokes or not shown.any():
        return struck
    directions, counts = np.unique(table.along[shown].round(2), return_counts=True)
    along = directions[counts.argmax()] / abs(directions[counts.argmax()])
    which = np.flatnonzero(shown & (np.abs(table.along - along) < 0.05))
    which = which[np.argsort((table.origin[which] / along).imag)]
    place, size = table.origin[which] / along, table.size[which]
    middle, baseline, largest = place.real + table.advance[which] / 2, place.imag.copy(), size.max()
    ends = np.array(strokes) / along
    ends = ends[np.ptp(ends.imag, axis=1) < np.minimum(np.ptp(ends.real, axis=1), largest) / 4]
    heights = ends.imag.mean(axis=1)
    reach = np.searchsorted(baseline, [heights, heights + _STRIKE_BAND[1] * largest]).T
    for (start, end), y, (first, last) in zip(ends.tolist(), heights, reach, strict=True):
        left, right = sorted((start.real, end.real))
        near = first + np.flatnonzero((left < middle[first:last]) & (middle[first:last] < right))
        if not len(near):
            continue
        rise = (baseline[near] - y) / size[near]
        is_thin = abs(end.imag - start.imag) < _THICKEST_STRIKE * size[near]
        near = near[is_thin & (_STRIKE_BAND[0] < rise) & (rise < _STRIKE_BAND[1])]
        if len(near) and np.ptp(middle[near]) + size[near[0]] >= _STRUCK_SHARE * (right - left):
            across = y + size[near, None] * np.linspace(-0.2, 0.2, 13)
            colours = canvas.sample(canvas.bare, (middle[near, None] + 1j * across) * along)
            above, below = (np.abs(colours - colours[:, [n]]).max(axis=(1, 2)) for n in (0, -1))
            is_line = np.abs(colours[:, 0] - colours[:, -1]).max(axis=1) < np.minimum(above, below)
            struck[which[near]] |= is_line & (above >= _INKED)
    # A bar through one letter of a word makes a sign of it, such as a euro sign of a C.
    is_alone = np.bincount(table.word, struck)[table.word] == 1
    is_in_word = np.bincount(table.word, table.is_letter)[table.word] > 1
    return struck & ~(is_alone & is_in_word & np.char.isalpha(table.array))


def _runs(table: _Table, shown: np.ndarray, struck: np.ndarray, m: pymupdf.Matrix) -> Iterator[Run]:
    """MuPDF's lines on the upright page, broken where a glyph is left out."""
    if not shown.any():
        return
    text, kept = "".join(table.text), shown | table.is_space
    turn, shift = complex(m.a, m.b), complex(m.e, m.f)
    corners, baseline = table.corners * turn + shift, (table.origin * turn + shift).imag
    # For speed, letters that are alike in all ways go together, unless they must be reordered.
    traits = np.array([table.span, table.is_space, kept, struck, baseline.round(1)])
    differs = np.diff(traits, prepend=-1).any(axis=0) | bool(RIGHT_TO_LEFT.search(text))
    firsts = np.flatnonzero(differs)
    edges = (
        pick.reduceat(pick.reduce(axis), firsts)
        for pick in (np.minimum, np.maximum)
        for axis in (corners.real, corners.imag)
    )
    numbers = (column.tolist() for column in (*edges, baseline[firsts], table.size[firsts]))
    fonts = [table.fonts[span] for span in table.span[firsts].tolist()]
    texts = [text[start:end] for start, end in pairwise([*firsts.tolist(), len(text)])]
    glyphs = list(map(Glyph, texts, *numbers, fonts, struck[firsts].tolist()))
    cuts = np.diff([table.line[firsts], kept[firsts]], prepend=-1).any(axis=0)
    has_ink = shown[firsts].tolist()
    for start, end in pairwise([*np.flatnonzero(cuts).tolist(), len(glyphs)]):
        if any(has_ink[start:end]):
            is_level = bool((table.along[firsts[start]] * turn).real > _LEVEL)
            yield Run(glyphs[start:end], int(table.block[firsts[start]]), is_level)


def _most(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each value, the greatest in its group. A group's members stand together."""
    is_first = np.diff(groups, prepend=-math.inf) != 0
    if not len(values):
        return values
    return np.maximum.reduceat(values, np.flatnonzero(is_first))[np.cumsum(is_first) - 1]
