"""Any other model: its own processor reads the whole prompt, as in plain transformers.

Nothing is assumed of how it scales, tiles or counts. Dry runs of the processor measure that.
"""

from __future__ import annotations

import copy
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from vlm_demo.backends.contract import Scaled, Size
from vlm_demo.backends.families.base import Family, Features, Layout, Prompt, Timing, View
from vlm_demo.backends.families.sizing import FRAME_TOKENS, MAX_ASPECT, fitted, padded, resized
from vlm_demo.backends.families.template import Slot
from vlm_demo.core.errors import InputError, first_line
from vlm_demo.core.options import Detail

if TYPE_CHECKING:
    from vlm_demo.backends.families.dry_run import DryRun

# Room for one, five and ten tiles of 256 tokens, with the markers between them.
_PICTURE_TOKENS: dict[Detail, int] = {"low": 300, "medium": 1300, "high": 2600}
_OWN_LIMIT = 4096  # a processor that keeps a photograph within this has its way at high detail
_PHOTOGRAPH = padded((4032, 3024), MAX_ASPECT)
_LEAST_SIDE = 64  # two rows of the largest patches
_ICON = padded((_LEAST_SIDE, _LEAST_SIDE), 1)
_STEP = 16  # pixels, between the sizes that are tried
_TILE_LIMITS = ("max_num_tiles", "max_tiles", "max_patches", "max_crops")  # as processors name it
_TWO_FRAMES = Timing((0.0, 1.0), 2.0)

Options = Mapping[str, int]  # for the processor, and the same for all of a prompt's pictures


