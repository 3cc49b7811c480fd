"""What a model's name stands for, once `--adapter` and the bases of fine-tunes are counted."""

from contextlib import suppress

from vlm_demo.backends.checkpoints import adapters, downloads
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.settings import Settings

_BASE = " (base)"


class Lineup:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._adapter = settings.adapter
        self.first = settings.model[0] if settings.model else None
        if self._adapter and (settings.server or catalog.resolve(self.first or "").server):
            raise InputError(
                "--adapter cannot change a model on a server; load the adapter there, and give"
                " the name that it is served under as --model."
            )

    def resolve(self, name: str) -> ModelEntry:
        """Never touches the network, and never raises."""
        if tuned := self._fine_tune_behind(name):
            with suppress(ModelError):
                if base := self._base(name, tuned, adapters.find(tuned.source, tuned.revision)):
                    return base
        return self._entry(name)

    def fetch(self, name: str) -> tuple[ModelEntry, Snapshot]:
        """With everything but its weights on disk."""
        entry = self._entry(name)
        if tuned := self._fine_tune_behind(name):
            own = None if _names_its_base(tuned) else adapters.fetch(tuned.source, tuned.revision)
            entry = self._base(name, tuned, own) or entry
        return entry, downloads.fetch_description(entry, self._catalog)

    def base_name(self, name: str) -> str | None:
        """The name of the same model without its adapter, if it is known to have one."""
        entry = self._entry(name)
        if entry.server or not (entry.adapter or adapters.find_alone(entry.source, entry.revision)):
            return None
        return name + _BASE

    def adapter_identity(self, name: str) -> str:
        """Of its files as they are now; empty without an adapter."""
        adapter = self.adapter_of(name)
        return adapters.identity(adapter) if adapter else ""

    def adapter_of(self, name: str) -> Snapshot | None:
        """May fetch the small files of one that is on the Hub."""
        entry = self.resolve(name)
        if entry.server or self._fine_tune_behind(name):
            return None
        if entry.adapter and entry.adapter != entry.source:
            return adapters.fetch(entry.adapter)
        snapshot = downloads.find_on_disk(entry)
        built_in = entry.family and all(own.source != entry.source for own in self._catalog.added)
        if snapshot is None and not built_in:  # only its files can tell whether it is an adapter
            with suppress(ModelError):  # opening the model will say what is wrong
                _, snapshot = self.fetch(name)
        return snapshot.adapter if snapshot else None

    def _entry(self, name: str) -> ModelEntry:
        entry = self._catalog.resolve(name)
        if self._adapter and name == self.first:
            return entry.model_copy(update={"adapter": self._adapter})
        return entry

    def _fine_tune_behind(self, name: str) -> ModelEntry | None:
        tuned = name.removesuffix(_BASE)
        taken = any(entry.name.casefold() == name.casefold() for entry in self._catalog.added)
        return self._entry(tuned) if not taken and self.base_name(tuned) == name else None

    def _base(self, name: str, tuned: ModelEntry, own: Snapshot | None) -> ModelEntry | None:
        """`own` is the adapter, where that is the fine-tune's source."""
        if _names_its_base(tuned):
            source, revision = tuned.source, tuned.revision
        elif own:
            source, revision = adapters.base_of(own)
        else:
            return None
        # What the catalog says of a fine-tune is not true of its base, but both load alike.
        loading = {"revision": revision, "processor": tuned.processor, "quantize": tuned.quantize}
        described = self._catalog.describe(source)
        return described.model_copy(update={"name": name, **loading})


def _names_its_base(entry: ModelEntry) -> bool:
    if entry.adapter is None:
        return False
    if entry.adapter != entry.source:
        return True
    whole = downloads.find_on_disk(entry.model_copy(update={"adapter": None}))
    return whole is not None and whole.adapter is None  # one folder holds both
