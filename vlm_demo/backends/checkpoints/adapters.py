"""Finds and reads a PEFT adapter, and refuses one that could never apply. Cheap to import."""

import hashlib
import pickle
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from vlm_demo.backends.checkpoints import hub, layout
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.original_llava.recipe import COMPUTED
from vlm_demo.core.errors import ModelError, UnusableModelError, first_line

MERGE_IT_YOURSELF = "merge it into its base with peft and give the result as --model"
NAME_THE_BASE = "give the base as --model (in a catalog, source) and this as --adapter (adapter)"
# Each changes the model in a way that is not a sum of each layer's weights and its own LoRA.
_UNSUPPORTED_OPTIONS = (
    *("layer_replication", "target_parameters", "trainable_token_indices", "use_qalora"),
    *("alora_invocation_tokens", "arrow_config", "use_bdlora", "kasa_config"),
)
# These rewrote the base's weights before training, from data that is not saved with the adapter.
_UNREPEATABLE_STARTS = ("corda", "loftq", "lora_ga", "astra")
_CACHED_REPO = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]")
# What peft's wrappers add to a name. "default" is there if a trainer saved the tensors itself.
_WRAPPERS = re.compile(
    r"^base_model\.(model\.)?|\.(base_layer|modules_to_save|default)(?=\.|$)"
    r"|(?<=lora_magnitude_vector)(\.default)?\.weight$"
)


def fetch(source: str, revision: str | None = None, online: bool = True) -> Snapshot:
    """Everything but its weights."""
    if not (hub.local_folder(source) or hub.is_hub_id(source)):
        raise UnusableModelError(
            f"The adapter {source!r:.300} is neither a folder nor a Hub id (owner/name); name the"
            f" folder that holds {layout.ADAPTER_CONFIG}."
        )
    try:
        adapter = hub.fetch(source, revision, as_adapter=True, online=online)
    except hub.UnknownSourceError as error:
        raise UnusableModelError(f"The adapter {error}") from error
    if not (adapter.folder / layout.ADAPTER_CONFIG).is_file():
        raise hub.no_config(adapter.folder, is_adapter=True)
    if problem := _problem(adapter):
        raise UnusableModelError(f"The adapter {source} {problem}.")
    return adapter


def _problem(adapter: Snapshot) -> str | None:
    config = read_config(adapter.folder)
    if (kind := config.get("peft_type")) != "LORA":
        return f"is of type {kind!r:.40}, and only LoRA is supported; {MERGE_IT_YOURSELF}"
    if option := next(filter(config.get, _UNSUPPORTED_OPTIONS), None):
        return f"uses {option}, which is not supported; {MERGE_IT_YOURSELF}"
    if (start := str(config.get("init_lora_weights"))[:40]).startswith(_UNREPEATABLE_STARTS):
        return f"needs base weights that init_lora_weights {start} had changed; {MERGE_IT_YOURSELF}"
    if not set(adapter.weights) & set(layout.ADAPTER_WEIGHTS):
        return f"has no {' or '.join(layout.ADAPTER_WEIGHTS)}; copy all of it"
    trained_by_llava = layout.is_original(layout.optional_json(adapter.folder / layout.CONFIG))
    if trained_by_llava and layout.LLAVA_EXTRAS not in adapter.weights:
        return (
            f"lacks {layout.LLAVA_EXTRAS}, in which LLaVA's trainer saves the tuned projector;"
            " copy that into its folder"
        )
    return None


def read_config(folder: Path) -> dict[str, Any]:
    return layout.read_json(folder / layout.ADAPTER_CONFIG)


def read_tensors(adapter: Snapshot) -> dict[str, Any]:
    """From all of its files, under the names that they had in the model before peft wrapped it."""
    return {
        _WRAPPERS.sub("", name): tensor
        for file in reversed(adapter.weights)  # where two files hold a tensor, peft's own counts
        for name, tensor in _read(adapter.folder / file).items()
        # Neither was trained: one is peft's spare copy of a base layer, the other is computed.
        if ".original_module." not in name and not name.endswith(COMPUTED)
    }


def _read(path: Path) -> dict[str, Any]:
    from torch import is_tensor
    from transformers.modeling_utils import load_state_dict

    try:
        saved = load_state_dict(path, weights_only=True)
    except pickle.UnpicklingError:
        saved = None
    except Exception as error:
        raise UnusableModelError(
            f"{path} cannot be read ({first_line(error)}); copy or download it again."
        ) from error
    if not isinstance(saved, dict) or not all(
        isinstance(name, str) and is_tensor(tensor) for name, tensor in saved.items()
    ):
        raise UnusableModelError(
            f"{path} is damaged or holds more than named tensors, and nothing else is ever"
            " unpickled; save it again as a plain state dict."
        )
    return saved


def base_of(adapter: Snapshot) -> tuple[str, str | None]:
    """The source and the revision that it was trained on."""
    config = read_config(adapter.folder)
    named, revision = config.get("base_model_name_or_path"), config.get("revision")
    problem = "names no base model"
    if isinstance(named, str) and named:
        if hub.local_folder(source := hub.named_by(adapter.folder, named)):
            return source, None
        # A trainer often records where its own machine had cached the base.
        if cached := _CACHED_REPO.search(named):
            source = hub.named_by(adapter.folder, "/".join(cached.groups()))
        if hub.is_hub_id(source):
            return source, revision if isinstance(revision, str) else None
        problem = f"was trained on {named!r:.300}, which is not here"
    raise UnusableModelError(f"The adapter {adapter.title} {problem}; {NAME_THE_BASE}.")


def notes(name: str, model: Snapshot) -> tuple[str, ...]:
    """Another base of the same shape takes an adapter without any error."""
    if model.adapter is None:
        if any((model.folder / file).is_file() for file in layout.ADAPTER_WEIGHTS):
            return (f"{name} also holds an adapter, which is left out; --adapter applies it.",)
        return ()
    with suppress(ModelError):
        trained_on, _ = base_of(model.adapter)
        repo = model.repo or trained_on  # a folder may be a copy of any model
        if hub.is_hub_id(trained_on) and trained_on.casefold() != repo.casefold():
            return (f"The adapter of {name} was trained on {trained_on}, not {repo}.",)
    return ()


def identity(adapter: Snapshot | None) -> str:
    """Changes when it is trained again, and not when it is moved or its download finishes."""
    if adapter is None:
        return ""
    if adapter.repo:
        return f"{adapter.repo}@{adapter.folder.name}"
    own = (name for part in layout.PROCESSOR_PARTS.values() for name in part)
    digest = hashlib.sha256()
    for name in (layout.ADAPTER_CONFIG, layout.CONFIG, *adapter.weights, *own):
        with suppress(OSError):  # most are optional, and loading names one that it cannot read
            facts = (path := adapter.folder / name).stat()
            digest.update(_digest(path, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
    return digest.hexdigest()


@lru_cache(maxsize=256)
def _digest(path: Path, *_version: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
