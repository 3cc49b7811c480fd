"""How a model would be loaded on this machine, and in how much memory."""

import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from vlm_demo.backends import IMPORTING
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.local.machine.forecast import plain_cpu
from vlm_demo.backends.local.machine.hardware import (
    GB,
    SDPA,
    Choice,
    Hardware,
    choose_dtype,
    choose_engine,
    free_cpu_memory,
)
from vlm_demo.backends.local.machine.placement import (
    Bytes,
    Footprint,
    Placement,
    best_placements,
    placements,
    size_text,
    within_budget,
)
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import InputError, ModelError, VlmDemoError
from vlm_demo.core.imports import lasting
from vlm_demo.core.settings import QuantizeName, Settings, on_zero_gpu


@dataclass(frozen=True)
class Setup:
    hardware: Hardware
    dtype: Choice
    attention: Choice
    engine: Choice
    quantize: QuantizeName

    @property
    def rounds(self) -> bool:
        """Whether the engine is to run in 8 bits. With `auto`, only if that passes the probe."""
        return self.quantize != "none" and self.engine.value == "fast"

    @property
    def planned_quantize(self) -> QuantizeName:
        return "int8" if self.rounds else self.quantize_at_load

    @property
    def quantize_at_load(self) -> QuantizeName:
        """On a CPU the engine rounds the weights, once they are loaded in full."""
        return self.quantize if self.hardware.is_gpu else "none"


def parameters_of(entry: ModelEntry, snapshot: Snapshot | None) -> float | None:
    """From its files if they are here, or else from the catalog."""
    with suppress(ModelError):
        if snapshot:
            return snapshot.parameters()
    return entry.billion_parameters and entry.billion_parameters * 1e9


class LoadPlanner:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._settings = settings
        self._detecting = threading.Lock()
        self._detected: Setup | None = None

    @property
    def usual(self) -> Setup:
        """For a model with no quantisation of its own. May import torch."""
        return self._detected or self._forecast or self.detect()

    @cached_property
    def _forecast(self) -> Setup | None:
        """Lets the page describe the models before torch is imported."""
        if "torch" in sys.modules or not (hardware := plain_cpu(self._settings.device)):
            return None
        dtype = choose_dtype(hardware, self._settings.dtype)
        return self._setup(hardware, dtype, Choice(SDPA), self._settings.quantize)

    def detect(self) -> Setup:
        """Asks torch, whose word holds from then on. It must come before any load."""
        with self._detecting:
            if self._detected is None:
                with IMPORTING, lasting():
                    from vlm_demo.backends.local.machine import devices

                hardware = devices.detect_hardware(self._settings.device)
                dtype = choose_dtype(hardware, self._settings.dtype)
                attention = devices.choose_attention(hardware, dtype.value)
                self._detected = self._setup(hardware, dtype, attention, self._settings.quantize)
            return self._detected

    def setup_for(self, entry: ModelEntry) -> Setup:
        usual = self.usual
        # Asking for none overrules an entry, as `parity` and `bench` do for their yardsticks.
        if self._settings.quantize == "none" or entry.quantize in (None, usual.quantize):
            return usual
        try:
            return self._setup(usual.hardware, usual.dtype, usual.attention, entry.quantize)
        except VlmDemoError as error:
            raise InputError(
                f'{entry.name} has quantize = "{entry.quantize}" in the catalog, but {error}'
            ) from error

    def capacity(self) -> Bytes:
        hardware = self.usual.hardware  # first, as it imports torch under the lock
        if self._detected is None:
            return within_budget({"cpu": free_cpu_memory()}, self._settings.memory_gb)
        from vlm_demo.backends.local.machine import devices

        return within_budget(devices.measure_capacity(hardware), self._settings.memory_gb)

    def footprint(self, parameters: float, setup: Setup, capacity: Bytes) -> Footprint:
        bare = Footprint.estimate(parameters, setup.dtype.value, setup.quantize_at_load)
        return bare.with_cache(int(self._settings.cache_mb * 1e6), capacity)

    def fitting(self) -> list[ModelEntry]:
        """The catalog's local models that fit, largest first."""
        capacity, found = self.capacity(), []
        for entry in sorted(self._catalog.entries, key=lambda e: -(e.billion_parameters or 0)):
            if not entry.server and (parameters := parameters_of(entry, None)):
                with suppress(InputError):  # a quantisation that this machine cannot give
                    need = self.footprint(parameters, self.setup_for(entry), capacity)
                    found += [entry] if placements(need, capacity) else []
        return found

    def options(
        self, name: str, parameters: float, setup: Setup, capacity: Bytes
    ) -> list[Placement]:
        """Where the model can go. Refuses one that is too big."""
        footprint = self.footprint(parameters, setup, capacity)
        if options := best_placements(footprint, capacity):
            graphs = setup.hardware.device == "cuda" and setup.engine.value == "fast"
            roomy = [each.with_batch(capacity) for each in options if graphs and not on_zero_gpu()]
            # The first that evicts the fewest models is taken, so the graphs evict none.
            return [*roomy, *options]
        free = sum(capacity.values())
        budget = self._settings.memory_gb
        capped = budget is not None and free >= int(budget * GB)
        where = "allowed by VLM_DEMO_MEMORY_GB" if capped else f"free on the {setup.hardware.title}"
        smaller = next((entry.name for entry in self.fitting() if entry.name != name), None)
        advice = f"try {smaller}" if smaller else "it needs more memory"
        raise ModelError(
            f"{name} is too big: it needs about {size_text(footprint.total)} of memory in"
            f" {setup.dtype.value}, with {size_text(free)} {where}; {advice}."
        )

    def _setup(
        self, hardware: Hardware, dtype: Choice, attention: Choice, quantize: QuantizeName
    ) -> Setup:
        if quantize == "auto" and (hardware.is_gpu or self._settings.dtype != "auto"):
            quantize = "none"
        engine = choose_engine(hardware, self._settings.engine, quantize)
        setup = Setup(hardware, dtype, attention, engine, quantize)
        if setup.quantize_at_load != "none":
            from vlm_demo.backends.local.machine import devices

            devices.require_bitsandbytes(quantize)
        return setup
