"""What a model needs of memory, where it can go, and the ledger that shares memory out."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from vlm_demo.backends.local.machine.hardware import GB
from vlm_demo.backends.progress import POLL_S, Abandoned, Progress

Bytes = Mapping[str, int]  # by device: "cpu", "mps", "cuda:0"

# Layers are not split between GPUs, so a spread model needs more than its size.
_SPREAD_SLACK = 1.15
_KEY_VALUES_SHARE = 0.15  # of the weights' size
_BATCH_SHARE = 1 / 6
_ROUNDED_WIDTH = {"int8": 1, "int4": 0.6}  # bytes for each parameter, with its share of the scales
_UNROUNDED_PARAMETERS = 1.8e9  # the vision tower and the embeddings of a large model


@dataclass(frozen=True)
class Footprint:
    weights: int
    working: int  # activations and the key/value cache
    cache: int = 0  # what is kept between requests

    @classmethod
    def estimate(cls, parameters: float, dtype: str, quantize: str = "none") -> "Footprint":
        """With room for three pages; a rule of thumb, as only the size is known in advance.

        `quantize` is for weights that are rounded as they load, and so never take their full size.
        """
        width = 4 if dtype == "float32" else 2
        weights = parameters * width
        # Vision towers are of much the same size in all but the smallest models.
        vision = min(2 * weights, width * GB / 2)
        rounded = parameters - min(parameters / 2, _UNROUNDED_PARAMETERS)
        saved = rounded * (width - _ROUNDED_WIDTH.get(quantize, width))
        return cls(int(weights - saved), int(vision + _KEY_VALUES_SHARE * weights))

    @property
    def total(self) -> int:
        return self.weights + self.working + self.cache

    @property
    def for_one_page(self) -> "Footprint":
        return Footprint(self.weights, self.working // 3)

    def with_cache(self, wanted: int, capacity: Bytes) -> "Footprint":
        """The cache shrinks to what is left, so it is never why a model is spread or refused."""
        left = max(capacity.values()) - self.weights - self.working
        if left < 0:  # each of the devices that it is spread over keeps room for it
            spare = sum(capacity.values()) - math.ceil(self.weights * _SPREAD_SLACK)
            left = spare // len(capacity) - self.working
        return replace(self, cache=max(0, min(wanted, left)))


@dataclass(frozen=True)
class Placement:
    weights: Bytes  # the most that each device takes
    working: int  # kept spare on each
    cache: int = 0
    batch: int = 0  # on CUDA, for the fast engine's batches and its graphs' buffer

    def with_batch(self, capacity: Bytes) -> "Placement":
        """A small share of what is left, so that it seldom keeps another model out."""
        left = min(capacity[device] - size for device, size in self.claims.items())
        return replace(self, batch=min(sum(self.weights.values()), int(left * _BATCH_SHARE)))

    @property
    def key_values(self) -> int:
        """The part of `working` that is for the sequences being answered."""
        return min(self.working, int(_KEY_VALUES_SHARE * sum(self.weights.values())))

    @property
    def claims(self) -> Bytes:
        beside = self.working + self.cache + self.batch
        return {device: size + beside for device, size in self.weights.items()}

    @property
    def device(self) -> str:
        return ", ".join(sorted(self.weights))


def within_budget(capacity: Bytes, budget_gb: float | None) -> Bytes:
    """Cap the devices' sum, keeping as much as possible on one of them."""
    if budget_gb is None:
        return capacity
    left, capped = int(budget_gb * GB), {}
    for device in _roomiest_first(capacity):
        capped[device] = min(left, capacity[device])
        left -= capped[device]
    return capped


def placements(footprint: Footprint, capacity: Bytes) -> list[Placement]:
    """Each device that can hold the model alone; failing that, the fewest that can together."""
    devices = _roomiest_first(capacity)
    if alone := [device for device in devices if capacity[device] >= footprint.total]:
        return [
            Placement({d: footprint.weights}, footprint.working, footprint.cache) for d in alone
        ]
    wanted = footprint.weights * _SPREAD_SLACK
    spare: dict[str, int] = {}
    for device in devices:
        spare[device] = max(0, capacity[device] - footprint.working - footprint.cache)
        if (total := sum(spare.values())) >= wanted:
            shares = {name: int(wanted * size / total) for name, size in spare.items()}
            return [Placement(shares, footprint.working, footprint.cache)]
    return []


