"""Reads an adapter's tensors, and finds where each belongs, whichever layout it was saved for."""

import pickle
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file

from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.original_llava import tensor_names as original_llava
from vlm_demo.core.errors import UnusableModelError, first_line

Tensors = dict[str, torch.Tensor]

# What peft's wrappers add to a name. "default" is there if a trainer saved the tensors itself.
_WRAPPERS = re.compile(
    r"^base_model\.(model\.)?|\.(base_layer|modules_to_save|default)(?=\.|$)"
    r"|(?<=lora_magnitude_vector)(\.default)?\.weight$"
)
_LORA_PART = re.compile(r"(.+)\.(lora_(?:[AB]\.\w+|embedding_[AB]|magnitude_vector))")
# transformers has moved the parts of Qwen2-VL and LLaVA; the LLaVA authors have their own names.
_MOVED = {
    "language_model.model.": "model.language_model.",
    "language_model.lm_head.": "lm_head.",
    original_llava.STORED_TOWER: "model.vision_tower.",
    **original_llava.RENAMED,
    "": "model.",
}


@dataclass
class Lora:
    saved_as: str  # the layer's name in training, to which rank and alpha patterns refer
    parts: Tensors = field(default_factory=dict)


@dataclass
class Placed:
    """By the names in the model at hand."""

    whole: Tensors = field(default_factory=dict)  # trained in full, so they replace the base's
    layers: dict[str, Lora] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)


def read_tensors(adapter: Snapshot) -> Tensors:
    """From all of its files, under the names that they had in the model before peft wrapped it."""
    return {
        _WRAPPERS.sub("", name): tensor
        for file in reversed(adapter.weights)  # where two files hold a tensor, peft's own counts
        for name, tensor in _read(adapter.folder / file).items()
        # Neither was trained: one is peft's spare copy of a base layer, the other is computed.
        if ".original_module." not in name and not name.endswith(original_llava.COMPUTED)
    }


def place(saved: Tensors, model: torch.nn.Module) -> Placed:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    placed = Placed()
    for name, tensor in saved.items():
        if not (lora := _LORA_PART.fullmatch(name)):
            if (target := _find(name, parameters)) and target not in placed.whole:
                placed.whole[target] = tensor
                continue
        elif target := _find(f"{lora[1]}.weight", parameters):
            layer = placed.layers.setdefault(target.removesuffix(".weight"), Lora(lora[1]))
            if layer.saved_as == lora[1]:
                layer.parts[lora[2]] = tensor
                continue
        placed.unused.append(name)
    return placed


def _find(name: str, known: Container[str]) -> str | None:
    return next((candidate for candidate in _candidates(name) if candidate in known), None)


def _candidates(name: str) -> Iterator[str]:
    moved = (new + name.removeprefix(old) for old, new in _MOVED.items() if name.startswith(old))
    for candidate in (name, *moved):
        yield candidate.replace(".vision_tower.vision_model.", ".vision_tower.")


def _read(path: Path) -> Tensors:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        saved = None
    except Exception as error:
        raise UnusableModelError(
            f"{path} cannot be read ({first_line(error)}); copy or download it again."
        ) from error
    if not isinstance(saved, dict) or not all(
        isinstance(name, str) and torch.is_tensor(tensor) for name, tensor in saved.items()
    ):
        raise UnusableModelError(
            f"{path} is damaged or holds more than named tensors, and nothing else is ever"
            " unpickled; save it again as a plain state dict."
        )
    return saved
