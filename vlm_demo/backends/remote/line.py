"""The requests that wait for one server, and those that it is answering."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from vlm_demo.backends.fairness import check_places, owners_share
from vlm_demo.core.errors import ModelError
from vlm_demo.core.limits import Limits


@dataclass(eq=False)
class Place:
    owner: str
    work: Callable[[], None]  # never raises, and returns soon after `cancelled` is set
    cancelled: threading.Event = field(default_factory=threading.Event)


class Line:
    """Each running request has a thread. The owner with the fewest of them goes next."""

    def __init__(self, host: str, concurrency: int, limits: Limits) -> None:
        self._host = host
        self._concurrency = concurrency
        self._limits = limits
        self._lock = threading.Lock()
        self._waiting: list[Place] = []
        self._running: list[Place] = []
        self._closed = False

    def join(self, place: Place) -> None:
        with self._lock:
            if self._closed:
                raise ModelError(f"The connection to {self._host} has been shut down.")
            self._advance()
            self._check_room(place.owner)
            self._waiting.append(place)
            self._advance()

    def ahead_of(self, place: Place) -> int | None:
        """How many came earlier and still wait; None once it has its turn."""
        with self._lock:
            return self._waiting.index(place) if place in self._waiting else None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for place in (*self._waiting, *self._running):
                place.cancelled.set()

    def _check_room(self, owner: str) -> None:
        owners = [owner, *(place.owner for place in self._waiting)]
        most, share = self._limits.waiting_requests, owners_share(self._limits)
        check_places(self._host, owner, owners, most, share)

    def _advance(self) -> None:
        self._waiting = [place for place in self._waiting if not place.cancelled.is_set()]
        while self._waiting and len(self._running) < self._concurrency:
            held = Counter(place.owner for place in self._running)
            place = min(self._waiting, key=lambda place: held[place.owner])
            self._waiting.remove(place)
            self._running.append(place)
            threading.Thread(
                target=self._run, args=(place,), name="vlm-demo-server", daemon=True
            ).start()

    def _run(self, place: Place) -> None:
        try:
            place.work()
        finally:
            with self._lock:
                self._running.remove(place)
                # Its owner's other requests go to the back, so that owners alternate.
                self._waiting.sort(key=lambda other: other.owner == place.owner)
                self._advance()