class Generic(Family):
    @cached_property
    def encodes_views(self) -> bool:
        """If a picture has the same tokens beside another as alone."""
        page = (600, 800)
        try:
            pair = self._dry_run(self._question(None, None), [(page, None)] * 2, {})
        except InputError:
            return False
        alone = self._features_in(self._alone(page, None, {}))
        return self.continues and bool(alone) and self._features_in(pair) == 2 * alone

    def model_inputs(
        self, model: Any, prompt: Prompt, features: Sequence[Features]
    ) -> dict[str, Any]:
        inputs = self._read(prompt.text, prompt.views)
        return dict(inputs.to(device=model.device, dtype=model.dtype))

    def partial_inputs(self, model: Any, prompt: Prompt, views: Sequence[View]) -> dict[str, Any]:
        """All the tokens, but the pixels of these views alone: a cache holds the others."""
        inputs = self._tower_inputs(*views)
        shape = inputs["input_ids"].shape
        pixels = {k: v for k, v in inputs.items() if getattr(v, "shape", ())[:2] != shape}
        inputs.data = self.text_inputs(prompt) | pixels
        return dict(inputs.to(device=model.device, dtype=model.dtype))

    def _tokenise(self, text: str, views: tuple[View, ...]) -> Prompt:
        shapes = [(view.layout.given.canvas, view.layout.timing) for view in views]
        inputs = dict(self._dry_run(text, shapes, _options_of(views)).outputs)
        token_ids = inputs.pop("input_ids")
        inputs.pop("labels", None)
        beside = {
            name: values
            for name, values in inputs.items()
            if name.endswith("grid_thw") or getattr(values, "shape", ())[:2] == token_ids.shape
        }
        return Prompt(text, token_ids[0].tolist(), views, beside)

    def _lay_out(self, size: Size, detail: Detail, timing: Timing | None) -> Layout:
        options: dict[str, int] = {}
        if timing:
            given = self._within(size, FRAME_TOKENS[detail], _TWO_FRAMES, options)
        elif detail == "high" and self._limits_itself:
            given = self._within(size, _OWN_LIMIT, None, options)
        else:
            options = self._fewer_tiles(_PICTURE_TOKENS[detail])
            given = self._within(size, _PICTURE_TOKENS[detail], None, options)
        run = self._alone(given.canvas, timing, options)
        seen = resized(given, run.scaled(given.canvas, self._frame_count(timing)))
        part = self.processor.video_processor if timing else self.processor.image_processor
        tiles = hasattr(part, "image_grid_pinpoints") and not timing
        if getattr(part, "do_center_crop", False) and not tiles:
            seen = replace(seen, canvas=(part.crop_size["width"], part.crop_size["height"]))
        return Layout(given, seen, self._features_in(run), timing, options)

    @cached_property
    def _limits_itself(self) -> bool:
        return self._dearest({}) <= _OWN_LIMIT

    def _fewer_tiles(self, budget: float) -> dict[str, int]:
        """Shrinking saves nothing where a processor enlarges every picture to fill its tiles."""
        images = self.processor.image_processor
        name = next((name for name in _TILE_LIMITS if getattr(images, name, None)), None)
        if name is None or not budget < self._cost(_ICON, None, {}) < math.inf:
            return {}
        limits = [{name: tiles} for tiles in range(1, getattr(images, name) + 1)]
        return limits[max(0, bisect_right(limits, budget, key=self._dearest) - 1)]

    def _dearest(self, options: Options) -> float:
        return max(self._cost(shape, None, options) for shape in (_ICON, _PHOTOGRAPH))

    def _within(self, size: Size, budget: float, timing: Timing | None, options: Options) -> Scaled:
        """The picture as it is, or else as large as the budget, or its cheapest form, allows."""
        whole = padded(size, MAX_ASPECT)
        cost_of = partial(self._cost, timing=timing, options=options)
        if cost_of(whole) <= budget:
            return whole
        # Some processors choose their tiles by shape, so that only a square saves any.
        costs = {shape: cost_of(_least(shape)) for shape in (whole, padded(size, 1))}
        budget = max(budget, min(costs.values()))
        shape = next(shape for shape, cost in costs.items() if cost <= budget)
        if cost_of(shape) <= budget:
            return shape
        sides = range(max(_least(shape).canvas) + _STEP, max(shape.canvas), _STEP)
        smaller = [fitted(shape, (side, side)) for side in sides]
        fitting = bisect_right(smaller, budget, key=cost_of)
        return smaller[fitting - 1] if fitting else _least(shape)

    def _cost(self, shape: Scaled, timing: Timing | None, options: Options) -> float:
        """In tokens; infinite for a shape that the processor refuses."""
        if min(shape.canvas) <= 3:
            return math.inf  # its rows could be taken for colours
        try:
            [token_ids] = self._alone(shape.canvas, timing, options).outputs["input_ids"]
        except InputError:
            return math.inf
        return len(token_ids) - len(self.vocabulary.encode(self._question(timing)))

    def _alone(self, canvas: Size, timing: Timing | None, options: Options) -> DryRun:
        return self._dry_run(self._question(timing), [(canvas, timing)], options)

    def _question(self, *timings: Timing | None) -> str:
        slots = [Slot("video" if timing else "image") for timing in timings]
        return self._template.render([("user", [*slots, "?"])], str)

    def _features_in(self, run: DryRun) -> str:
        token_ids = run.outputs["input_ids"][0].tolist()
        return "".join(self.feature_tokens.get(token_id, "") for token_id in token_ids)

    def _dry_run(
        self, text: str, views: Sequence[tuple[Size, Timing | None]], options: Options
    ) -> DryRun:
        from vlm_demo.backends.families.dry_run import dry_run

        timings = [timing for _, timing in views]
        counts = [(canvas, self._frame_count(timing)) for canvas, timing in views]
        try:
            return dry_run(lambda frames: self._process(text, timings, frames, options), counts)
        except Exception as error:
            raise InputError(
                f"The processor of {self.title} refuses this prompt: {first_line(error)}."
            ) from error

    def _tower_inputs(self, *views: View) -> Any:
        return self._read(self._question(*(view.layout.timing for view in views)), views)

    def _read(self, text: str, views: Sequence[View]) -> Any:
        timings = [view.layout.timing for view in views]
        inputs = self._process(text, timings, list(map(self._frames, views)), _options_of(views))
        inputs.pop("labels", None)  # with which the model would work out a loss
        return inputs

    def _process(
        self, text: str, timings: list[Timing | None], frames: list[Any], options: Options
    ) -> Any:
        """The call that `apply_chat_template` ends with."""
        from transformers import BatchFeature

        arguments: dict[str, Any] = {"text": [text], "return_tensors": "pt"}
        if self.vocabulary.has_first_token(text):
            arguments["add_special_tokens"] = False
        views = list(zip(timings, frames, strict=True))
        if pictures := [each[0] for timing, each in views if not timing]:
            arguments["images"] = [pictures]
        if videos := [(timing, each) for timing, each in views if timing]:
            arguments["videos"] = [[each for _, each in videos]]
            arguments["video_metadata"] = [timing.metadata() for timing, _ in videos]
            arguments["do_sample_frames"] = False
        # As attributes, since PerceptionLM's ignores a limit that is given in the call.
        processor = copy.copy(self.processor)
        processor.image_processor = copy.copy(processor.image_processor)
        vars(processor.image_processor).update(options)
        try:
            return processor(**arguments)
        except ValueError:
            if pictures:  # to GOT-OCR, a nested list is the pages of a task of its own
                return processor(**arguments | {"images": pictures})
            if videos:
                raise
            # It insists on a picture, but fitting counts a question alone too.
            return BatchFeature(dict(self.processor.tokenizer(**arguments)))


def _options_of(views: Sequence[View]) -> Options:
    return {name: value for view in views for name, value in view.layout.options.items()}


def _least(shape: Scaled) -> Scaled:
    side = math.ceil(_LEAST_SIDE * max(shape.canvas) / min(shape.canvas))
    return fitted(shape, (side, side))
