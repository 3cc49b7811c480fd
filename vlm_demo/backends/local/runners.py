"""A loaded model with the engine that answers for it, and the choice between the two engines."""

from dataclasses import dataclass
from typing import Any, Protocol

from vlm_demo.backends.checkpoints.loading import Loaded, release_memory
from vlm_demo.backends.contract import EngineKind
from vlm_demo.backends.local import reference
from vlm_demo.backends.local.engine import support
from vlm_demo.backends.local.engine.kernels import choose_kernels
from vlm_demo.backends.local.engine.scheduler import Scheduler
from vlm_demo.backends.local.jobs import Job, Outcome
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import SDPA, Choice, Hardware, fall_back
from vlm_demo.backends.local.machine.placement import Placement
from vlm_demo.core.settings import Settings


class Runner(Protocol):
    """Called only on the model's thread. If `step` raises, all of its jobs have failed."""

    def has_room(self, job: Job) -> bool: ...

    def add(self, job: Job) -> None: ...

    def step(self) -> list[tuple[Job, Outcome]]:
        """Do some work, and give the jobs that have ended."""

    def close(self) -> None:
        """Forget every job."""


@dataclass(frozen=True)
class Hosted:
    runner: Runner
    engine: EngineKind
    device: str
    attention: Choice
    reads_ahead: bool  # whether a background request is of any use
    notes: tuple[str, ...]


class OneAtATime:
    """The reference path, where one step is a whole answer."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._job: Job | None = None

    def has_room(self, job: Job) -> bool:
        return self._job is None

    def add(self, job: Job) -> None:
        self._job = job

    def step(self) -> list[tuple[Job, Outcome]]:
        job, self._job = self._job, None
        assert job and job.request
        done = reference.generate(
            self._model, job.family, job.request, job.streamer, job.cancelled, job.constraint
        )
        return [(job, done)]

    def close(self) -> None:
        self._job = None


def host(
    name: str,
    loaded: Loaded,
    engine: Choice,
    placement: Placement,
    hardware: Hardware,
    settings: Settings,
) -> Hosted:
    """`engine` is the plan; only now can the layers and the generation config be checked."""
    model = loaded.model
    if engine.value == "fast" and (obstacle := support.model_obstacle(model)):
        engine = fall_back(name, obstacle, hardware, settings.quantize)
    notes = (*loaded.notes, *engine.notes)
    if engine.value != "fast":
        dtype = str(model.dtype).removeprefix("torch.")
        if loaded.attention.value == SDPA and devices.lacks_grouped_attention(hardware, dtype):
            devices.ungroup_attention(model)
        return Hosted(OneAtATime(model), "reference", loaded.device, loaded.attention, False, notes)
    int8 = settings.quantize == "int8"
    kernels = choose_kernels(hardware.device, model.dtype, hardware.native_bfloat16, int8)
    scheduler = Scheduler(model, kernels, placement.cache, placement.key_values)
    release_memory()
    return Hosted(scheduler, "fast", loaded.device, loaded.attention, placement.cache > 0, notes)
