"""Loads, shares and frees models. Cheap to import: torch comes in with the first use."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from cachetools.func import ttl_cache

from vlm_demo.backends import IMPORTING
from vlm_demo.backends.checkpoints import adapters, downloads, layout
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.checkpoints.lineup import Lineup
from vlm_demo.backends.checkpoints.processor_files import find_processor
from vlm_demo.backends.contract import Backend, EngineKind, ModelStatus, Stream
from vlm_demo.backends.families import traits_named
from vlm_demo.backends.local.load_planning import LoadPlanner, Setup, parameters_of
from vlm_demo.backends.local.machine.hardware import GB, SDPA, Choice, Hardware
from vlm_demo.backends.local.machine.placement import (
    Bytes,
    MemoryLedger,
    Placement,
    best_placements,
    placements,
)
from vlm_demo.backends.progress import Abandoned, Progress
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.imports import lasting
from vlm_demo.core.settings import QuantizeName, Settings

if TYPE_CHECKING:
    from vlm_demo.backends.checkpoints.checkpoint import Checkpoint
    from vlm_demo.backends.local.backend import LocalBackend
    from vlm_demo.backends.local.runners import Hosted
    from vlm_demo.backends.local.worker import Worker

SMALL_DEFAULT = "smolvlm-500m"

# The checkpoint, its adapter, the adapter's identity, and their rounding.
_Weights = tuple[Path, Path | None, str, QuantizeName]


class _Opened(NamedTuple):
    backend: "LocalBackend"
    worker: "Worker"
    snapshot: Snapshot
    adapter_identity: str  # when it was opened


class ModelPool:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self.lineup = Lineup(catalog, settings)
        self._settings = settings
        self._planner = LoadPlanner(catalog, settings)
        self._memory = MemoryLedger(self._planner.capacity)
        self._recent_capacity = ttl_cache(ttl=1)(self.capacity)  # a picker asks for each model
        self._default = self.lineup.first
        self._imported = False
        self._lock = threading.Lock()  # guards what follows, and is never held for long
        self._opening: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._opened: dict[str, _Opened] = {}
        self._unopened: set[str] = set()  # the names whose latest opening failed
        self._workers: dict[_Weights, Worker] = {}
        self._rehearsed: set[Path] = set()
        self._closed = False

    @property
    def hardware(self) -> Hardware:
        return self._planner.usual.hardware

    def capacity(self) -> Bytes:
        return self._planner.capacity()

    def default_model(self) -> str:
        """Decided once, so that it does not change with other programs' use of the GPU."""
        if self._default is None:
            roomy = self._planner.fitting() if self.hardware.device == "cuda" else []
            names = (entry.name for entry in roomy if traits_named(entry.family).gpu_default)
            self._default = next(names, SMALL_DEFAULT)
        return self._default

    def status(self, name: str) -> ModelStatus:
        entry, setup = self.lineup.resolve(name), self._planner.usual
        capacity = self._recent_capacity()
        refusal: tuple[str, ...] = ()
        try:
            setup = self._planner.setup_for(entry)
        except InputError as error:
            refusal = (str(error),)
        snapshot = downloads.find_on_disk(entry)
        parameters = parameters_of(entry, snapshot)
        if snapshot and snapshot.repo and not entry.download_gb:
            size = sum(sum(part.weights.values()) for part in snapshot.parts)
            entry = entry.model_copy(update={"download_gb": size / GB})
        footprint = self._planner.footprint(parameters, setup, capacity) if parameters else None
        options = best_placements(footprint, capacity) if footprint else []
        planned = options[0].device if options else setup.hardware.device
        worker = self._workers.get(_weights(snapshot, setup)) if snapshot and not refusal else None
        loaded = worker.loaded if worker else None
        attention = loaded.attention if loaded else setup.attention
        backend = self._opened[name].backend if name in self._opened else None
        if backend and backend.spec.engine == "reference":  # its config rules the fast one out
            setup = replace(setup, engine=Choice("reference"))
        engine: EngineKind = "fast" if setup.engine.value == "fast" else "reference"
        notes = (
            *refusal,
            *(backend.spec.notes if backend else setup.dtype.notes),
            *attention.notes,
            *(loaded.notes if loaded else ()),
        )
        return ModelStatus(
            entry=entry,
            downloaded=snapshot is not None and snapshot.is_complete(),
            loaded=loaded is not None,
            fits=bool(placements(footprint, capacity)) if footprint else None,
            memory_gb=footprint.total / GB if footprint else None,
            device=loaded.device if loaded else planned,
            dtype=setup.dtype.value,
            attention=attention.value,
            notes=tuple(dict.fromkeys(notes)),
            engine=loaded.engine if loaded else engine,
            quantize=loaded.quantize if loaded else setup.planned_quantize,
            failed=name in self._unopened or bool(worker and worker.load_failed),
        )

    def backend(self, name: str) -> Backend:
        """The first call for a name fetches its config and processor, but never its weights.

        The backend keeps the adapter that is on disk now; a later call may give a newer one.
        """
        return self._local(name).backend

    def load(self, name: str) -> Stream:
        """Opens the model as `backend` does, then loads it for as long as the stream is kept."""
        return self._local(name).backend.load()

    def load_here(self, name: str) -> None:
        """On the caller's thread, into free memory. The model's own thread starts when asked."""
        opened, progress = self._local(name), Progress(name, lambda _: None)
        downloads.fetch_weights(opened.snapshot, progress)
        opened.worker.load_here(progress)

    def check(self, name: str) -> None:
        """Raise whatever would stop a model, as far as that shows without its weights."""
        snapshot = self._local(name).snapshot
        setup = self._planner.setup_for(self.lineup.resolve(name))
        self._planner.options(name, snapshot.parameters(), setup, self.capacity())
        downloads.check_disk(name, snapshot)

    def is_answering_on_cpu(self) -> bool:
        busy = (worker.loaded and not worker.idle for worker in list(self._workers.values()))
        return any(busy) and not self.hardware.is_gpu

    def typed_on_disk(self) -> list[str]:
        """The models that visitors have typed and downloaded since the start."""
        typed = filter(self.lineup.is_typed, list(self._opened))
        return [name for name in typed if self._opened[name].snapshot.is_complete()]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            workers = list(self._workers.values())
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.join()

    def _local(self, name: str) -> _Opened:
        with self._lock:
            opening = self._opening.setdefault(name, threading.Lock())
        with opening:
            opened = self._opened.get(name)
            if not opened or _is_retrained(opened.snapshot, opened.adapter_identity):
                try:
                    self._opened[name] = self._open(name)
                except Exception:
                    self._unopened.add(name)
                    raise
                self._unopened.discard(name)
            return self._opened[name]

    def _open(self, name: str) -> _Opened:
        entry, snapshot = self.lineup.fetch(name)
        files = find_processor(entry, snapshot)
        # Only now, so that a bad name is refused without waiting for torch.
        self._planner.detect()
        setup = self._planner.setup_for(entry)
        with IMPORTING, nullcontext() if self._imported else lasting():
            self._imported = True  # from here on, weights may be alive
            from vlm_demo.backends.checkpoints.checkpoint import open_checkpoint
            from vlm_demo.backends.local.backend import LocalBackend
            from vlm_demo.backends.local.runners import suited_to

            checkpoint = open_checkpoint(name, snapshot, files, self._settings_for(name))
            setup = suited_to(name, checkpoint.family, setup)
        worker = self._worker(checkpoint, setup)
        backend = LocalBackend(checkpoint, worker, setup, self._settings)
        return _Opened(backend, worker, snapshot, adapters.identity(snapshot.adapter))

    def _settings_for(self, name: str) -> Settings:
        """The operator's trust in a checkpoint's own code does not reach what a visitor types."""
        trusted = self._settings.trust_remote_code and not self.lineup.is_typed(name)
        return self._settings.model_copy(update={"trust_remote_code": trusted})

    def _worker(self, checkpoint: "Checkpoint", setup: Setup) -> "Worker":
        """One for each set of weights, whatever names lead to it. Each has caches of its own."""
        from vlm_demo.backends.local.worker import Worker

        with self._lock:
            if self._closed:
                raise ModelError(f"{checkpoint.name} cannot start, as its pool has been shut down.")
            if (weights := _weights(checkpoint.snapshot, setup)) not in self._workers:
                self._workers[weights] = Worker(
                    partial(self._bring_in, checkpoint, weights[2], setup),
                    self._memory.release,
                    self._settings.limits,
                )
            return self._workers[weights]

    def _bring_in(
        self,
        checkpoint: "Checkpoint",
        adapter: str,
        setup: Setup,
        worker: "Worker",
        progress: Progress,
    ) -> "Hosted":
        """Runs on the worker's thread. An idle worker has only background requests."""
        from vlm_demo.backends.checkpoints import loading
        from vlm_demo.backends.local import runners

        snapshot = checkpoint.snapshot
        if worker.idle and not snapshot.is_complete():
            raise Abandoned
        if _is_retrained(snapshot, adapter):
            raise ModelError(f"The adapter of {progress.name} has been saved anew; start again.")
        settings = self._settings_for(progress.name)
        options = partial(self._planner.options, progress.name, snapshot.parameters(), setup)
        options(self._planner.capacity())  # refuses a model that is too big before it is downloaded
        downloads.fetch_weights(snapshot, replace(progress, wanted=lambda: not worker.idle))
        if not (worker.idle or settings.trust_remote_code):
            self._rehearse(snapshot, setup, progress)
        placement = self._memory.claim(worker, options, progress)
        plan = loading.LoadPlan(
            placement,
            setup.dtype.value,
            setup.attention,
            settings.trust_remote_code,
            setup.quantize_at_load,
            snapshot.adapter,
            merge=not setup.rounds,
        )
        load = partial(loading.load_model, snapshot.folder, plan, progress)
        return runners.host(checkpoint, load, setup, placement, settings, progress)

    def _rehearse(self, snapshot: Snapshot, setup: Setup, progress: Progress) -> None:
        """Load onto the meta device, which takes no memory, so that no model leaves for one whose
        files are faulty. Adapters and packed weights need real tensors."""
        from vlm_demo.backends.checkpoints import loading

        crowded = any(worker.loaded for worker in list(self._workers.values()))
        packed = "quantization_config" in layout.read_json(snapshot.folder / layout.CONFIG)
        if crowded and not (snapshot.adapter or packed or snapshot.folder in self._rehearsed):
            plan = loading.LoadPlan(Placement({"meta": 0}, 0), setup.dtype.value, Choice(SDPA))
            loading.load_model(snapshot.folder, plan, replace(progress, report=lambda _: None))
            self._rehearsed.add(snapshot.folder)


def _weights(snapshot: Snapshot, setup: Setup) -> _Weights:
    adapter = snapshot.adapter.folder if snapshot.adapter else None
    return snapshot.folder, adapter, adapters.identity(snapshot.adapter), setup.quantize


def _is_retrained(snapshot: Snapshot, identity: str) -> bool:
    """Not while its trainer is still writing it, nor once it has been deleted."""
    adapter = snapshot.adapter
    return bool(adapter and adapter.is_complete() and adapters.identity(adapter) != identity)
