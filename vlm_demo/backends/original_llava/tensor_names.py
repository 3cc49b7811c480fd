"""What each saved tensor is called in transformers' classes, and whether the set is right."""

import re
from collections.abc import Collection

from vlm_demo.backends.original_llava.recipe import Recipe
from vlm_demo.backends.original_llava.tower import Tower
from vlm_demo.core.errors import UnusableModelError

STORED_TOWER = "model.vision_tower.vision_tower."
PROJECTOR = "model.multi_modal_projector."
RENAMED = {
    "model.mm_projector.0.": PROJECTOR + "linear_1.",
    "model.mm_projector.2.": PROJECTOR + "linear_2.",
    "model.mm_projector.": PROJECTOR + "linear_1.",
    "model.image_newline": "model.image_newline",
    "model.": "model.language_model.",
}
COMPUTED = ("rotary_emb.inv_freq", "position_ids")  # older transformers saved these too
_OTHER_HALF = ("text_model.", "text_projection.", "visual_projection.", "logit_")
_ATTENTION = [f"self_attn.{letter}_proj" for letter in "qkvo"]
_MLP = [f"mlp.{part}_proj" for part in ("gate", "up", "down")]


def stores_tower(names: Collection[str]) -> bool:
    return any(name.startswith(STORED_TOWER) for name in names)


def new_name(name: str, tower: Tower) -> str | None:
    """None for a tensor that the authors' code does not use either."""
    if name.startswith(STORED_TOWER):
        return new_tower_name(name.removeprefix(STORED_TOWER), tower)
    if name.endswith(COMPUTED):
        return None
    prefix = next(filter(name.startswith, RENAMED), None)
    return RENAMED[prefix] + name.removeprefix(prefix) if prefix else name


def new_tower_name(name: str, tower: Tower) -> str | None:
    """For a name in the tower's own checkpoint, which may have a text half."""
    name = name.removeprefix("vision_model.")
    cut_off = ("head.", f"encoder.layers.{tower.layers}.") if tower.is_siglip else ()
    if name.startswith((*_OTHER_HALF, *cut_off)) or name.endswith(COMPUTED):
        return None
    return "model.vision_tower." + name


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
    biased = _ATTENTION[:3] if recipe.language_model == "qwen2" else []
    if recipe.language_model == "llama":
        biased += _ATTENTION if config.get("attention_bias") else []
        biased += _MLP if config.get("mlp_bias") else []
    weighted = [*_ATTENTION, *_MLP, "input_layernorm", "post_attention_layernorm"]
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
