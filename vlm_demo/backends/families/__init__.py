"""What differs between Qwen-VL, LLaVA and SmolVLM, and which of them a checkpoint is."""

from typing import TYPE_CHECKING, Any

from vlm_demo.backends.checkpoints.support import supported_type

if TYPE_CHECKING:
    from vlm_demo.backends.families.base import Family


def family_class(config: dict[str, Any], name: str) -> type["Family"]:
    """The family of the checkpoint with this config.json. `name` is only for the error."""
    from vlm_demo.backends.families import llava, qwen, smolvlm  # late, as they import torch

    by_model_type: dict[str, type[Family]] = {
        "qwen2_vl": qwen.Qwen2Vl,
        "qwen2_5_vl": qwen.Qwen25Vl,
        "qwen3_vl": qwen.Qwen3Vl,
        "llava": llava.Llava,
        "llava_next": llava.LlavaNext,
        "llava_onevision": llava.LlavaOnevision,
        "idefics3": smolvlm.SmolVlm,
        "smolvlm": smolvlm.SmolVlm2,
    }
    return by_model_type[supported_type(config, name)]
