"""The form in which one model on one kind of server gets its pictures, and their cost there."""

import math
from dataclasses import dataclass, replace

from PIL import Image

from vlm_demo.backends.contract import Scaled, Size
from vlm_demo.backends.families.sizing import Patches, Sizing, Square, distinct_details
from vlm_demo.backends.families.table import ONEVISION, ONEVISION_TILES, Traits
from vlm_demo.backends.remote import ollama
from vlm_demo.core.options import Detail

_TILE_EACH_PICTURE = ("vllm", "vlm-demo")  # others give OneVision one tile for each of several
_MARKER_TOKENS = 2  # around a picture


@dataclass(frozen=True)
class Shown:
    image: Image.Image
    shape: Scaled
    tokens: int
    grid: Size = (1, 1)  # columns and rows of tiles, which then follow it as pictures of their own

    def draw(self) -> list[Image.Image]:
        """New pictures, which carry no metadata."""
        whole = self.shape.draw(self.image)
        if self.grid == (1, 1):
            return [whole]
        (columns, rows), (width, height) = self.grid, whole.size
        tiles = [
            whole.crop(
                (
                    width * x // columns,
                    height * y // rows,
                    width * (x + 1) // columns,
                    height * (y + 1) // rows,
                )
            )
            for y in range(rows)
            for x in range(columns)
        ]
        whole.thumbnail(ONEVISION_TILES.tile)
        return [whole, *tiles]


@dataclass(frozen=True)
class Pictures:
    traits: Traits
    owner: str  # the kind of server

    def show(self, image: Image.Image, detail: Detail, several: bool) -> Shown:
        if several and self.traits is ONEVISION and self.owner not in _TILE_EACH_PICTURE:
            return _in_tiles(image, detail)
        shape = self._sizing.shape(image.size, detail)
        least = ollama.COUNTED_PICTURE_TOKENS if self.owner == ollama.OWNER else 0
        return Shown(image, shape, max(least, self._sizing.tokens(shape.canvas)) + _MARKER_TOKENS)

    @property
    def details(self) -> tuple[Detail, ...]:
        return distinct_details(self._sizing.shape)

    def part_fields(self, several: bool) -> dict[str, str]:
        """Unless told of the others, SGLang gives a LLaVA only the first picture."""
        is_llava = isinstance(self.traits.sizing, Square)
        needed = several and is_llava and self.owner == "sglang"
        return {"modalities": "multi-images"} if needed else {}

    @property
    def _sizing(self) -> Sizing:
        sizing = self.traits.sizing
        if self.owner == ollama.OWNER and isinstance(sizing, Patches):
            return replace(sizing, least_tokens=ollama.LEAST_QWEN_TOKENS)
        return sizing


def _in_tiles(image: Image.Image, detail: Detail) -> Shown:
    """Cut here as the model's processor would cut a picture that came alone."""
    sizing = ONEVISION_TILES
    most = {"low": 1, "medium": sizing.medium_tiles, "high": sizing.most_tiles}[detail]
    shape = sizing.within(image.size, most)
    columns, rows = (math.ceil(n / sizing.side) for n in shape.canvas)
    count = 1 if columns == rows == 1 else 1 + columns * rows
    each = Square(sizing.side).tokens(sizing.tile) + _MARKER_TOKENS
    return Shown(image, shape, count * each, (columns, rows))
