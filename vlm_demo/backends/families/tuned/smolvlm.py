"""SmolVLM and SmolVLM2: a picture is stretched over square tiles, beside one tile of the whole."""

import math
from dataclasses import replace

from vlm_demo.backends.contract import Size
from vlm_demo.backends.families.base import Layout, Timing, Traits
from vlm_demo.backends.families.sizing import MAX_ASPECT, Sizing, fitted, padded
from vlm_demo.backends.families.tuned import Tuned
from vlm_demo.core.options import Detail


class SmolVlm(Tuned):
    tiled = True

    def _lay_out(self, size: Size, detail: Detail, timing: Timing | None) -> Layout:
        images, given = self.processor.image_processor, padded(size, MAX_ASPECT)
        tile, own = images.max_image_size["longest_edge"], images.size["longest_edge"]
        if timing:
            return replace(self._measure(given, timing), seen=fitted(given, (tile, tile)))
        side = min(own, {"low": tile, "medium": 2 * tile, "high": own}[detail])
        layout = self._measure(given, None, size={"longest_edge": side}, return_row_col_info=True)
        kept = side if images.do_image_splitting else min(side, tile)
        return replace(layout, seen=fitted(given, (kept, kept)))


class Stretched(Sizing):
    """As a server counts: four tiles along the longest side, at 67 tokens each."""

    def tokens(self, canvas: Size) -> int:
        return (4 * math.ceil(4 * min(canvas) / max(canvas)) + 1) * 67


_FIRST = Traits(
    "SmolVLM",
    "smolvlm",
    Stretched(),
    model_type="idefics3",
    implementation=SmolVlm,
    context_tokens=8192,
    small=True,
    rival="SmolVLM",  # only something as quick
    weakness="is a SmolVLM, a family that drops tables",
)
TRAITS = (
    replace(
        _FIRST, title="SmolVLM2", spelling="smolvlm2(?!56m)", model_type="smolvlm", frame_limit=16
    ),
    _FIRST,
)
