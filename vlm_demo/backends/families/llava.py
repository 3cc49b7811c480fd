"""LLaVA-1.5 sees one square; NeXT and OneVision add a grid of tiles to it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlm_demo.backends.contract import Clip, Scaled, Size
from vlm_demo.backends.families.base import Family, Features, Layout, View
from vlm_demo.backends.families.sizing import MAX_ASPECT, Square, Tiles, fitted, padded
from vlm_demo.backends.families.table import Traits
from vlm_demo.core.options import Detail


class Llava(Family):
    def __init__(self, traits: Traits, processor: Any, config: Any, context_limit: int) -> None:
        if getattr(processor, "patch_size", 0) is None:
            # Processors saved before 2025 lack what they now need to count a picture's tokens.
            has_class_token = config.vision_config.model_type == "clip_vision_model"
            processor.patch_size = config.vision_config.patch_size
            processor.vision_feature_select_strategy = config.vision_feature_select_strategy
            processor.num_additional_image_tokens = int(has_class_token)
        super().__init__(traits, processor, config, context_limit)
        side = config.vision_config.image_size
        self._tile: Size = (side, side)

    @cached_property
    def _blank(self) -> Any:
        """Pixels in the shape that the processor expects when it counts tokens."""
        blank = Image.new("RGB", self._tile)
        return self.processor.image_processor([blank], return_tensors="pt")["pixel_values"]

    def _picture_layout(self, size: Size, detail: Detail) -> Layout:
        red, green, blue = (int(255 * mean) for mean in self.processor.image_processor.image_mean)
        given = Square(self._tile[0], fill=(red, green, blue)).padded(size)
        tokens = self.processor.replace_image_token({"pixel_values": self._blank}, 0)
        return Layout(given, fitted(given, self._tile), tokens)

    def _process(self, view: View, images: list[Image.Image]) -> Any:
        return self.processor.image_processor(images, return_tensors="pt")


class LlavaNext(Llava):
    @cached_property
    def _tiles(self) -> Tiles:
        grids = tuple((w, h) for h, w in self.processor.image_processor.image_grid_pinpoints)
        assert isinstance(self.traits.sizing, Tiles)
        return replace(self.traits.sizing, side=self._tile[0], grids=grids)

    def _picture_layout(self, size: Size, detail: Detail) -> Layout:
        given = self._tiles.budgeted(size, detail)
        return Layout(given, self._tiles.seen(given), self._tokens(given))

    def _tokens(self, given: Scaled) -> str:
        described = {
            "pixel_values": self._blank,
            "image_sizes": [given.canvas[::-1]],
            "batch_num_images": [1],  # in a larger group, OneVision gives each only one tile
        }
        return self.processor.replace_image_token(described, 0)


class LlavaOnevision(LlavaNext):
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
