"""Gets a model's files onto the disk. Importing this loads neither torch nor transformers."""

import difflib
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from vlm_demo.backends.checkpoints import adapters, hub, layout, sources, transfer
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.checkpoints.processor_files import find_processor
from vlm_demo.backends.families import traits_of
from vlm_demo.backends.local.machine.hardware import GB
from vlm_demo.backends.local.machine.placement import size_text
from vlm_demo.backends.original_llava import tensor_names
from vlm_demo.backends.original_llava.recipe import Recipe, is_original, read_recipe
from vlm_demo.backends.original_llava.tower import fetch_tower, find_tower
from vlm_demo.backends.progress import Progress
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import ModelError, UnusableModelError


def find_on_disk(entry: ModelEntry) -> Snapshot | None:
    """Never touches the network, and never raises."""
    with suppress(ModelError, OSError, ValueError):
        snapshot = _find_with_adapter(entry)
        if snapshot and snapshot.weights and layout.read_json(snapshot.folder / layout.CONFIG):
            recipe = _original_recipe(entry.name, snapshot)
            if recipe is None:
                return snapshot
            if tower := find_tower(recipe, snapshot.config_folder):
                return (
                    snapshot if _stores_tower(snapshot) else replace(snapshot, tower=tower.snapshot)
                )
    return None


def _find_with_adapter(entry: ModelEntry) -> Snapshot | None:
    if entry.server:
        return None
    if entry.adapter in (None, entry.source) and (
        adapter := adapters.find_alone(entry.source, entry.revision)
    ):
        base = sources.find(*adapters.base_of(adapter))
    else:
        base = sources.find(entry.source, entry.revision)
        if not entry.adapter:
            return base
        adapter = adapters.find(entry.adapter)
    return replace(base, adapter=adapter) if base and adapter else None


def is_downloaded(entry: ModelEntry) -> bool:
    snapshot = find_on_disk(entry)
    return snapshot is not None and snapshot.is_complete()


def pull(entry: ModelEntry, report: Callable[[str], None], catalog: Catalog | None = None) -> Path:
    """Download all that the model needs to start offline. `catalog` supplies suggestions."""
    snapshot = fetch_description(entry, catalog or Catalog.load())
    find_processor(entry, snapshot)
    fetch_weights(snapshot, Progress(entry.name, report))
    return snapshot.folder


def fetch_description(entry: ModelEntry, catalog: Catalog) -> Snapshot:
    """Fetch everything but the weights, and refuse a model that could never load."""
    if entry.server:
        raise UnusableModelError(f"{entry.name} runs on a server, so it has no files to fetch.")
    try:
        snapshot = _fetch_with_adapter(entry)
    except sources.UnknownSourceError as error:
        raise UnusableModelError(f"{error} {_suggest(entry, catalog)}") from error
    except OSError as error:
        raise UnusableModelError(
            f"{entry.name} cannot be read: {error.strerror}; check its permissions."
        ) from error
    if snapshot.adapter and snapshot.adapter.repo is None:
        _check_folder(f"The adapter {snapshot.adapter.folder}", snapshot.adapter)
    return _with_tower(entry.name, snapshot)


def _fetch_with_adapter(entry: ModelEntry) -> Snapshot:
    """A source that is itself an adapter brings along the base that it names."""
    separate = entry.adapter not in (None, entry.source)
    if not adapters.find_alone(entry.source, entry.revision):
        with suppress(hub.OnlyAnAdapterError):
            adapter = adapters.fetch(entry.adapter) if entry.adapter else None
            return _fetch_whole(entry.name, entry.source, entry.revision, adapter)
    if separate:
        raise UnusableModelError(
            f"{entry.name} is itself an adapter, and a model takes only one; name its base instead."
        )
    adapter = adapters.fetch(entry.source, entry.revision)
    source, revision = adapters.base_of(adapter)
    try:
        return _fetch_whole(source, source, revision, adapter)
    except UnusableModelError as error:
        raise UnusableModelError(
            f"The base that the adapter {entry.name} names is unusable: {error} To use another,"
            f" {adapters.NAME_THE_BASE}."
        ) from error


def _fetch_whole(
    name: str, source: str, revision: str | None, adapter: Snapshot | None
) -> Snapshot:
    snapshot = sources.fetch(source, revision, partial(_check_config, name, adapter))
    if not snapshot.weights:
        raise UnusableModelError(
            f"{name} has no weights (model.safetensors, its shards or pytorch_model.bin);"
            " name a whole transformers checkpoint."
        )
    if snapshot.repo is None:
        _check_folder(name, snapshot)
    return replace(snapshot, adapter=adapter)


