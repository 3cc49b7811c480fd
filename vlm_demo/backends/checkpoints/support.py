"""Whether a config.json is of a supported model. Imports neither torch nor transformers."""

import re
from typing import Any

from vlm_demo.backends.original_llava.recipe import is_original, read_recipe
from vlm_demo.core.errors import UnusableModelError

MODEL_TYPES = (
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "llava",
    "llava_next",
    "llava_onevision",
    "idefics3",
    "smolvlm",
)
_SUGGESTION = "choose a Qwen2-VL, LLaVA or SmolVLM model from `vlm-demo models`"


def supported_type(config: dict[str, Any], name: str) -> str:
    """The one of `MODEL_TYPES` as which it loads. `name` is only for the error."""
    if is_original(config):
        return read_recipe(config, name).model_type
    if problem := _problem(config):
        raise UnusableModelError(f"{name} {problem}.")
    return config["model_type"]


def _problem(config: dict[str, Any]) -> str | None:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or not model_type:
        return f"has no model_type in its config.json, so its family is unknown; {_SUGGESTION}"
    if model_type == "qwen":
        return (
            "is a first-generation Qwen-VL or Qwen model, which transformers cannot run;"
            " use its successor, such as qwen2-vl-7b"
        )
    vision = config.get("vision_config")
    if isinstance(vision, dict) and vision.get("model_type") == "pixtral":
        model_type = "pixtral"  # calls itself llava, but scales and places pictures differently
    if model_type in MODEL_TYPES:
        return None
    if any(re.search("vision|visual|image|img", key) for key in config):
        return f"has the {model_type} architecture, which is not supported; {_SUGGESTION}"
    return f"is a text-only model ({model_type}) and cannot see pictures; {_SUGGESTION}"
