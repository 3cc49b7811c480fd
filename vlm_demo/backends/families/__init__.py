"""Which family a checkpoint or a served model belongs to. Importing this needs no torch."""

import importlib
import pkgutil
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from vlm_demo.backends.checkpoints.layout import is_original
from vlm_demo.backends.families import tuned
from vlm_demo.backends.families.base import Family, Traits
from vlm_demo.backends.families.generic import Generic
from vlm_demo.backends.original_llava.recipe import read_recipe
from vlm_demo.core.errors import UnusableModelError

FAMILIES: tuple[Traits, ...] = tuple(
    traits
    for module in pkgutil.iter_modules(tuned.__path__, f"{tuned.__name__}.")
    for traits in importlib.import_module(module.name).TRAITS
)
UNKNOWN = Traits("")
_SUGGESTION = "choose a model from `vlm-demo models`"
# Keys of a config. `auto_map` names a checkpoint's own code, of which a config need tell nothing.
_MAY_SEE = re.compile("vision|visual|image|img|vq_config|auto_map")


def traits_named(*names: str) -> Traits:
    """By the first name that tells, such as Qwen/Qwen2.5-VL-72B-Instruct or qwen2.5vl:7b."""
    spelled = (re.sub(r"[^a-z0-9:]", "", name.lower()) for name in names)
    return next((f for name in spelled for f in FAMILIES if re.search(f.spelling, name)), UNKNOWN)


def traits_of(config: dict[str, Any], name: str) -> Traits:
    """Of the checkpoint with this config.json. `name` is only for the error."""
    model_type = read_recipe(config, name).model_type if is_original(config) else _type(config)
    if not model_type:
        problem = f"has no model_type in its config.json, so its family is unknown; {_SUGGESTION}"
    elif model_type == "qwen":
        problem = (
            "is a first-generation Qwen-VL or Qwen model, which transformers cannot run;"
            " use its successor, such as qwen2-vl-7b"
        )
    elif known := next((each for each in FAMILIES if each.model_type == model_type), None):
        return known
    elif _may_see(config):
        return Traits(model_type)
    else:
        problem = f"is a text-only model ({model_type}) and cannot see pictures; {_SUGGESTION}"
    raise UnusableModelError(f"{name} {problem}.")


def family_class(config: dict[str, Any], name: str) -> Callable[[Any, Any, int], Family]:
    """With its traits filled in."""
    traits = traits_of(config, name)
    return partial(traits.implementation or Generic, traits)


def _type(config: dict[str, Any]) -> str:
    model_type, vision = config.get("model_type"), config.get("vision_config")
    if model_type == "llava" and isinstance(vision, dict) and vision.get("model_type") == "pixtral":
        return "pixtral"  # calls itself llava, but scales and places pictures differently
    return model_type if isinstance(model_type, str) else ""


def _may_see(config: object) -> bool:
    entries = config.items() if isinstance(config, dict) else ()
    return any(_MAY_SEE.search(key) or _may_see(value) for key, value in entries)
