"""Gets a model onto the disk, with its adapter and its vision tower. Free of torch."""

import difflib
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vlm_demo.backends.checkpoints import adapters, hub, layout
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.checkpoints.processor_files import find_processor
from vlm_demo.backends.families import traits_of
from vlm_demo.backends.local.machine.hardware import GB
from vlm_demo.backends.local.machine.placement import size_text
from vlm_demo.backends.original_llava.recipe import with_tower
from vlm_demo.backends.progress import Progress
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import ModelError, UnusableModelError


def find_on_disk(entry: ModelEntry) -> Snapshot | None:
    """Never touches the network, and never raises."""
    with suppress(ModelError, OSError):
        return _gather(entry, online=False)
    return None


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
    try:
        snapshot = _gather(entry, online=True)
    except hub.UnknownSourceError as error:
        raise UnusableModelError(f"{error} {_suggest(entry, catalog)}") from error
    except OSError as error:
        raise UnusableModelError(
            f"{entry.name} cannot be read: {error.strerror}; check its permissions."
        ) from error
    for part in (snapshot, snapshot.adapter):
        if part and part.repo is None:
            _check_folder(part)
    return snapshot


def _gather(entry: ModelEntry, online: bool) -> Snapshot:
    """A source that is itself an adapter brings along the base that it names."""
    if entry.server:
        raise UnusableModelError(f"{entry.name} runs on a server, so it has no files to fetch.")
    adapter = None
    if entry.adapter and entry.adapter != entry.source:
        adapter = adapters.fetch(entry.adapter, online=online)

    def check(folder: Path) -> None:
        if not (folder / layout.CONFIG).is_file():
            raise hub.no_config(folder, is_adapter=False)
        described_in = layout.config_folder(folder, adapter.folder if adapter else None)
        traits_of(layout.read_json(described_in / layout.CONFIG), entry.name)

    snapshot = hub.fetch(entry.source, entry.revision, check, online=online)
    if snapshot.is_adapter and adapter:
        raise UnusableModelError(
            f"{entry.name} is itself an adapter, and a model takes only one; name its base instead."
        )
    if snapshot.is_adapter or entry.adapter == entry.source:
        adapter = adapters.fetch(entry.source, entry.revision, online)
    if snapshot.is_adapter and adapter:
        base = adapters.base_of(adapter)
        try:
            snapshot = hub.fetch(*base, check, online=online)
        except UnusableModelError as error:
            raise UnusableModelError(
                f"The base that the adapter {entry.name} names is unusable: {error} To use another,"
                f" {adapters.NAME_THE_BASE}."
            ) from error
    if snapshot.is_adapter or not snapshot.weights:
        raise UnusableModelError(
            f"{snapshot.title} has no weights (model.safetensors, its shards or pytorch_model.bin);"
            " name a whole transformers checkpoint."
        )
    return with_tower(replace(snapshot, adapter=adapter), entry.name, online)


def fetch_weights(snapshot: Snapshot, progress: Progress) -> None:
    """Download the files that are missing or damaged; whole ones are kept."""
    name = progress.name
    check_disk(name, snapshot)
    if snapshot.adapter:
        _fetch_part(snapshot.adapter, replace(progress, name=f"the adapter of {name}"))
    _fetch_part(snapshot, progress)
    # Without an index, only the weights themselves say whether they include the tower.
    if snapshot.tower and (tower := with_tower(snapshot, name).tower):
        if not tower.weights:
            raise UnusableModelError(
                f"Neither {name} nor {tower.title} holds the weights of its vision tower; set"
                " mm_vision_tower in its config.json to a whole checkpoint."
            )
        _fetch_part(tower, replace(progress, name=f"the vision tower of {name}"))


def check_disk(name: str, snapshot: Snapshot) -> None:
    remote = [part for part in snapshot.parts if part.repo]
    needed = sum(part.weights[file] for part in remote for file in part.missing_weights())
    with suppress(OSError):  # the download itself will say what is wrong
        if needed and (free := shutil.disk_usage(remote[0].folder).free) < needed:
            raise ModelError(
                f"{name} needs {size_text(needed)} of disk space and only {size_text(free)} is"
                " free; free some, or set HF_HOME to a folder on a larger disk."
            )


def _fetch_part(part: Snapshot, progress: Progress) -> None:
    if part.repo is None:
        _check_folder(part)
    if not (missing := part.missing_weights()):
        return
    total = sum(part.weights.values())
    kept = total - sum(part.weights[name] for name in missing)
    last = ""

    def tick(received: int) -> None:
        nonlocal last
        progress.check()
        text = f"Downloading {progress.name}: {_share(kept + received, total)}"
        if text != last:
            progress.report(last := text)

    tick(0)
    hub.download(part, missing, tick)
    if still := part.missing_weights():
        raise ModelError(f"The download of {progress.name} left {still[0]} incomplete; try again.")


def _share(done: int, total: int) -> str:
    unit, name = (GB, "GB") if total >= GB / 2 else (1_000_000, "MB")
    digits = 1 if name == "GB" or total < 10 * unit else 0
    return f"{min(done, total) / unit:.{digits}f} of {total / unit:.{digits}f} {name}"


def _check_folder(part: Snapshot) -> None:
    for file in part.missing_weights():
        fault = "is cut short or damaged" if (part.folder / file).exists() else "is missing"
        raise UnusableModelError(
            f"{part.title} is incomplete: {file} {fault}; copy or download it again"
            " (in a git clone, run `git lfs pull`)."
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
