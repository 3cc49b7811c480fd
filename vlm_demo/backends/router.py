"""Finds where each model runs. With only servers' models, torch is never imported."""

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.checkpoints.processor_files import find_processor
from vlm_demo.backends.contract import Backend, Host, ModelStatus, Stream
from vlm_demo.backends.local.load_planning import parameters_of
from vlm_demo.backends.local.machine.hardware import GB, Hardware
from vlm_demo.backends.local.machine.placement import Footprint, placements
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.backends.remote import RemoteModels
from vlm_demo.backends.zerogpu import ZeroGpuPool
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import InputError, UnusableModelError
from vlm_demo.core.settings import Settings, on_zero_gpu

_LOCAL_OPTIONS = ("quantize", "dtype", "engine", "device", "trust_remote_code")
_UNEXAMINED = Hardware("cpu", native_bfloat16=False)


class ModelRouter:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._settings = settings
        self.local = ModelPool(catalog, settings)
        self.zero_gpu = ZeroGpuPool(self.local, catalog, settings) if on_zero_gpu() else None
        self._remote = RemoteModels(catalog, settings.server, settings.limits)
        named = [*settings.model, *filter(None, [settings.summary_model])]
        self.all_remote = settings.server is not None or (
            bool(settings.model) and all(map(self.is_remote, named))
        )
        if self.all_remote:
            _refuse_local_options(settings)

    def is_remote(self, name: str) -> bool:
        return self._settings.server is not None or bool(self._catalog.resolve(name).server)

    def names(self) -> list[str]:
        """Every model on offer when the operator has named none."""
        if self._settings.server is None:
            return [entry.name for entry in self._catalog.entries]
        others = [entry.name for entry in self._catalog.added if entry.server]
        if names := [*self._remote.listed(), *others]:
            return names
        raise UnusableModelError("The server lists no models; check --server, or give --model.")

    def resolve(self, name: str) -> ModelEntry:
        """The catalog's entry, where a server's model has the host as its `server`."""
        return self._remote.entry(name) if self.is_remote(name) else self.local.lineup.resolve(name)

    def base_name(self, name: str) -> str | None:
        return None if self.is_remote(name) else self.local.lineup.base_name(name)

    def adapter_identity(self, name: str) -> str:
        return "" if self.is_remote(name) else self.local.lineup.adapter_identity(name)

    @property
    def hardware(self) -> Hardware:
        return _UNEXAMINED if self.all_remote else self.local.hardware

    def default_model(self) -> str:
        if self._settings.server is not None and not self._settings.model:
            return self.names()[0]
        return self.local.default_model()

    def status(self, name: str) -> ModelStatus:
        return self._host(name).status(name)

    def find(self, name: str) -> None:
        """Refuses a wrong name as `backend` would, without waiting for torch."""
        if self.is_remote(name):
            self._remote.backend(name)
        else:
            find_processor(*self.local.lineup.fetch(name))

    def backend(self, name: str) -> Backend:
        return self._host(name).backend(name)

    def load(self, name: str) -> Stream:
        return self._host(name).load(name)

    def billion_parameters(self, name: str) -> float | None:
        entry = self.resolve(name)
        # A server's model is not whatever lies on disk under its name.
        parameters = parameters_of(entry, None if entry.server else downloads.find_on_disk(entry))
        return parameters and parameters / 1e9

    def fit_together(self, first: str, second: str) -> bool:
        """A model of unknown size counts as fitting: the pool still makes it wait for room."""
        if self.is_remote(first) or self.is_remote(second):
            return True
        needs = {
            (s.entry.source, s.entry.revision, s.entry.adapter, s.quantize): s.memory_gb or 0
            for s in map(self.status, (first, second))
        }
        if len(needs) == 1:
            return True
        room = dict(self.local.capacity())
        for need_gb in sorted(needs.values(), reverse=True):
            options = placements(Footprint(int(need_gb * GB), 0), room)
            if not options:
                return False
            for device, claim in options[0].claims.items():
                room[device] -= claim
        return True

    def close(self) -> None:
        self._remote.close()
        self.local.close()

    def _host(self, name: str) -> Host:
        return self._remote if self.is_remote(name) else self.zero_gpu or self.local


def _refuse_local_options(settings: Settings) -> None:
    for name in _LOCAL_OPTIONS:
        if getattr(settings, name) not in ("none", Settings.model_fields[name].default):
            raise InputError(
                f"--{name.replace('_', '-')} (VLM_DEMO_{name.upper()}) is for local models and"
                " means nothing to a server; leave it out, and set it where the server is started."
            )
