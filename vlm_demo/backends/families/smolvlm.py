"""SmolVLM and SmolVLM2: a picture is stretched over square tiles, beside one tile of the whole."""

import math
from typing import Any

import torch
from PIL import Image
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

from vlm_demo.backends.contract import Clip, Size
from vlm_demo.backends.families.base import Family, Layout, View, video_metadata
from vlm_demo.backends.families.sizing import MAX_ASPECT, fitted, padded
from vlm_demo.core.options import Detail


class SmolVlm(Family):
    @property
    def _tile_side(self) -> int:
        return self.processor.image_processor.max_image_size["longest_edge"]

    def _picture_layout(self, size: Size, detail: Detail) -> Layout:
        images = self.processor.image_processor
        own = images.size["longest_edge"]
        side = min(
            own, {"low": self._tile_side, "medium": 2 * self._tile_side, "high": own}[detail]
        )
        given = padded(size, MAX_ASPECT)
        rows, columns = self._tiles(given.canvas, side)
        tokens = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        kept = side if rows else min(side, self._tile_side)
        options = {"size": {"longest_edge": side}}
        return Layout(given, fitted(given, (kept, kept)), tokens, options)

    def _tiles(self, size: Size, side: int) -> tuple[int, int]:
        """Rows and columns as the processor cuts them: none when one tile holds everything."""
        no_pixels = torch.empty(size[::-1], device="meta")
        height, width = get_resize_output_image_size(no_pixels, side)
        along = math.ceil(max(height, width) / self._tile_side)
        if along == 1 or not self.processor.image_processor.do_image_splitting:
            return 0, 0
        short_side = along * self._tile_side * min(height, width) // max(height, width)
        across = math.ceil(short_side / self._tile_side)
        return (across, along) if width >= height else (along, across)

    def _video_layout(self, clip: Clip, detail: Detail) -> Layout:
        given = padded(clip.frames[0].size, MAX_ASPECT)
        tokens = self.processor.replace_video_token({"video_metadata": [video_metadata(clip)]}, 0)
        return Layout(given, fitted(given, (self._tile_side, self._tile_side)), tokens)

    def _process(self, view: View, images: list[Image.Image]) -> Any:
        if view.kind == "video":
            return self._process_video(images)
        return self.processor.image_processor([images], **view.layout.options, return_tensors="pt")

    def _split(self, inputs: Any) -> list[Any]:
        tiles = zip(*(values.split(1, dim=1) for values in inputs.values()), strict=True)
        return [dict(zip(inputs, tile, strict=True)) for tile in tiles]
