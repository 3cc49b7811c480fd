"""The dimensions of each stand-in, as its config states them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Size:
    architecture: str
    text: dict[str, Any]
    vision: dict[str, Any]


def _layers(count: int, width: int, inner: int, heads: int, **more: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": count,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        **more,
    }


def _rotary(theta: float, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


_QWEN2_7B = _layers(28, 3584, 18_944, 28, num_key_value_heads=4, max_position_embeddings=32_768)
_QWEN_VL_7B = _QWEN2_7B | _rotary(1e6, mrope_section=[16, 24, 24]) | {"rms_norm_eps": 1e-6}
_QWEN_TOWER: dict[str, Any] = {"depth": 32, "num_heads": 16, "patch_size": 14}

# By the catalog's names for the checkpoints whose config.json these follow.
FULL_SIZE = {
    "qwen2-vl-7b": Size(
        "qwen2_vl",
        _QWEN_VL_7B | {"vocab_size": 152_064},
        _QWEN_TOWER | {"embed_dim": 1280, "hidden_size": 3584},
    ),
    "qwen2.5-vl-7b": Size(
        "qwen2_5_vl",
        _QWEN_VL_7B | {"vocab_size": 152_064, "max_position_embeddings": 128_000},
        _QWEN_TOWER
        | {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
        | {"fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 2},
    ),
    "llava-1.5-7b": Size(
        "llava",
        _layers(32, 4096, 11_008, 32, max_position_embeddings=4096)
        | {"vocab_size": 32_064, "rms_norm_eps": 1e-5},
        _layers(24, 1024, 4096, 16, image_size=336, patch_size=14),
    ),
    "llava-onevision-7b": Size(
        "llava_onevision",
        _QWEN2_7B | _rotary(1e6) | {"vocab_size": 152_128},
        _layers(26, 1152, 4304, 16, image_size=384, patch_size=14),
    ),
}

# With the usual initializer_range of 0.02, wrong positions give the same tokens.
_TEXT = _layers(
    2, 64, 128, 4, num_key_value_heads=2, max_position_embeddings=8192, initializer_range=0.2
)
_QWEN_TEXT = _TEXT | _rotary(1e4, mrope_section=[2, 3, 3])
_QWEN_VISION: dict[str, Any] = {"depth": 2, "num_heads": 2, "patch_size": 14}
_LATER_VISION = _QWEN_VISION | {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
_VISION = _layers(2, 32, 64, 2)

# By architecture. Pictures are scaled and tiled as by the real checkpoints, but LLaVA's and
# SmolVLM's patches are coarser, so they cost fewer tokens.
MINIATURES = {
    architecture: Size(architecture, text, vision)
    for architecture, text, vision in [
        ("qwen2_vl", _QWEN_TEXT, _QWEN_VISION | {"embed_dim": 32, "hidden_size": 64}),
        (
            "qwen2_5_vl",
            _QWEN_TEXT,
            _LATER_VISION | {"fullatt_block_indexes": [1], "tokens_per_second": 2},
        ),
        (
            "qwen3_vl",
            _QWEN_TEXT | {"head_dim": 16},
            _LATER_VISION | {"patch_size": 16, "deepstack_visual_indexes": [0]},
        ),
        ("llava", _TEXT, _VISION | {"image_size": 336, "patch_size": 42}),
        ("llava_next", _TEXT, _VISION | {"image_size": 336, "patch_size": 42}),
        ("llava_onevision", _TEXT, _VISION | {"image_size": 384, "patch_size": 42}),
        ("idefics3", _TEXT, _VISION | {"image_size": 512, "patch_size": 32}),
        ("smolvlm", _TEXT, _VISION | {"image_size": 512, "patch_size": 32}),
    ]
}
