"""What differs between Qwen-VL, LLaVA and SmolVLM, and which of them a checkpoint is."""

import pkgutil
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from vlm_demo.backends.checkpoints.layout import is_original
from vlm_demo.backends.families.table import FAMILIES, Traits
from vlm_demo.backends.original_llava.recipe import read_recipe
from vlm_demo.core.errors import UnusableModelError

if TYPE_CHECKING:
    from vlm_demo.backends.families.base import Family

_BY_MODEL_TYPE = {traits.model_type: traits for traits in FAMILIES}
_SUGGESTION = "choose a Qwen2-VL, LLaVA or SmolVLM model from `vlm-demo models`"


def traits_of(config: dict[str, Any], name: str) -> Traits:
    """Of the checkpoint with this config.json. `name` is only for the error. Needs no torch."""
    if is_original(config):
        return _BY_MODEL_TYPE[read_recipe(config, name).model_type]
    if problem := _problem(config):
        raise UnusableModelError(f"{name} {problem}.")
    return _BY_MODEL_TYPE[config["model_type"]]


def family_class(config: dict[str, Any], name: str) -> Callable[[Any, Any, int], "Family"]:
    """With its traits filled in. Imports torch."""
    traits = traits_of(config, name)
    return partial(pkgutil.resolve_name(f"{__name__}.{traits.implementation}"), traits)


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
    if model_type in _BY_MODEL_TYPE:
        return None
    if any(re.search("vision|visual|image|img", key) for key in config):
        return f"has the {model_type} architecture, which is not supported; {_SUGGESTION}"
    return f"is a text-only model ({model_type}) and cannot see pictures; {_SUGGESTION}"
