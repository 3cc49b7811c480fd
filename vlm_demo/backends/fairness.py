"""How the owners of requests share one model's queue."""

from collections import Counter

from vlm_demo.backends.jobs import Job
from vlm_demo.core.errors import BusyError
from vlm_demo.core.limits import Limits

_ONE_ACTION = 8  # more requests than Reason's chains or Compare's models make at once


def owners_share(limits: Limits) -> int:
    """A quarter of the queue, or enough for one action, but never its last place."""
    wanted = max(limits.waiting_requests // 4, limits.samples, _ONE_ACTION)
    return max(1, min(wanted, limits.waiting_requests - 1))


def check_room(job: Job, waiting: list[Job], most: int, share: int) -> None:
    """`waiting` is the queue as it would be with this job."""
    if len(waiting) > most:
        raise BusyError(
            f"{job.name} has reached its limit of {most} waiting requests; try again in a moment."
        )
    if job.owner and sum(other.owner == job.owner for other in waiting) > share:
        raise BusyError(
            f"You have reached your limit of {share} waiting requests for {job.name};"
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
