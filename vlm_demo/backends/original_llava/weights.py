"""Loads the saved tensors, under new names, straight from their files into transformers' model."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, GenerationConfig
from transformers.modeling_utils import load_state_dict

from vlm_demo.backends.checkpoints import layout
from vlm_demo.backends.checkpoints.adapter_tensors import Tensors, read_tensors
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.original_llava import tensor_names
from vlm_demo.backends.original_llava.description import Description, describe
from vlm_demo.backends.original_llava.tower import Tower

_EMBEDDINGS = "model.language_model.embed_tokens.weight"
# What a LoRA's text-only base lacks, or has in another size.
_FROM_ADAPTER = re.compile(
    r"model\.image_newline|(model\.mm_projector(\.\d)?|model\.embed_tokens|lm_head)\.(weight|bias)"
)


def from_pretrained(
    folder: Path, name: str, adapter: Snapshot | None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Stands in for transformers' function of this name, with `output_loading_info` set."""
    config_folder = layout.config_folder(folder, adapter.folder if adapter else None)
    description = describe(folder, name, config_folder)
    config = description.config
    tensors = _tensors(folder, description, None if config_folder == folder else adapter)
    if "vocab_size" not in description.recipe.config:
        config.text_config.vocab_size = len(tensors[_EMBEDDINGS])
    model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    model, report = model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
    if report["unexpected_keys"]:
        raise tensor_names.unused_tensors(name, report["unexpected_keys"])
    _grow_input_embeddings(model, len(description.processor.tokenizer))
    model.generation_config = _generation_config(folder, description)
    return model, report


def _tensors(folder: Path, description: Description, adapter: Snapshot | None) -> Tensors:
    tower = description.tower
    saved = _read(folder, layout.weight_files(folder))
    if adapter:
        saved |= {n: t for n, t in read_tensors(adapter).items() if _FROM_ADAPTER.fullmatch(n)}
    tensor_names.check_names(description.recipe, saved)
    tensors = _renamed(saved, tensor_names.new_name, tower)
    if not tensor_names.stores_tower(saved):  # a stored one may have been trained further
        separate = _read(tower.snapshot.folder, tower.snapshot.weights)
        tensors |= _renamed(separate, tensor_names.new_tower_name, tower)
    if description.recipe.linear_projector:
        # transformers' projector always has two layers, so the second passes its input on.
        width = description.config.text_config.hidden_size
        tensors[tensor_names.PROJECTOR + "linear_2.weight"] = torch.eye(width)
        tensors[tensor_names.PROJECTOR + "linear_2.bias"] = torch.zeros(width)
    return tensors


def _read(folder: Path, files: Iterable[str]) -> Tensors:
    """The files are mapped into memory, so a tensor is read only when it is used."""
    shards = (load_state_dict(folder / file, weights_only=True) for file in files)
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def _renamed(saved: Tensors, rename: Callable[[str, Tower], str | None], tower: Tower) -> Tensors:
    return {new: tensor for old, tensor in saved.items() if (new := rename(old, tower))}


def _grow_input_embeddings(model: Any, tokens: int) -> None:
    """Give placeholders rows, which pictures overwrite. A wider head would change the softmax."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows, width = table.weight.shape
    if tokens <= rows:
        return
    tied = head.weight is table.weight
    grown = torch.cat([table.weight.data, table.weight.new_zeros(tokens - rows, width)])
    table.weight, table.num_embeddings = torch.nn.Parameter(grown), tokens
    if tied:
        head.weight = torch.nn.Parameter(grown[:rows])  # still one copy in memory
        model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False


def _generation_config(folder: Path, description: Description) -> Any:
    saved = description.recipe.config | layout.optional_json(folder / "generation_config.json")
    penalty = saved.get("repetition_penalty")
    return GenerationConfig(eos_token_id=saved.get("eos_token_id"), repetition_penalty=penalty)
