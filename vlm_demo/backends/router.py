"""One pool for local models and those on servers. With only the latter, torch is never imported."""

from vlm_demo.backends.contract import Backend, Stream
from vlm_demo.backends.machine.hardware import Hardware
from vlm_demo.backends.pool import ModelPool, ModelStatus
from vlm_demo.backends.remote.models import RemoteModels
from vlm_demo.backends.sizes import ModelSizes
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import InputError, UnusableModelError
from vlm_demo.core.settings import Settings

_LOCAL_OPTIONS = ("quantize", "dtype", "engine", "device", "trust_remote_code")
_UNEXAMINED = Hardware("cpu", native_bfloat16=False)


class ModelRouter(ModelPool):
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        super().__init__(catalog, settings)
        self._catalog = catalog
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
        return self._remote.entry(name) if self.is_remote(name) else super().resolve(name)

    def base_name(self, name: str) -> str | None:
        return None if self.is_remote(name) else super().base_name(name)

    def adapter_identity(self, name: str) -> str:
        return "" if self.is_remote(name) else super().adapter_identity(name)

    @property
    def hardware(self) -> Hardware:
        return _UNEXAMINED if self.all_remote else super().hardware

    def default_model(self) -> str:
        if self._settings.server is not None and not self._settings.model:
            return self.names()[0]
        return super().default_model()

    def status(self, name: str) -> ModelStatus:
        """A server's model counts as loaded once the server has been reached."""
        if not self.is_remote(name):
            return super().status(name)
        entry, backend = self._remote.entry(name), self._remote.opened(name)
        return ModelStatus(
            entry=entry,
            downloaded=False,
            loaded=backend is not None,
            fits=None,
            memory_gb=None,
            device=entry.server or "",
            dtype="",
            attention="",
            notes=backend.notes if backend else (),
            engine="server",
        )

    def backend(self, name: str) -> Backend:
        return self._remote.backend(name) if self.is_remote(name) else super().backend(name)

    def load(self, name: str) -> Stream:
        return self._remote.backend(name).load() if self.is_remote(name) else super().load(name)

    def close(self) -> None:
        self._remote.close()
        super().close()


class RoutedSizes(ModelSizes):
    """A server's model takes no memory here, whatever lies on disk under its name."""

    pool: ModelRouter

    def billion_parameters(self, name: str) -> float | None:
        if self.pool.is_remote(name):
            return self.pool.resolve(name).billion_parameters
        return super().billion_parameters(name)

    def fit_together(self, first: str, second: str) -> bool:
        return any(map(self.pool.is_remote, (first, second))) or super().fit_together(first, second)


def _refuse_local_options(settings: Settings) -> None:
    for name in _LOCAL_OPTIONS:
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise InputError(
                f"--{name.replace('_', '-')} (VLM_DEMO_{name.upper()}) is for local models and"
                " means nothing to a server; leave it out, and set it where the server is started."
            )
