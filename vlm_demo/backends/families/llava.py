"""LLaVA-1.5 sees one square; NeXT and OneVision add a grid of tiles to it."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from PIL import Image
from transformers.image_processing_utils import select_best_resolution
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlm_demo.backends.contract import Clip, Scaled, Size
from vlm_demo.backends.families.base import Family, Features, Layout, View
from vlm_demo.backends.families.shapes import MAX_ASPECT, fitted, padded, scale_to_fit
from vlm_demo.core.options import Detail


class Llava(Family):
    title = "LLaVA-1.5"
    single_picture = True

    def __init__(self, processor: Any, config: Any, context_limit: int) -> None:
        if getattr(processor, "patch_size", 0) is None:
            # Processors saved before 2025 lack what they now need to count a picture's tokens.
            has_class_token = config.vision_config.model_type == "clip_vision_model"
            processor.patch_size = config.vision_config.patch_size
            processor.vision_feature_select_strategy = config.vision_feature_select_strategy
            processor.num_additional_image_tokens = int(has_class_token)
        super().__init__(processor, config, context_limit)
        side = config.vision_config.image_size
        self._tile: Size = (side, side)

    @cached_property
    def _blank(self) -> Any:
        """Pixels in the shape that the processor expects when it counts tokens."""
        blank = Image.new("RGB", self._tile)
        return self.processor.image_processor([blank], return_tensors="pt")["pixel_values"]

    def _picture_layout(self, size: Size, detail: Detail) -> Layout:
        given = self._square(size)  # or the processor would crop a page to its centre
        tokens = self.processor.replace_image_token({"pixel_values": self._blank}, 0)
        return Layout(given, fitted(given, self._tile), tokens)

    def _square(self, size: Size) -> Scaled:
        """Padded with the mean colour, as in training."""
        red, green, blue = (int(255 * mean) for mean in self.processor.image_processor.image_mean)
        return padded(size, 1, (red, green, blue))

    def _process(self, view: View, images: list[Image.Image]) -> Any:
        return self.processor.image_processor(images, return_tensors="pt")


class LlavaNext(Llava):
    title = "LLaVA-NeXT"
    _medium_tiles: ClassVar[int] = 3

    def _picture_layout(self, size: Size, detail: Detail) -> Layout:
        given = self._within_budget(padded(size, MAX_ASPECT), detail)
        width, height = given.canvas
        grid = select_best_resolution((height, width), [(h, w) for w, h in self._grids])
        return Layout(given, fitted(given, grid[::-1]), self._tokens(given))

    @property
    def _grids(self) -> list[Size]:
        return [(w, h) for h, w in self.processor.image_processor.image_grid_pinpoints]

    def _within_budget(self, shape: Scaled, detail: Detail) -> Scaled:
        """The model picks its grid from the picture's size, so a budget has to shrink it."""
        if detail == "high":
            return shape
        area = self._tile[0] * self._tile[1] * (1 if detail == "low" else self._medium_tiles)
        boxes = [self._tile, *(grid for grid in self._grids if grid[0] * grid[1] <= area)]
        box = max(boxes, key=lambda box: scale_to_fit(shape.canvas, box))
        if scale_to_fit(shape.canvas, box) >= 1:
            return shape
        shape = fitted(shape, box)
        # With no one-tile grid, anything but a square would be enlarged to fill two.
        return shape if box in self._grids else Scaled(shape.size, box, shape.fill)

    def _tokens(self, given: Scaled) -> str:
        described = {
            "pixel_values": self._blank,
            "image_sizes": [given.canvas[::-1]],
            "batch_num_images": [1],  # in a larger group, OneVision gives each only one tile
        }
        return self.processor.replace_image_token(described, 0)


class LlavaOnevision(LlavaNext):
    title = "LLaVA-OneVision"
    single_picture = False
    _frame_limit = 32
    _medium_tiles = 4

    def _video_layout(self, clip: Clip, detail: Detail) -> Layout:
        given = padded(clip.frames[0].size, MAX_ASPECT)
        tokens = self.processor.replace_video_token({"pixel_values_videos": [clip.frames]}, 0)
        return Layout(given, fitted(given, self._tile), tokens)

    def _process(self, view: View, images: list[Image.Image]) -> Any:
        if view.kind == "video":
            return self._process_video(images)
        return super()._process(view, images)

    def _encoder_output(self, features: list[Features]) -> Any:
        if features[0].kind == "image":
            return super()._encoder_output(features)
        # The model wants videos as one tensor; a single row lets their lengths differ.
        joined = torch.cat([f.embeddings for f in features])
        return BaseModelOutputWithPooling(pooler_output=joined[None])
