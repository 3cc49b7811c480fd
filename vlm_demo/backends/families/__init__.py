"""What differs between Qwen-VL, LLaVA and SmolVLM, and which of them a checkpoint is."""

from typing import Any

from vlm_demo.backends.checkpoints.support import supported_type
from vlm_demo.backends.families.base import Family
from vlm_demo.backends.families.llava import Llava, LlavaNext, LlavaOnevision
from vlm_demo.backends.families.qwen import Qwen2Vl, Qwen3Vl, Qwen25Vl
from vlm_demo.backends.families.smolvlm import SmolVlm, SmolVlm2

__all__ = ["Family", "family_class"]

_BY_MODEL_TYPE: dict[str, type[Family]] = {
    "qwen2_vl": Qwen2Vl,
    "qwen2_5_vl": Qwen25Vl,
    "qwen3_vl": Qwen3Vl,
    "llava": Llava,
    "llava_next": LlavaNext,
    "llava_onevision": LlavaOnevision,
    "idefics3": SmolVlm,
    "smolvlm": SmolVlm2,
}


def family_class(config: dict[str, Any], name: str) -> type[Family]:
    """The family of the checkpoint with this config.json. `name` is only for the error."""
    return _BY_MODEL_TYPE[supported_type(config, name)]
