"""Reads an original-layout config.json, and refuses whatever has no exact counterpart."""

import ast
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from vlm_demo.core.errors import UnusableModelError

_LANGUAGE_MODELS = {"llama": "llama", "mistral": "mistral", "qwen": "qwen2", "qwen2": "qwen2"}
_ARCHITECTURE = re.compile(r"Llava(\w+)ForCausalLM")
_SWITCHES_WITH_NO_COUNTERPART = ("s2", "add_faster_video", "quantization_config")
_MAX_GRID_SIDE = 32  # in tiles; keeps a mistyped range from listing millions of grids


@dataclass(frozen=True)
class Recipe:
    name: str  # of the model, for errors
    config: dict[str, Any]
    model_type: str  # transformers' own: llava, llava_next or llava_onevision
    language_model: str
    tower: str  # as the config names it
    layer: int
    keeps_class_token: bool
    linear_projector: bool
    aspect_ratio: str

    @property
    def tiled(self) -> bool:
        return self.model_type != "llava"

    def grids(self, tile: int) -> list[list[int]]:
        """As transformers wants them, height first; the authors put the width first."""
        given = self.config.get("image_grid_pinpoints")
        try:
            sizes = [(int(width), int(height)) for width, height in _pixel_sizes(given, tile)]
        except (TypeError, ValueError, SyntaxError):
            sizes = []
        if not sizes or any(side <= 0 or side % tile for size in sizes for side in size):
            advice = f"each grid must be made of whole {tile}-pixel tiles"
            raise unmappable(self.name, f"image_grid_pinpoints {given!r:.80}", advice)
        return [[height, width] for width, height in sizes]


def is_original(config: dict[str, Any]) -> bool:
    """Some of these say model_type llava, and would load without error as random weights."""
    model_type = str(config.get("model_type"))
    return bool(
        re.fullmatch(r"llava_(llama|mistral|mixtral|mpt|gemma|qwen\w*)", model_type)
        or _ARCHITECTURE.search(str(config.get("architectures")))
        or (
            model_type.startswith("llava")
            and "mm_vision_tower" in config
            and "vision_config" not in config
        )
    )


def read_recipe(config: dict[str, Any], name: str) -> Recipe:
    """Settings that a config leaves out have the defaults of the authors' code."""

    def option(key: str, default: str | None, known: Collection[str | None]) -> Any:
        value = config.get(key) or default
        if value not in list(known):
            supported = " or ".join(text or "none" for text in known)
            raise unmappable(name, f"{key} {value}", f"only {supported} can")
        return value

    language_model, tower = _language_model(config, name), _tower(config, name)
    option("mm_resampler_type", None, [None])
    projector = option("mm_projector_type", "linear", ["mlp2x_gelu", "linear"])
    aspect_ratio = str(config.get("image_aspect_ratio") or "square")
    if re.fullmatch(r"anyres_max_[1-9]\d*", aspect_ratio):
        model_type = "llava_onevision"
    else:
        option("image_aspect_ratio", "square", ["pad", "square", "anyres"])
        model_type = "llava_next" if aspect_ratio == "anyres" else "llava"
    tiled = model_type != "llava"
    option("mm_patch_merge_type", "flat", ["spatial_unpad"] if tiled else ["flat", "spatial"])
    features = ["patch"] if tiled else ["patch", "cls_patch"]
    feature = option("mm_vision_select_feature", "patch", features)
    layer = config.get("mm_vision_select_layer", -2)
    if not isinstance(layer, int):
        raise unmappable(name, f"mm_vision_select_layer {layer}", "only a single layer can")
    if switch := next(filter(config.get, _SWITCHES_WITH_NO_COUNTERPART), None):
        raise unmappable(name, f"the option {switch}", "choose a checkpoint without it")
    return Recipe(
        name=name,
        config=config,
        model_type=model_type,
        language_model=language_model,
        tower=tower,
        layer=layer,
        keeps_class_token=feature == "cls_patch",
        linear_projector=projector == "linear",
        aspect_ratio=aspect_ratio,
    )


def unmappable(name: str, what: str, advice: str) -> UnusableModelError:
    return UnusableModelError(
        f"{name} is LLaVA in its original layout with {what}, which cannot be mapped onto"
        f" transformers' LLaVA; {advice}."
    )


def _language_model(config: dict[str, Any], name: str) -> str:
    """Often only `architectures` tells: Qwen models too are saved with model_type llava."""
    named = [
        *_ARCHITECTURE.findall(str(config.get("architectures"))),
        *re.findall(r"^llava_(\w+)", str(config.get("model_type"))),
    ]
    for kind in named:
        if kind.lower() not in _LANGUAGE_MODELS:
            raise unmappable(name, f"the language model {kind}", "only Llama, Mistral or Qwen2 can")
    return _LANGUAGE_MODELS[named[0].lower()] if named else "llama"


def _tower(config: dict[str, Any], name: str) -> str:
    tower = config.get("mm_vision_tower") or config.get("vision_tower")
    if not isinstance(tower, str):
        raise unmappable(name, "no mm_vision_tower", "name its vision tower in config.json")
    if re.match(r"[\w-]{2,}:", tower):  # the prefix picks an encoder in the authors' own code
        raise unmappable(name, f"the vision tower {tower}", "only CLIP or SigLIP can")
    return tower


def _pixel_sizes(given: Any, tile: int) -> Any:
    """A list in pixels, or its text; or text in tiles: "(1x2),(2x1)" or "(1x1),...,(3x3)"."""
    if not isinstance(given, str):
        return given
    counts = [(int(w), int(h)) for w, h in re.findall(r"\((\d+) ?x ?(\d+)\)", given)]
    if not counts:
        return ast.literal_eval(given)
    if "..." in given:
        (first_w, first_h), (last_w, last_h) = counts[0], counts[-1]
        if max(last_w, last_h) > _MAX_GRID_SIDE:
            return []
        counts = [(w, h) for w in range(first_w, last_w + 1) for h in range(first_h, last_h + 1)]
    return [(w * tile, h * tile) for w, h in counts]
