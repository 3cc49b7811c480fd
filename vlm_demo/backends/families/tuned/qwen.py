"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: any shape, at one token for each 28 or 32 px square."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from vlm_demo.backends.contract import Size
from vlm_demo.backends.families.base import Features, Layout, Timing, Traits
from vlm_demo.backends.families.sizing import FRAME_TOKENS, PICTURE_TOKENS, Patches, resized
from vlm_demo.backends.families.tuned import Tuned
from vlm_demo.core.options import Detail


class Qwen2Vl(Tuned):
    def _lay_out(self, size: Size, detail: Detail, timing: Timing | None) -> Layout:
        from qwen_vl_utils import smart_resize

        images = self.processor.image_processor
        side = images.patch_size * images.merge_size
        tokens = (FRAME_TOKENS if timing else PICTURE_TOKENS)[detail]
        given, pixels = Patches(side).padded(size, tokens), tokens * side**2
        # A picture within the budget, or under a tighter limit, is resized by the processor alone.
        is_limited = timing is None and images.size["longest_edge"] < pixels
        if math.prod(given.canvas) > pixels and not is_limited:
            height, width = smart_resize(given.canvas[1], given.canvas[0], side, 1, pixels)
            given = resized(given, (width, height))
        if timing is None:
            return self._measure(given, None, size=_limits(images, pixels))
        limits = _limits(self.processor.video_processor, self._video_pixels(pixels, timing))
        return self._measure(given, timing, size=limits, cap_pixels_per_frame=False)

    def _video_pixels(self, frame_pixels: int, timing: Timing) -> int:
        return frame_pixels


class Qwen25Vl(Qwen2Vl):
    def _lay_out(self, size: Size, detail: Detail, timing: Timing | None) -> Layout:
        layout = super()._lay_out(size, detail, timing)
        if timing is None:
            return layout
        gap_s = (timing.times_s[-1] - timing.times_s[0]) / max(1, len(timing.times_s) - 1)
        step_s = self.processor.video_processor.temporal_patch_size * round(gap_s, 6)
        return replace(layout, rows={**layout.rows, "second_per_grid_ts": step_s})


class Qwen3Vl(Qwen2Vl):
    def _video_pixels(self, frame_pixels: int, timing: Timing) -> int:
        """Its limits count all the frames together."""
        return frame_pixels * self._frame_count(timing)

    def _encoder_output(self, features: list[Features]) -> Any:
        from transformers.models.qwen3_vl import modeling_qwen3_vl

        layers = zip(*(f.per_layer for f in features), strict=True)
        return modeling_qwen3_vl.BaseModelOutputWithDeepstackFeatures(
            pooler_output=[f.embeddings for f in features], deepstack_features=list(layers)
        )


def _limits(processor: Any, budget: int) -> dict[str, int]:
    """The checkpoint's own least and greatest areas, neither above the budget."""
    return {edge: min(processor.size[edge], budget) for edge in ("shortest_edge", "longest_edge")}


_qwen = partial(Traits, gives_boxes=True, frame_limit=32, weakness=None)
TRAITS = (
    Traits("olmOCR", "olmocr", Patches(28)),  # its config says which Qwen it is
    _qwen(
        "Qwen2-VL",
        "qwen2vl",
        Patches(28),
        model_type="qwen2_vl",
        implementation=Qwen2Vl,
        gpu_default=True,
        box_extent=1000,
        weakness="is a Qwen2-VL, a family that scores under half of Qwen2.5-VL on olmOCR-bench",
    ),
    _qwen(
        "Qwen2.5-VL",
        "qwen25vl",
        Patches(28),
        model_type="qwen2_5_vl",
        implementation=Qwen25Vl,
    ),
    _qwen(
        "Qwen3-VL",
        "qwen3vl",
        Patches(32, least_tokens=64),
        model_type="qwen3_vl",
        implementation=Qwen3Vl,
        box_extent=1000,
    ),
)
