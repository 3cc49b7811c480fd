"""The ways in which families scale a picture, and what it then costs in tokens. Free of torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from vlm_demo.backends.contract import Scaled, Size
from vlm_demo.core.options import DETAILS, Detail
from vlm_demo.media.geometry import fit_within

WHITE = (255, 255, 255)
MAX_ASPECT = 32  # a thinner picture would shrink to less than one row of patches

# Processors copy a picture several times at full size, and padding multiplies its area.
_MAX_PIXELS = 64_000_000
_MAX_PADDED_SIDE = 4096
# Qwen's checkpoints allow up to 16,384 tokens a picture, which exhausts even a large GPU.
PICTURE_TOKENS: dict[Detail, int] = {"low": 256, "medium": 1024, "high": 2560}
FRAME_TOKENS: dict[Detail, int] = {"low": 128, "medium": 256, "high": 512}  # for each pair
_VIDEO_SHARE = 2 / 3  # of the context, leaving the rest for text
_PIXELS: dict[Detail, int] = {"low": 512**2, "medium": 1024**2, "high": 2_000_000}
_QWEN_ASPECT = 100  # Qwen refuses more than 200, and rounding the sides adds to it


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


def frames_within(context_tokens: int, frame_tokens: int, limit: int) -> int:
    return max(1, min(limit, int(context_tokens * _VIDEO_SHARE / frame_tokens)))


@dataclass(frozen=True)
class Sizing:
    """For a model of no known family. `shape` is the form in which a server gets a picture."""

    def shape(self, size: Size, detail: Detail) -> Scaled:
        given = padded(size, _QWEN_ASPECT)
        return resized(given, fit_within(given.canvas, _PIXELS[detail]))

    def tokens(self, canvas: Size) -> int:
        """As Qwen2-VL counts, which is more than most models spend on a large picture."""
        return max(64, Patches(28).tokens(canvas))


@dataclass(frozen=True)
class Patches(Sizing):
    """Any shape, at one token for each square."""

    side: int
    least_tokens: int = 4  # the processor enlarges a smaller picture

    def padded(self, size: Size, tokens: float) -> Scaled:
        """Deep enough to keep two rows when it is shrunk to so many tokens."""
        return padded(size, min(_QWEN_ASPECT, tokens / 4))

    def shape(self, size: Size, detail: Detail) -> Scaled:
        """Whole squares, which a processor leaves alone: a box may count their pixels."""
        most = PICTURE_TOKENS[detail]
        given = self.padded(size, most)
        exact = [n / self.side for n in given.canvas]
        grid = [max(1, round(n)) for n in exact]
        if math.prod(grid) > most:
            grid = [math.floor(n * math.sqrt(most / math.prod(exact))) for n in exact]
        if math.prod(grid) < self.least_tokens:
            grid = [math.ceil(n * math.sqrt(self.least_tokens / math.prod(exact))) for n in exact]
        return resized(given, (grid[0] * self.side, grid[1] * self.side))

    def tokens(self, canvas: Size) -> int:
        return math.prod(math.ceil(n / self.side) for n in canvas)


@dataclass(frozen=True)
class Square(Sizing):
    """One tile, whatever the detail."""

    side: int
    patch: int = 14
    fill: tuple[int, int, int] = (122, 116, 104)  # CLIP's mean colour, as in training

    @property
    def tile(self) -> Size:
        return self.side, self.side

    def padded(self, size: Size) -> Scaled:
        """Or the processor would crop a page to its centre."""
        return padded(size, 1, self.fill)

    def shape(self, size: Size, detail: Detail) -> Scaled:
        return fitted(self.padded(size), self.tile)

    def tokens(self, canvas: Size) -> int:
        return (self.side // self.patch) ** 2


@dataclass(frozen=True)
class Tiles(Square):
    """One tile of the whole picture, and a grid of them that the picture's size selects."""

    grids: tuple[Size, ...] = ()  # in pixels
    medium_tiles: int = 3
    most_tiles: int = 4  # the features of a larger grid are pooled to about so many

    def budgeted(self, size: Size, detail: Detail) -> Scaled:
        if detail == "high":
            return padded(size, MAX_ASPECT)
        return self.within(size, 1 if detail == "low" else self.medium_tiles)

    def within(self, size: Size, tiles: int) -> Scaled:
        """The model picks its grid from the picture's size, so a budget has to shrink it."""
        shape = padded(size, MAX_ASPECT)
        boxes = [self.tile, *(g for g in self.grids if math.prod(g) <= tiles * self.side**2)]
        box = max(boxes, key=lambda box: scale_to_fit(shape.canvas, box))
        if scale_to_fit(shape.canvas, box) >= 1:
            return shape
        shape = fitted(shape, box)
        # With no one-tile grid, anything but a square would be enlarged to fill two.
        return shape if box in self.grids else Scaled(shape.size, box, shape.fill)

    def seen(self, shape: Scaled) -> Scaled:
        return fitted(shape, self._grid(shape.canvas))

    def shape(self, size: Size, detail: Detail) -> Scaled:
        given = self.budgeted(fit_within(size, _PIXELS["high"]), detail)
        return min(given, self.seen(given), key=lambda shape: shape.canvas)

    def tokens(self, canvas: Size) -> int:
        across = self.side // self.patch
        grid = self._grid(canvas)
        scale = scale_to_fit(canvas, grid) * across / self.side
        whole = (n * across // self.side for n in grid)
        # The model trims the padding's features, equally from both sides.
        columns, rows = (
            n - (n - int(round(side * scale, 7))) // 2 * 2
            for n, side in zip(whole, canvas, strict=True)
        )
        if (excess := math.sqrt(columns * rows / self.most_tiles) / across) > 1.1:
            columns, rows = int(columns // excess), int(rows // excess)
        return across**2 + rows * (columns + 1)  # a token ends each row

    def _grid(self, canvas: Size) -> Size:
        """The smallest of those that keep the most pixels."""

        def merit(grid: Size) -> tuple[int, int]:
            kept = math.prod(int(n * scale_to_fit(canvas, grid)) for n in canvas)
            return min(kept, math.prod(canvas)), -math.prod(grid)

        return max(self.grids, key=merit)


def distinct_details(shape_at: Callable[[Size, Detail], Scaled]) -> tuple[Detail, ...]:
    """The levels that show more of a large picture than the level below."""
    by_shape: dict[Scaled, Detail] = {}
    for detail in DETAILS:
        by_shape.setdefault(shape_at((3000, 4000), detail), detail)
    return tuple(by_shape.values())
