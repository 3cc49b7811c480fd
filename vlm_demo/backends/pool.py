"""Loads, shares and frees models. Cheap to import: torch comes in with the first use."""

import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.checkpoints.processor_files import find_processor
from vlm_demo.backends.contract import Backend, EngineKind, Stream
from vlm_demo.backends.imports import IMPORTING
from vlm_demo.backends.machine.hardware import (
    GB,
    Choice,
    Hardware,
    choose_dtype,
    choose_engine,
    fall_back,
)
from vlm_demo.backends.machine.memory import MemoryLedger
from vlm_demo.backends.machine.placement import (
    Bytes,
    Footprint,
    Placement,
    best_placements,
    placements,
    size_text,
    within_budget,
)
from vlm_demo.backends.progress import Abandoned, Progress
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import ModelError
from vlm_demo.core.settings import QuantizeName, Settings

if TYPE_CHECKING:
    from vlm_demo.backends.families.base import Family
    from vlm_demo.backends.local import LocalBackend
    from vlm_demo.backends.runners import Hosted
    from vlm_demo.backends.worker import Worker

SMALL_DEFAULT = "smolvlm-500m"
GPU_DEFAULT_FAMILY = "Qwen2-VL"


@dataclass(frozen=True)
class ModelStatus:
    """The device and what follows it are those in use when loaded, and otherwise those planned."""

    entry: ModelEntry
    downloaded: bool
    loaded: bool
    fits: bool | None  # with room for three pages and no other model; None if its size is unknown
    memory_gb: float | None
    device: str
    dtype: str
    attention: str
    notes: tuple[str, ...]
    engine: EngineKind = "reference"
    quantize: QuantizeName = "none"


@dataclass(frozen=True)
class _Setup:
    hardware: Hardware
    dtype: Choice
    attention: Choice
    engine: Choice

    @property
    def kind(self) -> EngineKind:
        return "fast" if self.engine.value == "fast" else "reference"


