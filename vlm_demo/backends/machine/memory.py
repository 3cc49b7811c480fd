"""Shares out memory between models, in the order in which they ask for it."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from vlm_demo.backends.machine.placement import Bytes, Placement, make_room
from vlm_demo.backends.progress import POLL_S, Abandoned, Progress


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