def best_placements(footprint: Footprint, capacity: Bytes) -> list[Placement]:
    """With room for three pages if there can be; a model with room for one is still of use."""
    return placements(footprint, capacity) or placements(footprint.for_one_page, capacity)


def make_room(
    options: Sequence[Placement], capacity: Bytes, residents: Sequence[Placement]
) -> tuple[Placement, list[int]]:
    """Pick an option, and the residents to free for it. They are listed most expendable first."""
    plans = [(option, _must_leave(option, capacity, residents)) for option in options]
    return min(plans, key=lambda plan: plan[1][::-1])


def _must_leave(option: Placement, capacity: Bytes, residents: Sequence[Placement]) -> list[int]:
    room = {device: capacity[device] - size for device, size in option.claims.items()}
    leaving = []
    for index in reversed(range(len(residents))):
        claims = residents[index].claims
        if all(claims.get(device, 0) <= left for device, left in room.items()):
            room = {device: left - claims.get(device, 0) for device, left in room.items()}
        else:
            leaving.append(index)
    return leaving[::-1]


def _roomiest_first(capacity: Bytes) -> list[str]:
    return sorted(capacity, key=lambda device: -capacity[device])


def size_text(size: float) -> str:
    return f"{size / GB:.1f} GB" if size >= GB / 10 else f"{size / 1e6:.1f} MB"


class Resident(Protocol):
    @property
    def idle(self) -> bool: ...

    @property
    def last_used(self) -> float: ...

    def vacate(self, asked_at: float | None) -> None:
        """Unload after answering the requests made before `asked_at`. None withdraws this."""


class MemoryLedger:
    """A model claims memory before it loads, and releases it once its tensors are gone.

    Nobody waits while holding a claim, and every holder's earlier requests end, so there is
    neither deadlock nor starvation.
    """

    def __init__(self, capacity: Callable[[], Bytes]) -> None:
        self._capacity = capacity
        self._changed = threading.Condition()
        self._claims: dict[Resident, Placement] = {}
        self._line: list[Resident] = []

    def claim(
        self, claimant: Resident, options: Callable[[Bytes], list[Placement]], progress: Progress
    ) -> Placement:
        """Blocks until there is room. `options` raises if there never can be.

        An idle claimant loads ahead of need, so it takes only what is free and never waits.
        """
        asked_at = time.monotonic()
        with self._changed:
            self._line.append(claimant)
            try:
                while True:
                    progress.check()
                    modest, first = claimant.idle, self._line[0] is claimant
                    if first and (found := self._try(options, asked_at, modest)):
                        self._claims[claimant] = found
                        return found
                    if modest:
                        raise Abandoned
                    progress.report(f"Waiting for another model to free memory for {progress.name}")
                    self._changed.wait(POLL_S)
            finally:
                if self._line[0] is claimant:
                    self._ask_to_leave([], asked_at)
                self._line.remove(claimant)
                self._changed.notify_all()

    def release(self, resident: Resident) -> None:
        with self._changed:
            self._claims.pop(resident, None)
            resident.vacate(None)
            self._changed.notify_all()

    def _try(
        self, options: Callable[[Bytes], list[Placement]], asked_at: float, modest: bool
    ) -> Placement | None:
        capacity = self._capacity()
        residents = sorted(self._claims, key=lambda r: (not r.idle, r.last_used))
        held = [self._claims[resident] for resident in residents]
        placement, leaving = make_room(options(capacity), capacity, held)
        if not modest:
            self._ask_to_leave([residents[index] for index in leaving], asked_at)
        return None if leaving else placement

    def _ask_to_leave(self, leaving: list[Resident], asked_at: float) -> None:
        for resident in self._claims:
            resident.vacate(asked_at if resident in leaving else None)
