"""How the owners of requests share one model's queue. Free of torch."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from vlm_demo.core.errors import BusyError
from vlm_demo.core.limits import Limits

if TYPE_CHECKING:
    from vlm_demo.backends.jobs import Job

_ONE_ACTION = 8  # more requests than Reason's chains or Compare's models make at once


def owners_share(limits: Limits) -> int:
    """A quarter of the queue, or enough for one action, but never its last place."""
    wanted = max(limits.waiting_requests // 4, limits.samples, _ONE_ACTION)
    return max(1, min(wanted, limits.waiting_requests - 1))


def check_room(job: Job, waiting: list[Job], most: int, share: int) -> None:
    """`waiting` is the queue as it would be with this job."""
    check_places(job.name, job.owner, [other.owner for other in waiting], most, share)


def check_places(name: str, owner: str, owners: list[str], most: int, share: int) -> None:
    """`owners` hold the places in the queue, as it would be with one more for `owner`."""
    if len(owners) > most:
        raise BusyError(
            f"{name} has reached its limit of {most} waiting requests; try again in a moment."
        )
    if owner and owners.count(owner) > share:
        raise BusyError(
            f"You have reached your limit of {share} waiting requests for {name};"
            " try again when one has finished."
        )


class Turns:
    """Owners stand in a line, and whoever starts a job goes to the back of it."""

    def __init__(self) -> None:
        self._back = 0

    def place(self, job: Job, jobs: list[Job]) -> None:
        """A newcomer stands just ahead of whoever was served last."""
        own = (other.turn for other in jobs if other.owner == job.owner and not other.background)
        job.turn = next(own, self._back - 1)

    def start(self, job: Job, jobs: list[Job]) -> None:
        job.started = True
        self._back += 2
        for other in jobs:
            if other.owner == job.owner:
                other.turn = self._back


def in_turn(jobs: list[Job]) -> list[Job]:
    """Those that have started, then each owner's first, then each owner's second, and so on."""
    real = [job for job in jobs if not job.background]
    rounds: Counter[str] = Counter()
    places = {}
    for job in real:
        started = job.started  # read once, as readers ask without the worker's lock
        rounds[job.owner] += not started
        places[job] = (0 if started else rounds[job.owner], job.turn)
    return sorted(real, key=places.__getitem__)
