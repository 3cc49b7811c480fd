"""The files of a checkpoint folder: which matter, which are there and whether they are whole."""

import json
import math
import pickletools
import re
import zipfile
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from vlm_demo.core.errors import UnusableModelError, first_line

CONFIG = "config.json"
MODEL_CARD = "README.md"
SEEDED = "random_weights.seed"  # in place of weights; see seeded.py
# In transformers' order of preference.
WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    SEEDED,
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Trainers keep what they tuned besides the LoRA, such as the projector, in a file of their own.
LLAVA_EXTRAS = "non_lora_trainables.bin"
_ADAPTER_EXTRAS = (LLAVA_EXTRAS, "non_lora_state_dict.bin")
TOWER_TYPES = ("clip", "clip_vision_model", "siglip", "siglip_vision_model")
_TENSOR_NAME = re.compile(r"(?!torch\.)\w+(\.\w+)+")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# The parts of a processor. Files of one part belong together, and are never mixed.
PROCESSOR_PARTS = {
    "picture settings": (
        "preprocessor_config.json",
        "processor_config.json",
        "video_preprocessor_config.json",
    ),
    "tokenizer": (
        *_VOCABULARIES,
        "merges.txt",
        "tokenizer_config.json",
        "added_tokens.json",
        "special_tokens_map.json",
    ),
    "chat template": ("chat_template.jinja", "chat_template.json"),
}
_SMALL_FILES = {
    CONFIG,
    MODEL_CARD,
    "generation_config.json",
    "sentencepiece.bpe.model",  # the search models' vocabulary
    *(name for name in WEIGHT_ENTRIES if name.endswith(".json")),
    *(name for part in PROCESSOR_PARTS.values() for name in part),
}


def is_small_file(name: str) -> bool:
    """Whether a repository's file is needed besides the weights. Code is kept, not run."""
    return name in _SMALL_FILES or (name.endswith(".py") and "/" not in name)


def is_original(config: dict[str, Any]) -> bool:
    """LLaVA in its authors' layout. Some say model_type llava, and would load as random weights."""
    model_type = str(config.get("model_type"))
    return bool(
        re.fullmatch(r"llava_(llama|mistral|mixtral|mpt|gemma|qwen\w*)", model_type)
        or re.search(r"Llava\w+ForCausalLM", str(config.get("architectures")))
        or (
            model_type.startswith("llava")
            and "mm_vision_tower" in config
            and "vision_config" not in config
        )
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        cause = f"cannot be read ({error.strerror})"
    except ValueError as error:
        cause = f"is not valid JSON ({first_line(error)})"
    else:
        if isinstance(document, dict):
            return document
        cause = "does not hold a JSON object"
    raise UnusableModelError(f"{path} {cause}; repair it or fetch the model again.")


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def missing_processor_parts(folder: Path) -> list[str]:
    combined = optional_json(folder / "processor_config.json")
    present = {
        "picture settings": "image_processor" in combined
        or (folder / "preprocessor_config.json").is_file(),
        "tokenizer": any((folder / name).is_file() for name in _VOCABULARIES),
        "chat template": any((folder / n).is_file() for n in PROCESSOR_PARTS["chat template"])
        or combined.get("chat_template")
        or optional_json(folder / "tokenizer_config.json").get("chat_template"),
    }
    return [part for part in _needed_parts(optional_json(folder / CONFIG)) if not present[part]]


def _needed_parts(config: dict[str, Any]) -> Collection[str]:
    """An original-layout LLaVA has only a tokenizer; the picture settings are its tower's."""
    if is_original(config):
        return ["tokenizer"]
    return ["picture settings"] if config.get("model_type") in TOWER_TYPES else PROCESSOR_PARTS


def weight_files(folder: Path, offered: Collection[str] | None = None) -> list[str]:
    """The files that hold the weights, given the names on offer (by default, those on disk)."""
    for entry in WEIGHT_ENTRIES:
        if (folder / entry).is_file() if offered is None else entry in offered:
            return _shards(folder / entry) if entry.endswith(".json") else [entry]
    return []


def _adapter_files(folder: Path, offered: Collection[str] | None = None) -> list[str]:
    def present(names: Collection[str]) -> list[str]:
        return [n for n in names if ((folder / n).is_file() if offered is None else n in offered)]

    return [*present(ADAPTER_WEIGHTS)[:1], *present(_ADAPTER_EXTRAS)]


@dataclass(frozen=True)
class Kind:
    """What a folder or a repository is expected to hold."""

    config: str
    weight_files: Callable[[Path, Collection[str] | None], list[str]]


CHECKPOINT = Kind(CONFIG, weight_files)
ADAPTER = Kind(ADAPTER_CONFIG, _adapter_files)


def config_folder(folder: Path, adapter: Path | None) -> Path:
    """A LoRA from the LLaVA authors' trainer describes the model; its base may be text-only."""
    if adapter and is_original(optional_json(adapter / CONFIG)):
        base = optional_json(folder / CONFIG)
        if is_original(base) or "vision_config" not in base:
            return adapter
    return folder


def _shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise UnusableModelError(f"{index} does not list the files beside it; fetch it again.")
    return names


def tensor_names(folder: Path, files: Collection[str]) -> list[str] | None:
    """From the index, or else the one file itself; None if that cannot be read yet."""
    for entry in WEIGHT_ENTRIES:
        index = folder / entry
        if entry.endswith(".json") and index.is_file() and set(_shards(index)) == set(files):
            return list(read_json(index)["weight_map"])
    with suppress(OSError, KeyError, ValueError, SafetensorError, zipfile.BadZipFile):
        [path] = (folder / name for name in files)
        if path.suffix != ".safetensors":
            return _pickled_names(path)
        with safe_open(path, framework="numpy") as tensors:
            return list(tensors.keys())
    return None


def _pickled_names(path: Path) -> list[str]:
    """The dotted strings in a torch.save archive's pickle, which is scanned and never run."""
    with zipfile.ZipFile(path) as archive:
        [member] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        values = [value for _, value, _ in pickletools.genops(archive.read(member))]
    if "_metadata" in values:  # what follows names modules, not tensors
        values = values[: values.index("_metadata")]
    return [v for v in values if isinstance(v, str) and _TENSOR_NAME.fullmatch(v)]


def is_whole(path: Path) -> bool:
    """A safetensors header gives the file's exact length; other formats show faults on loading."""
    if path.suffix != ".safetensors":
        return path.is_file() and path.stat().st_size > 0
    return _count_values(path) is not None


def count_parameters(folder: Path, sizes: dict[str, int], declared: int | None = None) -> int:
    """From the files' headers, else from what the Hub declares, else from the files' sizes."""
    if SEEDED in sizes:
        return read_json(folder / SEEDED)["parameters"]
    config = read_json(folder / CONFIG)
    if "quantization_config" in config:
        return sum(sizes.values()) // 2  # stays packed, so it counts as 16-bit weights of its size
    counts = [_count_values(folder / name) for name in sizes]
    if None not in counts:
        return sum(filter(None, counts))
    stored_as = config.get("dtype") or config.get("torch_dtype")
    return declared or sum(sizes.values()) // (4 if stored_as == "float32" else 2)


def _count_values(path: Path) -> int | None:
    with suppress(OSError, SafetensorError), safe_open(path, framework="numpy") as tensors:
        names = tensors.keys()
        return sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    return None
