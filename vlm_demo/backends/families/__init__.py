"""What differs between Qwen-VL, LLaVA and SmolVLM, and which of them a checkpoint is."""

import re
from typing import Any

from vlm_demo.backends.families.base import Family
from vlm_demo.backends.families.llava import Llava, LlavaNext, LlavaOnevision
from vlm_demo.backends.families.qwen import Qwen2Vl, Qwen3Vl, Qwen25Vl
from vlm_demo.backends.families.smolvlm import SmolVlm, SmolVlm2
from vlm_demo.core.errors import UnusableModelError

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
_SUGGESTION = "choose a Qwen2-VL, LLaVA or SmolVLM model from `vlm-demo models`"


def family_class(config: dict[str, Any], name: str) -> type[Family]:
    """The family of the checkpoint with this config.json. `name` is only for the error."""
    if problem := _problem(config):
        raise UnusableModelError(f"{name} {problem}.")
    return _BY_MODEL_TYPE[config["model_type"]]


def _problem(config: dict[str, Any]) -> str | None:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or not model_type:
        return f"has no model_type in its config.json, so its family is unknown; {_SUGGESTION}"
    if model_type == "qwen":
        return (
            "is a first-generation Qwen-VL or Qwen model, which transformers cannot run;"
            " use its successor, such as qwen2-vl-7b"
        )
    if _is_original_llava(config):
        return (
            "is LLaVA in its original layout, which transformers cannot load; use a converted"
            " copy from llava-hf, such as llava-1.5-7b"
        )
    vision = config.get("vision_config")
    if isinstance(vision, dict) and vision.get("model_type") == "pixtral":
        model_type = "pixtral"  # calls itself llava, but scales and places pictures differently
    if model_type in _BY_MODEL_TYPE:
        return None
    if any(re.search("vision|visual|image|img", key) for key in config):
        return f"has the {model_type} architecture, which is not supported; {_SUGGESTION}"
    return f"is a text-only model ({model_type}) and cannot see pictures; {_SUGGESTION}"


def _is_original_llava(config: dict[str, Any]) -> bool:
    """Some of these say model_type llava, and would load without error as random weights."""
    return bool(
        re.fullmatch(r"llava_(llama|mistral|mixtral|mpt|gemma|qwen\w*)", config["model_type"])
        or re.search(r"Llava\w*ForCausalLM", str(config.get("architectures")))
        or (
            config["model_type"] == "llava"
            and "mm_vision_tower" in config
            and "vision_config" not in config
        )
    )