def fetch_weights(snapshot: Snapshot, progress: Progress) -> None:
    """Download the files that are missing or damaged; whole ones are kept."""
    if snapshot.adapter:
        named = replace(progress, name=f"the adapter of {progress.name}")
        _fetch_own_weights(snapshot.adapter, named)
    _fetch_own_weights(snapshot, progress)
    # Without an index, only the weights themselves say whether they include the tower.
    if snapshot.tower and (tower := _with_tower(progress.name, snapshot).tower):
        named = replace(progress, name=f"the vision tower of {progress.name}")
        if not tower.weights:
            raise UnusableModelError(
                f"Neither {progress.name} nor {tower.repo or tower.folder} holds the weights of its"
                " vision tower; set mm_vision_tower in its config.json to a whole checkpoint."
            )
        _fetch_own_weights(tower, named)


def _with_tower(name: str, snapshot: Snapshot) -> Snapshot:
    """Check an original-layout LLaVA as far as the files at hand allow, and find its tower."""
    recipe = _original_recipe(name, snapshot)
    if recipe is None:
        return snapshot
    tower = fetch_tower(recipe, snapshot.config_folder)
    names = layout.tensor_names(snapshot.folder, snapshot.weights)
    if names and snapshot.config_folder == snapshot.folder:  # or else the adapter completes them
        tensor_names.check_names(recipe, names)
    return replace(snapshot, tower=None if _stores_tower(snapshot) else tower.snapshot)


def _original_recipe(name: str, snapshot: Snapshot) -> Recipe | None:
    config = layout.read_json(snapshot.config_folder / layout.CONFIG)
    return read_recipe(config, name) if is_original(config) else None


def _stores_tower(snapshot: Snapshot) -> bool:
    return tensor_names.stores_tower(layout.tensor_names(snapshot.folder, snapshot.weights) or ())


def _fetch_own_weights(snapshot: Snapshot, progress: Progress) -> None:
    if snapshot.repo is None:
        _check_folder(progress.name, snapshot)
        return
    missing = snapshot.missing_weights()
    if not missing:
        return
    total = sum(snapshot.weights.values())
    needed = sum(snapshot.weights[name] for name in missing)
    _check_disk(progress.name, snapshot.folder, needed)
    last = ""

    def tick(received: int) -> None:
        nonlocal last
        progress.check()
        text = f"Downloading {progress.name}: {_share(total - needed + received, total)}"
        if text != last:
            progress.report(last := text)

    tick(0)
    try:
        transfer.download(snapshot.repo, snapshot.folder, missing, tick)
    except ModelError:
        hub.forget(snapshot.repo, snapshot.folder)  # the repository may have moved on
        raise
    if still := snapshot.missing_weights():
        raise ModelError(f"The download of {progress.name} left {still[0]} incomplete; try again.")


def _share(done: int, total: int) -> str:
    unit, name = (GB, "GB") if total >= GB / 2 else (1_000_000, "MB")
    digits = 1 if name == "GB" or total < 10 * unit else 0
    return f"{min(done, total) / unit:.{digits}f} of {total / unit:.{digits}f} {name}"


def _check_config(name: str, adapter: Snapshot | None, folder: Path) -> None:
    if not (folder / layout.CONFIG).is_file():
        raise _no_config(name, folder)
    described_in = layout.config_folder(folder, adapter.folder if adapter else None)
    traits_of(layout.read_json(described_in / layout.CONFIG), name)


def _no_config(name: str, folder: Path) -> UnusableModelError:
    advice = "name the folder that holds it and the weights."
    if inner := sorted(
        path for n in (layout.CONFIG, layout.ADAPTER_CONFIG) for path in folder.glob(f"*/{n}")
    ):
        advice = f"did you mean {inner[-1].parent}?"
    return UnusableModelError(f"The folder {name} has no config.json; {advice}")


def _check_folder(name: str, snapshot: Snapshot) -> None:
    for file in snapshot.missing_weights():
        fault = "is cut short or damaged" if (snapshot.folder / file).exists() else "is missing"
        raise UnusableModelError(
            f"{name} is incomplete: {file} {fault}; copy or download it again"
            " (in a git clone, run `git lfs pull`)."
        )


def _check_disk(name: str, folder: Path, needed: int) -> None:
    with suppress(OSError):  # the download itself will say what is wrong
        if (free := shutil.disk_usage(folder).free) < needed:
            raise ModelError(
                f"{name} needs {size_text(needed)} of disk space and only {size_text(free)} is"
                " free; free some, or set HF_HOME to a folder on a larger disk."
            )


def _suggest(entry: ModelEntry, catalog: Catalog) -> str:
    others = [known for known in catalog.entries if known.source != entry.source]
    names = {text.casefold(): known.name for known in others for text in (known.name, known.source)}
    typed = entry.source.casefold()
    close = [text for text in names if typed and text.startswith(typed)]
    close = close or difflib.get_close_matches(typed, names, cutoff=0.7)
    if not close:
        return "Run `vlm-demo models` for the list."
    return f"Did you mean {' or '.join(list(dict.fromkeys(names[text] for text in close))[:3])}?"
