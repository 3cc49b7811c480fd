"""LLaVA-1.5 sees one square; NeXT and OneVision add a grid of tiles to it."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from vlm_demo.backends.contract import Size
from vlm_demo.backends.families.base import Features, Layout, Timing, Traits
from vlm_demo.backends.families.sizing import MAX_ASPECT, Square, Tiles, fitted, padded
from vlm_demo.backends.families.tuned import Tuned
from vlm_demo.core.options import Detail


class Llava(Tuned):
    tiled = True

    def __init__(self, traits: Traits, processor: Any, config: Any, context_limit: int) -> None:
        if getattr(processor, "patch_size", 0) is None:
            # Processors saved before 2025 lack what they now need to count a picture's tokens.
            has_class_token = config.vision_config.model_type == "clip_vision_model"
            processor.patch_size = config.vision_config.patch_size
            processor.vision_feature_select_strategy = config.vision_feature_select_strategy
            processor.num_additional_image_tokens = int(has_class_token)
        self._side = config.vision_config.image_size
        super().__init__(traits, processor, config, context_limit)

    def _lay_out(self, size: Size, detail: Detail, timing: Timing | None) -> Layout:
        red, green, blue = (int(255 * mean) for mean in self.processor.image_processor.image_mean)
        return self._measure(Square(self._side, fill=(red, green, blue)).padded(size), None)


class LlavaNext(Llava):
    def _lay_out(self, size: Size, detail: Detail, timing: Timing | None) -> Layout:
        if timing:
            given = padded(size, MAX_ASPECT)
            return replace(self._measure(given, timing), seen=fitted(given, (self._side,) * 2))
        grids = tuple((w, h) for h, w in self.processor.image_processor.image_grid_pinpoints)
        assert isinstance(self.traits.sizing, Tiles)
        tiles = replace(self.traits.sizing, side=self._side, grids=grids)
        given = tiles.budgeted(size, detail)
        return replace(self._measure(given, None), seen=tiles.seen(given))

    def _encoder_output(self, features: list[Features]) -> Any:
        import torch

        output = super()._encoder_output(features)
        if features[0].kind == "video":
            # OneVision wants videos as one tensor; a single row lets their lengths differ.
            output.pooler_output = torch.cat(output.pooler_output)[None]
        return output


def _grids(side: int, *counts: tuple[int, ...]) -> tuple[Size, ...]:
    return tuple((columns * side, rows * side) for rows, columns in counts)


_llava = partial(
    Traits,
    is_llava=True,
    weakness="is a LLaVA, a family that misreads small print and repeats itself",
)
TRAITS = (
    _llava(
        "LLaVA-OneVision",
        "llavaonevision(?!15|2)",
        Tiles(
            384, grids=_grids(384, *product(range(1, 7), repeat=2)), medium_tiles=4, most_tiles=9
        ),
        model_type="llava_onevision",
        implementation=LlavaNext,
        tiles_only_alone=True,
        frame_limit=32,
    ),
    _llava(
        "LLaVA-1.5",
        r"llava(:\d+b)?v?15|bakllava",
        Square(336),
        model_type="llava",
        implementation=Llava,
        single_picture=True,
        context_tokens=4096,
        vicuna_prompt=True,
    ),
    _llava(
        "LLaVA-NeXT",
        r"llava(next|v?16|:(latest|\d+b))",  # Ollama's plain `llava` is 1.6
        Tiles(336, grids=_grids(336, (1, 2), (2, 1), (2, 2), (3, 1), (1, 3))),
        model_type="llava_next",
        implementation=LlavaNext,
        single_picture=True,
    ),
)
