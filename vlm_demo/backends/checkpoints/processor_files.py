"""Finds a processor for a checkpoint saved without one, as trainers often leave them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from vlm_demo.backends.checkpoints import hub, layout
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.checkpoints.layout import is_original
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import ModelError, UnusableModelError

HOW_TO_NAME = 'name the base model as processor = "owner/name" in a --catalog file'


@dataclass(frozen=True)
class ProcessorFiles:
    folder: Path
    lent: Mapping[str, Path] = field(default_factory=dict)  # the parts that lie in other folders
    notes: tuple[str, ...] = ()

    def origin(self, part: str) -> Path:
        return self.lent.get(part, self.folder)

    def paths(self) -> Iterator[Path]:
        yield self.folder / layout.CONFIG
        yield from self.folder.glob("*.py")
        for part, names in layout.PROCESSOR_PARTS.items():
            yield from filter(Path.is_file, (self.origin(part) / name for name in names))


def find_processor(entry: ModelEntry, snapshot: Snapshot) -> ProcessorFiles:
    """The processor that the entry names, else the checkpoint's own, completed by its base's."""
    if is_original(layout.read_json(snapshot.config_folder / layout.CONFIG)):
        return _own_tokenizer(entry, snapshot.folder)
    if entry.processor:
        return _named(entry.name, entry.processor, snapshot.folder)
    files = _completed(entry, snapshot.folder)
    tuned = _tuned_parts(snapshot.adapter.folder) if snapshot.adapter else {}
    return replace(files, lent={**files.lent, **tuned})


def _tuned_parts(adapter: Path) -> dict[str, Path]:
    """Pictures are prepared as for the base, so that the two are compared on the same pixels."""
    if is_original(layout.optional_json(adapter / layout.CONFIG)):
        return {}  # its tokenizer has no placeholder for pictures
    parts = [] if "tokenizer" in layout.missing_processor_parts(adapter) else ["tokenizer"]
    templates = (adapter / name for name in layout.PROCESSOR_PARTS["chat template"])
    # A trainer that saves only the tokenizer leaves a template that has no place for pictures.
    if any(path.is_file() and b"image" in path.read_bytes() for path in templates):
        parts.append("chat template")
    return dict.fromkeys(parts, adapter)


def _completed(entry: ModelEntry, folder: Path) -> ProcessorFiles:
    missing = layout.missing_processor_parts(folder)
    if not missing:
        return ProcessorFiles(folder)
    lacking = " or ".join(missing)
    unreachable = None
    # Those on disk first, so that a model that has run once starts offline.
    for base in sorted(_base_models(folder), key=lambda base: not hub.find(base)):
        try:
            lender = _fetch_lender(base, folder)
        except UnusableModelError:
            continue
        except ModelError as error:
            unreachable = unreachable or error
            continue
        if not set(missing) & set(layout.missing_processor_parts(lender)):
            note = f"{entry.name} has no {lacking}; using the processor of its base, {base}."
            return ProcessorFiles(folder, dict.fromkeys(missing, lender), (note,))
    if unreachable:
        raise ModelError(f"{entry.name} has no {lacking} and needs its base's: {unreachable}")
    raise UnusableModelError(
        f"{entry.name} has no {lacking} among its processor files, and names no base model that"
        f" has; {HOW_TO_NAME}."
    )


def _own_tokenizer(entry: ModelEntry, folder: Path) -> ProcessorFiles:
    """The model's placeholder id comes from the tokenizer, so that must lie with the weights."""
    problem = f"{entry.name} is LLaVA in its original layout, so it"
    if entry.processor:
        raise UnusableModelError(
            f"{problem} cannot use the processor of {entry.processor}; drop it from the catalog."
        )
    if "tokenizer" in layout.missing_processor_parts(folder):
        raise UnusableModelError(
            f"{problem} needs its own tokenizer; copy that from its language model into its folder."
        )
    return ProcessorFiles(folder)


def _named(name: str, source: str, folder: Path) -> ProcessorFiles:
    try:
        lender = _fetch_lender(source, folder)
    except UnusableModelError as error:
        raise UnusableModelError(f"The processor named for {name} is unusable: {error}") from error
    absent = layout.missing_processor_parts(lender)
    if nowhere := [part for part in layout.missing_processor_parts(folder) if part in absent]:
        raise UnusableModelError(
            f"Neither {name} nor its processor {source} has a {nowhere[0]} file; {HOW_TO_NAME}."
        )
    lent = {part: lender for part in layout.PROCESSOR_PARTS if part not in absent}
    return ProcessorFiles(folder, lent, (f"{name} uses the processor of {source}.",))


def _fetch_lender(source: str, borrower: Path) -> Path:
    wanted = layout.read_json(borrower / layout.CONFIG).get("model_type")

    def check(folder: Path) -> None:
        # A model card also names the language model and the vision tower as bases.
        kind = layout.optional_json(folder / layout.CONFIG).get("model_type", wanted)
        if kind != wanted:
            raise UnusableModelError(f"{source} is a {kind} model; name one of type {wanted}.")

    return hub.fetch(source, None, check).folder


def _base_models(folder: Path) -> list[str]:
    config = layout.read_json(folder / layout.CONFIG)
    named = [
        *(config.get(key) for key in ("_name_or_path", "name_or_path", "base_model_name_or_path")),
        layout.optional_json(folder / layout.ADAPTER_CONFIG).get("base_model_name_or_path"),
        *_card_bases(folder),
        layout.optional_json(folder / "tokenizer_config.json").get("name_or_path"),
    ]
    names = dict.fromkeys(name for name in named if isinstance(name, str) and name)
    return [hub.named_by(folder, name) for name in names]


def _card_bases(folder: Path) -> list[object]:
    from huggingface_hub.repocard import metadata_load

    with suppress(Exception):  # a card is optional, and often malformed
        bases = (metadata_load(folder / layout.MODEL_CARD) or {}).get("base_model")
        return bases if isinstance(bases, list) else [bases]
    return []
