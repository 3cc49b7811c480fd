"""What a model's name stands for, once `--adapter` and the bases of fine-tunes are counted."""

from contextlib import suppress

from vlm_demo.backends.checkpoints import adapters, downloads, hub
from vlm_demo.core.catalog import Catalog, HubId, ModelEntry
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
        with suppress(ModelError, OSError):
            return self._resolve(name, online=False)
        return self._entry(name)

    def fetch(self, name: str) -> tuple[ModelEntry, hub.Snapshot]:
        """With everything but its weights on disk."""
        entry = self._resolve(name, online=True)
        return entry, downloads.fetch_description(entry, self._catalog)

    def base_name(self, name: str) -> str | None:
        """The name of the same model without its adapter, if it is known to have one."""
        entry = self._entry(name)
        own = None if entry.server else hub.find(entry.source, entry.revision)
        return name + _BASE if entry.adapter or (own and own.is_adapter) else None

    def is_typed(self, name: str) -> bool:
        """Whether a visitor chose it, and not the operator."""
        return isinstance(self._entry(self._fine_tune_behind(name) or name).source, HubId)

    def adapter_identity(self, name: str) -> str:
        """For the keys of stored answers: it changes with the adapter's files; "" without one.

        May fetch the small files of one that is on the Hub.
        """
        entry = self.resolve(name)
        if entry.server or self._fine_tune_behind(name):
            return ""
        if entry.adapter and entry.adapter != entry.source:
            return adapters.identity(adapters.fetch(entry.adapter))
        snapshot = downloads.find_on_disk(entry)
        built_in = entry.family and all(own.source != entry.source for own in self._catalog.added)
        if snapshot is None and not built_in:  # only its files can tell whether it is an adapter
            with suppress(ModelError):  # opening the model will say what is wrong
                _, snapshot = self.fetch(name)
        return adapters.identity(snapshot.adapter if snapshot else None)

    def _entry(self, name: str) -> ModelEntry:
        entry = self._catalog.resolve(name)
        if self._adapter and name == self.first:
            return entry.model_copy(update={"adapter": self._adapter})
        return entry

    def _fine_tune_behind(self, name: str) -> str | None:
        tuned = name.removesuffix(_BASE)
        is_base = tuned != name and name not in self._catalog and self.base_name(tuned)
        return tuned if is_base else None

    def _resolve(self, name: str, online: bool) -> ModelEntry:
        if (tuned_name := self._fine_tune_behind(name)) is None:
            return self._entry(name)
        tuned = self._entry(tuned_name)
        source, revision = tuned.source, tuned.revision
        if tuned.adapter in (None, source):
            own = hub.fetch(source, revision, online=online)
            if own.is_adapter:  # or else one folder holds both
                source, revision = adapters.base_of(own)
        # What the catalog says of a fine-tune is not true of its base, but both load alike.
        loading = {"revision": revision, "processor": tuned.processor, "quantize": tuned.quantize}
        return self._catalog.describe(source).model_copy(update={"name": name, **loading})