class ModelPool:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._settings = settings
        self._memory = MemoryLedger(self._capacity)
        self._detecting = threading.Lock()
        self._detected: _Setup | None = None
        self._default: str | None = settings.model[0] if settings.model else None
        self._lock = threading.Lock()  # guards what follows, and is never held for long
        self._opening: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._backends: dict[str, LocalBackend] = {}
        self._workers: dict[Path, Worker] = {}
        self._closed = False

    @property
    def hardware(self) -> Hardware:
        return self._setup.hardware

    def default_model(self) -> str:
        """Decided once, so that it does not change with other programs' use of the GPU."""
        if self._default is None:
            roomy = self._fitting() if self.hardware.device == "cuda" else []
            names = (entry.name for entry in roomy if entry.family == GPU_DEFAULT_FAMILY)
            self._default = next(names, SMALL_DEFAULT)
        return self._default

    def status(self, name: str) -> ModelStatus:
        """Never touches the network, and never raises for a bad name."""
        entry, setup, capacity = self._catalog.resolve(name), self._setup, self._capacity()
        snapshot = downloads.find_on_disk(entry)
        footprint = self._footprint(entry, capacity, snapshot)
        options = best_placements(footprint, capacity) if footprint else []
        planned = options[0].device if options else setup.hardware.device
        worker = self._workers.get(snapshot.folder) if snapshot else None
        loaded = worker.loaded if worker else None
        attention = loaded.attention if loaded else setup.attention
        backend = self._backends.get(name)
        notes = (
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
            engine=loaded.engine if loaded else backend.spec.engine if backend else setup.kind,
            quantize=self._settings.quantize,
        )

    def backend(self, name: str) -> Backend:
        """The first call for a name fetches its config and processor, but never its weights."""
        return self._local(name)

    def load(self, name: str) -> Stream:
        """Opens the model as `backend` does, then loads it for as long as the stream is kept."""
        return self._local(name).load()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            workers = list(self._workers.values())
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.join()

    @property
    def _setup(self) -> _Setup:
        with self._detecting:
            if self._detected is None:
                with IMPORTING:
                    from vlm_demo.backends.machine import probe

                hardware = probe.detect_hardware(self._settings.device)
                dtype = choose_dtype(hardware, self._settings.dtype)
                attention = probe.choose_attention(hardware, dtype.value)
                engine = choose_engine(hardware, self._settings.engine, self._settings.quantize)
                if self._quantize_at_load(hardware) != "none":
                    probe.require_bitsandbytes(self._settings.quantize)
                self._detected = _Setup(hardware, dtype, attention, engine)
            return self._detected

    def _capacity(self) -> Bytes:
        hardware = self.hardware  # first, as it imports torch under the lock
        from vlm_demo.backends.machine import probe

        return within_budget(probe.measure_capacity(hardware), self._settings.memory_gb)

    def _footprint(
        self, entry: ModelEntry, capacity: Bytes, snapshot: Snapshot | None = None
    ) -> Footprint | None:
        parameters = (entry.billion_parameters or 0) * 1e9
        with suppress(ModelError):
            parameters = snapshot.parameters() if snapshot else parameters
        return self._estimate(parameters, self._setup.engine, capacity) if parameters else None

    def _estimate(self, parameters: float, engine: Choice, capacity: Bytes) -> Footprint:
        setup = self._setup
        rounding = self._quantize_at_load(setup.hardware)
        cache = int(self._settings.cache_mb * 1e6) if engine.value == "fast" else 0
        return Footprint.estimate(parameters, setup.dtype.value, rounding).with_cache(
            cache, capacity
        )

    def _quantize_at_load(self, hardware: Hardware) -> QuantizeName:
        """On a CPU the engine rounds the weights, once they are loaded in full."""
        return self._settings.quantize if hardware.is_gpu else "none"

    def _fitting(self) -> list[ModelEntry]:
        """The catalog's models that fit, largest first."""
        capacity = self._capacity()
        entries = sorted(self._catalog.entries, key=lambda e: -(e.billion_parameters or 0))
        return [
            e
            for e in entries
            if (need := self._footprint(e, capacity)) and placements(need, capacity)
        ]

    def _local(self, name: str) -> "LocalBackend":
        with self._lock:
            opening = self._opening.setdefault(name, threading.Lock())
        with opening:
            if name not in self._backends:
                self._backends[name] = self._open(self._catalog.resolve(name))
            return self._backends[name]

    def _open(self, entry: ModelEntry) -> "LocalBackend":
        snapshot = downloads.fetch_description(entry, self._catalog)
        files = find_processor(entry, snapshot.folder)
        setup = self._setup  # only now, so that a bad name is refused without waiting for torch
        with IMPORTING:
            from vlm_demo.backends.checkpoints.checkpoint import open_checkpoint
            from vlm_demo.backends.local import LocalBackend

            checkpoint = open_checkpoint(entry.name, snapshot, files, self._settings)
            engine = self._engine_for(entry.name, checkpoint.family, setup)
        worker = self._worker(entry.name, snapshot, engine)
        notes = (*setup.dtype.notes, *setup.attention.notes)
        limits, caches = self._settings.limits, self._settings.cache_mb > 0
        return LocalBackend(checkpoint, worker, setup.hardware, limits, engine, caches, notes)

    def _engine_for(self, name: str, family: "Family", setup: _Setup) -> Choice:
        from vlm_demo.backends.engine.support import config_obstacle

        if setup.kind == "fast" and (why := config_obstacle(family.config, family.context_tokens)):
            return fall_back(name, why, setup.hardware, self._settings.quantize)
        return setup.engine

    def _worker(self, name: str, snapshot: Snapshot, engine: Choice) -> "Worker":
        """One for each folder of weights, whatever names lead to it."""
        from vlm_demo.backends.worker import Worker

        with self._lock:
            if self._closed:
                raise ModelError(f"{name} cannot start, as its pool has been shut down.")
            if snapshot.folder not in self._workers:
                self._workers[snapshot.folder] = Worker(
                    partial(self._bring_in, snapshot, engine),
                    self._memory.release,
                    self._settings.limits.waiting_requests,
                )
            return self._workers[snapshot.folder]

    def _bring_in(
        self, snapshot: Snapshot, engine: Choice, worker: "Worker", progress: Progress
    ) -> "Hosted":
        """Runs on the worker's thread. An idle worker has only background requests."""
        from vlm_demo.backends import runners
        from vlm_demo.backends.checkpoints import loading

        if worker.idle and not snapshot.is_complete():
            raise Abandoned
        setup, settings = self._setup, self._settings
        options = partial(self._options, progress.name, snapshot.parameters(), engine)
        options(self._capacity())  # refuses a model that is too big before it is downloaded
        downloads.fetch_weights(snapshot, replace(progress, wanted=lambda: not worker.idle))
        placement = self._memory.claim(worker, options, progress)
        rounding = self._quantize_at_load(setup.hardware)
        plan = loading.LoadPlan(
            placement, setup.dtype.value, setup.attention, settings.trust_remote_code, rounding
        )
        loaded = loading.load_model(snapshot.folder, plan, progress)
        return runners.host(progress.name, loaded, engine, placement, setup.hardware, settings)

    def _options(
        self, name: str, parameters: float, engine: Choice, capacity: Bytes
    ) -> list[Placement]:
        footprint = self._estimate(parameters, engine, capacity)
        if options := best_placements(footprint, capacity):
            return options
        free = sum(capacity.values())
        budget = self._settings.memory_gb
        capped = budget is not None and free >= int(budget * GB)
        where = "allowed by VLM_DEMO_MEMORY_GB" if capped else f"free on the {self.hardware.title}"
        smaller = next((entry.name for entry in self._fitting() if entry.name != name), None)
        advice = f"try {smaller}" if smaller else "it needs more memory"
        raise ModelError(
            f"{name} is too big: it needs about {size_text(footprint.total)} of memory in"
            f" {self._setup.dtype.value}, with {size_text(free)} {where}; {advice}."
        )
