"""The vision tower that a config names. Its settings are needed even if its weights are not."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_demo.backends.checkpoints import layout, sources
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.original_llava.recipe import Recipe, unmappable
from vlm_demo.core.errors import ModelError, UnusableModelError

# Configs often keep the path that a public tower had on the machine that trained them.
_PUBLISHERS = {
    "openai": re.compile(r"clip-vit-(base|large)-patch\d+(-336)?"),
    "google": re.compile(r"siglip-(base|large|so400m)-patch\d+-\d+"),
}
# What a config may leave out, because it equals transformers' default.
_DEFAULTS = {"hidden_size": 768, "num_hidden_layers": 12, "image_size": 224}


@dataclass(frozen=True)
class Tower:
    source: str
    snapshot: Snapshot
    is_siglip: bool
    settings: dict[str, Any]  # of the vision half

    @property
    def layers(self) -> int:
        """The authors cut off SigLIP's last layer, and its pooling head."""
        return self.settings["num_hidden_layers"] - self.is_siglip


def find_tower(recipe: Recipe, folder: Path) -> Tower | None:
    """What is already on disk. Never touches the network."""
    source = _source(recipe, folder)
    snapshot = sources.find(source)
    return _tower(recipe, source, snapshot) if snapshot else None


def fetch_tower(recipe: Recipe, folder: Path) -> Tower:
    """Fetch everything but its weights, and refuse a tower that cannot be mapped."""
    source = _source(recipe, folder)
    try:
        snapshot = sources.fetch(source, None, lambda found: None)
    except UnusableModelError as error:
        raise UnusableModelError(
            f"{recipe.name} needs the vision tower {recipe.tower}, which was not found as a CLIP"
            " or SigLIP checkpoint; set mm_vision_tower in its config.json to a Hub id or folder."
        ) from error
    except ModelError as error:
        raise ModelError(f"{recipe.name} needs its vision tower: {error}") from error
    return _tower(recipe, source, snapshot)


def stand_in_notes(recipe: Recipe, tower: Tower) -> tuple[str, ...]:
    if tower.snapshot.repo in (None, recipe.tower):
        return ()
    return (f"{recipe.name}'s vision tower {recipe.tower} is not here; using {tower.source}.",)


def _source(recipe: Recipe, folder: Path) -> str:
    for path in (str(folder / recipe.tower), recipe.tower):
        if found := sources.local_folder(path):
            return str(found)
    if not sources.is_hub_id(recipe.tower):
        last = Path(recipe.tower).name
        for owner, names in _PUBLISHERS.items():
            if names.fullmatch(last):
                return f"{owner}/{last}"
    return recipe.tower


def _tower(recipe: Recipe, source: str, snapshot: Snapshot) -> Tower:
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
    tower = Tower(source, snapshot, kind.startswith("siglip"), _DEFAULTS | vision)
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
