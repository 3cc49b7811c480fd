"""Reads an original-layout config and its vision tower's, and refuses whatever has no exact
counterpart. Free of torch, so that this can come before a download."""

import ast
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlm_demo.backends.checkpoints import hub, layout
from vlm_demo.core.errors import ModelError, UnusableModelError

STORED_TOWER = "model.vision_tower.vision_tower."
PROJECTOR = "model.multi_modal_projector."
RENAMED = {  # the first beginning that fits counts
    STORED_TOWER + "vision_model.": "model.vision_tower.",
    STORED_TOWER: "model.vision_tower.",
    "model.mm_projector.0.": PROJECTOR + "linear_1.",
    "model.mm_projector.2.": PROJECTOR + "linear_2.",
    "model.mm_projector.": PROJECTOR + "linear_1.",
    "model.image_newline": "model.image_newline",
    "model.": "model.language_model.",
}
COMPUTED = ("rotary_emb.inv_freq", "position_ids")  # older transformers saved these too

_LANGUAGE_MODELS = {"llama": "llama", "mistral": "mistral", "qwen": "qwen2", "qwen2": "qwen2"}
_SWITCHES_WITH_NO_COUNTERPART = ("s2", "add_faster_video", "quantization_config")
_MAX_GRID_SIDE = 32  # in tiles; keeps a mistyped range from listing millions of grids
# Configs often keep the path that a public tower had on the machine that trained them.
_PUBLISHERS = {
    "openai": re.compile(r"clip-vit-(base|large)-patch\d+(-336)?"),
    "google": re.compile(r"siglip-(base|large|so400m)-patch\d+-\d+"),
}
# What a tower's config may leave out, because it equals transformers' default.
_TOWER_DEFAULTS = {"hidden_size": 768, "num_hidden_layers": 12, "image_size": 224}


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


@dataclass(frozen=True)
class Tower:
    snapshot: hub.Snapshot
    is_siglip: bool
    settings: dict[str, Any]  # of the vision half

    @property
    def layers(self) -> int:
        """The authors cut off SigLIP's last layer, and its pooling head."""
        return self.settings["num_hidden_layers"] - self.is_siglip


def read_recipe(config: dict[str, Any], name: str) -> Recipe:
    """Settings that a config leaves out have the defaults of the authors' code."""

    def option(key: str, default: str | None, known: Collection[str | None]) -> Any:
        value = config.get(key) or default
        if value not in list(known):
            supported = " or ".join(text or "none" for text in known)
            raise unmappable(name, f"{key} {value}", f"only {supported} can")
        return value

    language_model = _language_model(config, name)
    tower = config.get("mm_vision_tower") or config.get("vision_tower")
    if not isinstance(tower, str):
        raise unmappable(name, "no mm_vision_tower", "name its vision tower in config.json")
    if re.match(r"[\w-]{2,}:", tower):  # the prefix picks an encoder in the authors' own code
        raise unmappable(name, f"the vision tower {tower}", "only CLIP or SigLIP can")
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
        *re.findall(r"Llava(\w+)ForCausalLM", str(config.get("architectures"))),
        *re.findall(r"^llava_(\w+)", str(config.get("model_type"))),
    ]
    for kind in named:
        if kind.lower() not in _LANGUAGE_MODELS:
            raise unmappable(name, f"the language model {kind}", "only Llama, Mistral or Qwen2 can")
    return _LANGUAGE_MODELS[named[0].lower()] if named else "llama"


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


def with_tower(snapshot: hub.Snapshot, name: str, online: bool = True) -> hub.Snapshot:
    """Check a checkpoint as far as the files at hand allow, and add any tower that it needs."""
    config = layout.read_json(snapshot.config_folder / layout.CONFIG)
    if not layout.is_original(config):
        return snapshot
    recipe = read_recipe(config, name)
    tower = fetch_tower(recipe, snapshot.config_folder, online)
    names = layout.tensor_names(snapshot.folder, snapshot.weights) or ()
    if names and snapshot.config_folder == snapshot.folder:  # or else the adapter completes them
        check_names(recipe, names)
    return replace(snapshot, tower=None if stores_tower(names) else tower.snapshot)


