"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: any shape, at one token for each 28 or 32 px square."""

import math
from collections.abc import Sequence
from typing import Any

import qwen_vl_utils
import torch
from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl import video_processing_qwen3_vl
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from vlm_demo.backends.contract import Clip, Scaled, Size
from vlm_demo.backends.families.base import Family, Features, Layout, Prompt, View, video_metadata
from vlm_demo.backends.families.sizing import PICTURE_TOKENS, Patches, resized
from vlm_demo.core.options import Detail

FRAME_TOKENS: dict[Detail, int] = {"low": 128, "medium": 256, "high": 512}  # for each pair


class Qwen2Vl(Family):
    def model_inputs(
        self, prompt: Prompt, features: Sequence[Features], device: torch.device
    ) -> dict[str, Any]:
        inputs = super().model_inputs(prompt, features, device)
        # Without the token types and grids, positions are silently those of plain text.
        types = self.processor.create_mm_token_type_ids([prompt.token_ids])
        inputs["mm_token_type_ids"] = torch.tensor(types, device=device)
        for kind in {view.kind for view in prompt.views}:
            grids = [view.layout.options["grid"] for view in prompt.views if view.kind == kind]
            inputs[f"{kind}_grid_thw"] = torch.tensor(grids, device=device)
        return inputs

    def positions(self, model: Any, prompt: Prompt) -> torch.Tensor:
        inputs = self.model_inputs(prompt, (), torch.device("cpu"))
        return model.model.get_rope_index(**inputs)[0]

    def reset(self, model: Any) -> None:
        model.model.rope_deltas = None

    @property
    def _token_side(self) -> int:
        return self.processor.image_processor.patch_size * self.processor.image_processor.merge_size

    def _picture_layout(self, size: Size, detail: Detail) -> Layout:
        budget = PICTURE_TOKENS[detail] * self._token_side**2
        limits = _limits(self.processor.image_processor, budget)
        given, shrunk = self._within(size, budget)
        if limits["longest_edge"] < budget:
            shrunk = given.canvas  # the checkpoint's own limit is tighter, so leave it to that
        canvas = self._processor_size(shrunk, limits)
        grid = self._grid(1, canvas)
        tokens = self.processor.replace_image_token({"image_grid_thw": torch.tensor([grid])}, 0)
        options = {"shrunk": shrunk, "size": limits, "grid": grid}
        return Layout(given, resized(given, canvas), tokens, options)

    def _video_layout(self, clip: Clip, detail: Detail) -> Layout:
        group = self.processor.video_processor.temporal_patch_size
        steps = math.ceil(len(clip.frames) / group)
        budget = FRAME_TOKENS[detail] * self._token_side**2
        given, shrunk = self._within(clip.frames[0].size, budget)
        limits, canvas = self._frame_size(shrunk, budget, steps * group)
        grid = self._grid(steps, canvas)
        described = {
            "video_grid_thw": torch.tensor([grid]),
            "video_metadata": [video_metadata(clip)],
        }
        tokens = self.processor.replace_video_token(described, 0)
        options = {"shrunk": shrunk, "size": limits, "grid": grid, "step_s": group * _gap_s(clip)}
        return Layout(given, resized(given, canvas), tokens, options)

    def _within(self, size: Size, pixels: int) -> tuple[Scaled, Size]:
        """The padded picture, and the size that qwen-vl-utils shrinks it to if over the budget."""
        given = Patches(self._token_side).padded(size, pixels / self._token_side**2)
        width, height = given.canvas
        if width * height > pixels:
            height, width = qwen_vl_utils.smart_resize(height, width, self._token_side, 1, pixels)
        return given, (width, height)

    def _processor_size(self, size: Size, limits: dict[str, int]) -> Size:
        height, width = smart_resize(
            size[1], size[0], self._token_side, limits["shortest_edge"], limits["longest_edge"]
        )
        return width, height

    def _frame_size(self, size: Size, budget: int, frames: int) -> tuple[dict[str, int], Size]:
        """The video processor's limits, and the size that it makes of each frame."""
        limits = _limits(self.processor.video_processor, budget)
        return limits, self._processor_size(size, limits)

    def _grid(self, steps: int, canvas: Size) -> tuple[int, int, int]:
        patch = self.processor.image_processor.patch_size
        return steps, canvas[1] // patch, canvas[0] // patch

    def _process(self, view: View, images: list[Image.Image]) -> Any:
        options = view.layout.options
        images = [self._shrink(image, options["shrunk"]) for image in images]
        if view.kind == "image":
            return self.processor.image_processor(images, size=options["size"], return_tensors="pt")
        images += images[-1:] * (-len(images) % self.processor.video_processor.temporal_patch_size)
        return self._process_video(images, size=options["size"], cap_pixels_per_frame=False)

    def _shrink(self, image: Image.Image, size: Size) -> Image.Image:
        if image.size == size:
            return image  # within the budget, so the processor alone resizes it
        # Only ever a decoded picture: given a string, qwen-vl-utils opens any path or URL.
        element = {"image": image, "resized_width": size[0], "resized_height": size[1]}
        return qwen_vl_utils.fetch_image(element, image_patch_size=self._token_side // 2)


class Qwen25Vl(Qwen2Vl):
    def model_inputs(
        self, prompt: Prompt, features: Sequence[Features], device: torch.device
    ) -> dict[str, Any]:
        inputs = super().model_inputs(prompt, features, device)
        if steps := [v.layout.options["step_s"] for v in prompt.views if v.kind == "video"]:
            inputs["second_per_grid_ts"] = torch.tensor(steps, device=device)
        return inputs


class Qwen3Vl(Qwen2Vl):
    def _frame_size(self, size: Size, budget: int, frames: int) -> tuple[dict[str, int], Size]:
        videos = self.processor.video_processor
        limits = _limits(videos, budget * frames)  # these count all the frames together
        height, width = video_processing_qwen3_vl.smart_resize(
            num_frames=frames,
            height=size[1],
            width=size[0],
            temporal_factor=videos.temporal_patch_size,
            factor=self._token_side,
            min_pixels=limits["shortest_edge"],
            max_pixels=limits["longest_edge"],
        )
        return limits, (width, height)

    def _encoder_output(self, features: list[Features]) -> Any:
        layers = zip(*(f.per_layer for f in features), strict=True)
        return BaseModelOutputWithDeepstackFeatures(
            pooler_output=[f.embeddings for f in features], deepstack_features=list(layers)
        )


def _limits(processor: Any, budget: int) -> dict[str, int]:
    """The checkpoint's own least and greatest areas, neither above the budget."""
    return {edge: min(processor.size[edge], budget) for edge in ("shortest_edge", "longest_edge")}


def _gap_s(clip: Clip) -> float:
    gaps = max(1, len(clip.times_s) - 1)
    return round((clip.times_s[-1] - clip.times_s[0]) / gaps, 6)
