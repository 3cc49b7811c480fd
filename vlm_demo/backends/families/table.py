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
    model_type: str = ""  # in config.json
    implementation: str = ""  # its subclass of `Family`, as module:class in this package
    text_type: str = ""  # of a language model of its own, if the fast engine can run it
    single_picture: bool = False  # trained on one picture a conversation, so it blends several
    context_tokens: int | None = None  # where it is short
    frame_limit: int = 8  # of one video
    gives_boxes: bool = False
    box_extent: int | None = None  # what they call the canvas's far edge; None counts its pixels
    rival: str = "LLaVA"  # how the titles begin of those that Compare first offers beside it
    # Why `auto` does not trust it with a page. Said of the family: nobody has measured a fine-tune.
    weakness: str | None = "is not known to transcribe well"


def _grids(side: int, *counts: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    return tuple((columns * side, rows * side) for rows, columns in counts)


NEXT_TILES = Tiles(336, grids=_grids(336, (1, 2), (2, 1), (2, 2), (3, 1), (1, 3)))
ONEVISION_TILES = Tiles(
    384, grids=_grids(384, *product(range(1, 7), repeat=2)), medium_tiles=4, most_tiles=9
)

_LLAVA_WEAKNESS = "is a LLaVA, a family that misreads small print and repeats itself"
_SMOLVLM_WEAKNESS = "is a SmolVLM, a family that drops tables"

# A name belongs to the first row that it matches.
FAMILIES = (
    Traits("olmOCR", "olmocr", Patches(28)),  # its config says which Qwen it is
    QWEN2_VL := Traits(
        "Qwen2-VL",
        "qwen2vl",
        Patches(28),
        model_type="qwen2_vl",
        implementation="qwen:Qwen2Vl",
        text_type="qwen2_vl_text",
        gives_boxes=True,
        box_extent=1000,
        frame_limit=32,
        weakness="is a Qwen2-VL, a family that scores under half of Qwen2.5-VL on olmOCR-bench",
    ),
    Traits(
        "Qwen2.5-VL",
        "qwen25vl",
        Patches(28),
        model_type="qwen2_5_vl",
        implementation="qwen:Qwen25Vl",
        text_type="qwen2_5_vl_text",
        gives_boxes=True,
        frame_limit=32,
        weakness=None,
    ),
    Traits(
        "Qwen3-VL",
        "qwen3vl",
        Patches(32, least_tokens=64),
        model_type="qwen3_vl",
        implementation="qwen:Qwen3Vl",
        text_type="qwen3_vl_text",
        gives_boxes=True,
        box_extent=1000,
        frame_limit=32,
        weakness=None,
    ),
    ONEVISION := Traits(
        "LLaVA-OneVision",
        "llavaonevision(?!15|2)",
        ONEVISION_TILES,
        model_type="llava_onevision",
        implementation="llava:LlavaOnevision",
        frame_limit=32,
        weakness=_LLAVA_WEAKNESS,
    ),
    Traits(
        "LLaVA-1.5",
        r"llava(:\d+b)?v?15|bakllava",
        Square(336),
        model_type="llava",
        implementation="llava:Llava",
        single_picture=True,
        context_tokens=4096,
        weakness=_LLAVA_WEAKNESS,
    ),
    Traits(
        "LLaVA-NeXT",
        r"llava(next|v?16|:(latest|\d+b))",  # Ollama's plain `llava` is 1.6
        NEXT_TILES,
        model_type="llava_next",
        implementation="llava:LlavaNext",
        single_picture=True,
        weakness=_LLAVA_WEAKNESS,
    ),
    Traits(
        "SmolVLM2",
        "smolvlm2(?!56m)",
        Stretched(),
        model_type="smolvlm",
        implementation="smolvlm:SmolVlm",
        context_tokens=8192,
        frame_limit=16,
        rival="SmolVLM",
        weakness=_SMOLVLM_WEAKNESS,
    ),
    Traits(
        "SmolVLM",
        "smolvlm",
        Stretched(),
        model_type="idefics3",
        implementation="smolvlm:SmolVlm",
        context_tokens=8192,
        rival="SmolVLM",  # only something as quick
        weakness=_SMOLVLM_WEAKNESS,
    ),
)
UNKNOWN = Traits("", "", Sizing())


def traits_named(*names: str) -> Traits:
    """By the first name that tells, such as Qwen/Qwen2.5-VL-72B-Instruct or qwen2.5vl:7b."""
    spelled = (re.sub(r"[^a-z0-9:]", "", name.lower()) for name in names)
    return next((f for name in spelled for f in FAMILIES if re.search(f.spelling, name)), UNKNOWN)


def frames_within(context_tokens: int, frame_tokens: int, limit: int) -> int:
    return max(1, min(limit, int(context_tokens * _VIDEO_SHARE / frame_tokens)))
