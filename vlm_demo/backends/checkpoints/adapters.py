"""Finds a PEFT adapter and its base, and refuses one that could never apply. Free of torch."""

import hashlib
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from vlm_demo.backends.checkpoints import layout, sources
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.original_llava.recipe import is_original
from vlm_demo.core.errors import ModelError, UnusableModelError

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


def find(source: str, revision: str | None = None) -> Snapshot | None:
    """What is already on disk. Never touches the network, and never raises."""
    with suppress(ModelError, OSError, ValueError):
        snapshot = sources.find(source, revision, layout.ADAPTER)
        if snapshot and (snapshot.folder / layout.ADAPTER_CONFIG).is_file():
            return snapshot
    return None


def find_alone(source: str, revision: str | None) -> Snapshot | None:
    """As `find`, for a source that was given as a model, and so may be a whole checkpoint."""
    with suppress(ModelError, OSError, ValueError):
        whole = sources.find(source, revision)
        return None if whole and whole.weights else find(source, revision)
    return None


def fetch(source: str, revision: str | None = None) -> Snapshot:
    """Fetch everything but its weights."""
    if not (sources.local_folder(source) or sources.is_hub_id(source)):
        raise UnusableModelError(
            f"The adapter {source!r:.300} is neither a folder nor a Hub id (owner/name); name the"
            f" folder that holds {layout.ADAPTER_CONFIG}."
        )
    try:
        snapshot = sources.fetch(source, revision, lambda at: _check(source, at), layout.ADAPTER)
    except sources.UnknownSourceError as error:
        raise UnusableModelError(f"The adapter {error}") from error
    if not set(snapshot.weights) & set(layout.ADAPTER_WEIGHTS):
        raise UnusableModelError(
            f"The adapter {source} has no {' or '.join(layout.ADAPTER_WEIGHTS)}; copy all of it."
        )
    trained_by_llava = is_original(layout.optional_json(snapshot.folder / layout.CONFIG))
    if trained_by_llava and layout.LLAVA_EXTRAS not in snapshot.weights:
        raise UnusableModelError(
            f"The adapter {source} lacks {layout.LLAVA_EXTRAS}, in which LLaVA's trainer saves the"
            " tuned projector; copy that into its folder."
        )
    return snapshot


def read_config(folder: Path) -> dict[str, Any]:
    return layout.read_json(folder / layout.ADAPTER_CONFIG)


def base_of(adapter: Snapshot) -> tuple[str, str | None]:
    """The source and the revision that it was trained on."""
    config = read_config(adapter.folder)
    named, revision = config.get("base_model_name_or_path"), config.get("revision")
    problem = "names no base model"
    if isinstance(named, str) and named:
        for path in (str(adapter.folder / named), named):
            if folder := sources.local_folder(path):
                return str(folder), None
        # A trainer often records where its own machine had cached the base.
        if cached := _CACHED_REPO.search(named):
            named = "/".join(cached.groups())
        if sources.is_hub_id(named):
            return named, revision if isinstance(revision, str) else None
        problem = f"was trained on {named!r:.300}, which is not here"
    raise UnusableModelError(f"The adapter {title(adapter)} {problem}; {NAME_THE_BASE}.")


def title(adapter: Snapshot) -> str:
    return adapter.repo or str(adapter.folder)


def notes(name: str, model: Snapshot) -> tuple[str, ...]:
    """Another base of the same shape takes an adapter without any error."""
    if model.adapter is None:
        if any((model.folder / file).is_file() for file in layout.ADAPTER_WEIGHTS):
            return (f"{name} also holds an adapter, which is left out; --adapter applies it.",)
        return ()
    with suppress(ModelError):
        trained_on, _ = base_of(model.adapter)
        repo = model.repo or trained_on  # a folder may be a copy of any model
        if sources.is_hub_id(trained_on) and trained_on.casefold() != repo.casefold():
            return (f"The adapter of {name} was trained on {trained_on}, not {repo}.",)
    return ()


def identity(adapter: Snapshot) -> str:
    """Changes when it is trained again, and not when it is moved or its download finishes."""
    if adapter.repo:
        return f"{adapter.repo}@{adapter.folder.name}"
    own = (name for part in layout.PROCESSOR_PARTS.values() for name in part)
    names = (layout.ADAPTER_CONFIG, layout.CONFIG, *adapter.weights, *own)
    digest = hashlib.sha256()
    try:
        for path in filter(Path.is_file, (adapter.folder / name for name in names)):
            facts = path.stat()
            digest.update(_digest(path, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
    except OSError as error:
        raise UnusableModelError(f"{error.filename} cannot be read: {error.strerror}.") from error
    return digest.hexdigest()


def highest_added_token(folder: Path) -> int:
    """Of the tokenizer saved in a folder; -1 if there is none."""
    tokenizer = layout.optional_json(folder / "tokenizer.json")
    ids = [token["id"] for token in tokenizer.get("added_tokens", ())]
    return max([-1, *ids, *layout.optional_json(folder / "added_tokens.json").values()])


@lru_cache(maxsize=256)
def _digest(path: Path, *_version: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _check(source: str, folder: Path) -> None:
    if not (folder / layout.ADAPTER_CONFIG).is_file():
        advice = "name the folder that peft saved."
        if inner := sorted(folder.glob(f"*/{layout.ADAPTER_CONFIG}")):
            advice = f"did you mean {inner[-1].parent}?"
        elif (folder / layout.CONFIG).is_file():
            advice = "if it is a whole model, give it as --model."
        raise UnusableModelError(f"The adapter {source} has no {layout.ADAPTER_CONFIG}; {advice}")
    config = read_config(folder)
    if (kind := config.get("peft_type")) != "LORA":
        problem = f"is of type {kind!r:.40}, and only LoRA is supported"
    elif option := next(filter(config.get, _UNSUPPORTED_OPTIONS), None):
        problem = f"uses {option}, which is not supported"
    elif (start := str(config.get("init_lora_weights"))).startswith(_UNREPEATABLE_STARTS):
        problem = f"needs base weights that init_lora_weights {start:.40} had changed"
    else:
        return
    raise UnusableModelError(f"The adapter {source} {problem}; {MERGE_IT_YOURSELF}.")