def fetch_tower(recipe: Recipe, folder: Path, online: bool = True) -> Tower:
    """Everything but its weights: its settings are needed even where the checkpoint stores it."""
    source, last = hub.named_by(folder, recipe.tower), Path(recipe.tower).name
    if not (hub.local_folder(source) or hub.is_hub_id(source)):
        public = (
            f"{owner}/{last}" for owner, names in _PUBLISHERS.items() if names.fullmatch(last)
        )
        source = hub.named_by(folder, next(public, source))
    try:
        snapshot = hub.fetch(source, online=online)
    except UnusableModelError as error:
        raise UnusableModelError(
            f"{recipe.name} needs the vision tower {recipe.tower}, which was not found as a CLIP"
            " or SigLIP checkpoint; set mm_vision_tower in its config.json to a Hub id or folder."
        ) from error
    except ModelError as error:
        raise ModelError(f"{recipe.name} needs its vision tower: {error}") from error
    config = layout.optional_json(snapshot.folder / layout.CONFIG)
    kind = config.get("model_type")
    if kind not in layout.TOWER_TYPES:
        what = f"the vision tower {recipe.tower} ({kind or 'of no known type'})"
        raise unmappable(recipe.name, what, "only CLIP or SigLIP can")
    if layout.missing_processor_parts(snapshot.folder):
        raise UnusableModelError(
            f"{recipe.name}'s vision tower {source} has no preprocessor_config.json; copy it from"
            " the model that the tower was made from."
        )
    # Old CLIP configs hold both keys, and then the longer one counts.
    vision = config.get("vision_config_dict") or config.get("vision_config") or config
    tower = Tower(snapshot, kind.startswith("siglip"), _TOWER_DEFAULTS | vision)
    _check_fit(recipe, tower)
    return tower


def _check_fit(recipe: Recipe, tower: Tower) -> None:
    width = tower.settings["hidden_size"]
    if recipe.config.get("mm_hidden_size", width) != width:
        what = f"mm_hidden_size {recipe.config['mm_hidden_size']}"
        raise unmappable(recipe.name, what, f"its vision tower {recipe.tower} gives {width}")
    what = f"mm_vision_select_layer {recipe.layer}"
    # Some forks obey this setting for SigLIP and the authors ignore it; they agree only on -2.
    if tower.is_siglip and recipe.layer != -2:
        raise unmappable(recipe.name, what, "with SigLIP only -2 can")
    if not -tower.layers - 1 <= recipe.layer <= tower.layers:
        raise unmappable(recipe.name, what, f"its vision tower has {tower.layers} layers")
    if recipe.tiled:
        recipe.grids(tower.settings["image_size"])


def stores_tower(names: Collection[str]) -> bool:
    return any(name.startswith(STORED_TOWER) for name in names)


def check_names(recipe: Recipe, names: Collection[str]) -> None:
    """An index is enough for this, so it can come before a download. Loading checks the tower."""
    saved = {n for n in names if not n.startswith(STORED_TOWER) and not n.endswith(COMPUTED)}
    expected = _expected(recipe)
    if recipe.config.get("tie_word_embeddings"):
        saved.add("lm_head.weight")
    if unused := saved - expected:
        raise unused_tensors(recipe.name, unused)
    if missing := expected - saved:
        raise UnusableModelError(
            f"{recipe.name} cannot run: it lacks {len(missing)} of its tensors, such as"
            f" {_first(missing)}; use a whole checkpoint, with any LoRA merged into it."
        )


def unused_tensors(name: str, unused: Collection[str]) -> UnusableModelError:
    return UnusableModelError(
        f"{name} cannot run: transformers' LLaVA has no place for {len(unused)} of its tensors,"
        f" such as {_first(unused)}; it needs its authors' own code."
    )


def _first(names: Collection[str]) -> str:
    """The part that explains the most: one outside the layers, if there is one."""
    return min(names, key=lambda name: (bool(re.search(r"\.layers\.\d", name)), name))


def _expected(recipe: Recipe) -> set[str]:
    config = recipe.config
    attention = [f"self_attn.{letter}_proj" for letter in "qkvo"]
    mlp = [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    biased = attention[:3] if recipe.language_model == "qwen2" else []
    if recipe.language_model == "llama":
        biased += attention if config.get("attention_bias") else []
        biased += mlp if config.get("mlp_bias") else []
    weighted = [*attention, *mlp, "input_layernorm", "post_attention_layernorm"]
    layer = [*(f"{part}.weight" for part in weighted), *(f"{part}.bias" for part in biased)]
    depth = config.get("num_hidden_layers", 32)
    projector = (
        ["mm_projector"] if recipe.linear_projector else ["mm_projector.0", "mm_projector.2"]
    )
    return {
        "model.embed_tokens.weight",
        "model.norm.weight",
        "lm_head.weight",
        *(f"model.layers.{index}.{part}" for index in range(depth) for part in layer),
        *(f"model.{part}.{kind}" for part in projector for kind in ("weight", "bias")),
        *(["model.image_newline"] if recipe.tiled else []),
    }
