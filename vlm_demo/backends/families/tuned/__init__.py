"""Families with code of their own. Each file here lists its `TRAITS`, and is found by itself.

A tuned family processes and encodes each picture apart, on either engine, and knows how to
spend a budget on it. Its file must not import torch at the top.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image

from vlm_demo.backends.contract import Clip, Scaled
from vlm_demo.backends.families.base import Family, Features, Layout, Prompt, Timing, View
from vlm_demo.backends.families.sizing import resized


class Tuned(Family):
    """A subclass gives `_lay_out`: it chooses a shape and options, and `_measure` does the rest."""

    tuned = True

    def model_inputs(
        self, model: Any, prompt: Prompt, features: Sequence[Features]
    ) -> dict[str, Any]:
        inputs = {name: each.to(model.device) for name, each in self.text_inputs(prompt).items()}
        encoded = {
            kind: self._encoder_output([f for f in features if f.kind == kind])
            for kind in {f.kind for f in features}
        }
        return {**inputs, "mm_encoder_outputs": encoded}

    def _measure(self, given: Scaled, timing: Timing | None, **options: Any) -> Layout:
        """What the processor, called with these options, makes of this shape."""
        from vlm_demo.backends.families.dry_run import dry_run

        def process(views: list[Any]) -> dict[str, Any]:
            inputs = dict(self._process(views[0], timing, options))
            if timing is None:
                return inputs | {"tokens": self.processor.replace_image_token(inputs, 0)}
            inputs["video_metadata"] = [timing.metadata()]
            return inputs | {"tokens": self.processor.replace_video_token(inputs, 0)}

        count = self._frame_count(timing)
        run = dry_run(process, [(given.canvas, count)])
        rows = {k: v[0].tolist() for k, v in run.outputs.items() if k.endswith("grid_thw")}
        seen = resized(given, run.scaled(given.canvas, count))
        return Layout(given, seen, run.outputs["tokens"], timing, options, rows)

    def _tokenise(self, text: str, views: tuple[View, ...]) -> Prompt:
        [expanded], _ = self.processor.get_text_with_replacements(
            [text],
            images_replacements=[view.layout.tokens for view in views if view.kind == "image"],
            videos_replacements=[view.layout.tokens for view in views if view.kind == "video"],
        )
        token_ids = self.vocabulary.encode(expanded)
        beside: dict[str, Any] = {}
        if self.processor.return_mm_token_type_ids:
            # Without the token types and grids, Qwen's positions are silently those of plain text.
            beside["mm_token_type_ids"] = self.processor.create_mm_token_type_ids([token_ids])
        for view in views:
            for name, row in view.layout.rows.items():
                beside.setdefault(name, []).append(row)
        return Prompt(text, token_ids, views, beside)

    def _instead_of_video(self, clip: Clip) -> Iterator[str | View]:
        layout = self._layout(clip.frames[0].size, "low", None)
        for index, (frame, time_s) in enumerate(zip(clip.frames, clip.times_s, strict=True)):
            label = f"{clip.label}, frame {index + 1} of {len(clip.frames)}"
            yield f"Frame at {time_s:.1f} s:"
            yield View("image", label, (frame,), layout)
            yield "\n"

    def _process(self, frames: Any, timing: Timing | None, options: dict[str, Any]) -> Any:
        """The vision tower's arguments."""
        if timing is None:
            return self.processor.image_processor([frames[0]], return_tensors="pt", **options)
        if isinstance(frames[0], Image.Image):  # or a height of 1 or 3 is taken for the channels
            options = {**options, "input_data_format": "channels_last"}
        return self.processor.video_processor(
            [frames], do_sample_frames=False, return_tensors="pt", **options
        )

    def _tower_inputs(self, view: View) -> Any:
        return self._process(self._frames(view), view.layout.timing, view.layout.options)

    def _encoder_output(self, features: list[Features]) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        return BaseModelOutputWithPooling(pooler_output=[f.embeddings for f in features])
