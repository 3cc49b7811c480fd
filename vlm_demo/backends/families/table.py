"""What is known of each family without its files. Free of torch, as servers need it too.

The sizes are those of the released checkpoints; a local checkpoint's own take their place.
"""

import re
from dataclasses import dataclass
from itertools import product

from vlm_demo.backends.families.sizing import Patches, Sizing, Square, Stretched, Tiles

_VIDEO_SHARE = 2 / 3  # of the context, leaving the rest for text


@dataclass(frozen=True)
class Traits:
    title: str
    spelling: str  # a pattern for a served model's name, without its punctuation but for colons
    sizing: Sizing
    single_picture: bool = False  # trained on one picture a conversation, so it blends several
    context_tokens: int | None = None  # where it is short


def _grids(side: int, *counts: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    return tuple((columns * side, rows * side) for rows, columns in counts)


NEXT_TILES = Tiles(336, grids=_grids(336, (1, 2), (2, 1), (2, 2), (3, 1), (1, 3)))
ONEVISION_TILES = Tiles(
    384, grids=_grids(384, *product(range(1, 7), repeat=2)), medium_tiles=4, most_tiles=9
)

# A name belongs to the first row that it matches.
FAMILIES = (
    Traits("olmOCR", "olmocr", Patches(28)),
    QWEN2_VL := Traits("Qwen2-VL", "qwen2vl", Patches(28)),
    QWEN25_VL := Traits("Qwen2.5-VL", "qwen25vl", Patches(28)),
    QWEN3_VL := Traits("Qwen3-VL", "qwen3vl", Patches(32, least_tokens=64)),
    ONEVISION := Traits("LLaVA-OneVision", "llavaonevision(?!15|2)", ONEVISION_TILES),
    LLAVA := Traits("LLaVA-1.5", r"llava(:\d+b)?v?15|bakllava", Square(336), True, 4096),
    # Ollama's plain `llava` is 1.6.
    LLAVA_NEXT := Traits("LLaVA-NeXT", r"llava(next|v?16|:(latest|\d+b))", NEXT_TILES, True),
    SMOLVLM2 := Traits("SmolVLM2", "smolvlm2(?!56m)", Stretched(), context_tokens=8192),
    SMOLVLM := Traits("SmolVLM", "smolvlm", Stretched(), context_tokens=8192),
)
UNKNOWN = Traits("", "", Sizing())


def traits_named(*names: str) -> Traits:
    """By the first name that tells, such as Qwen/Qwen2.5-VL-72B-Instruct or qwen2.5vl:7b."""
    spelled = (re.sub(r"[^a-z0-9:]", "", name.lower()) for name in names)
    return next((f for name in spelled for f in FAMILIES if re.search(f.spelling, name)), UNKNOWN)


def frames_within(context_tokens: int, frame_tokens: int, limit: int) -> int:
    return max(1, min(limit, int(context_tokens * _VIDEO_SHARE / frame_tokens)))
