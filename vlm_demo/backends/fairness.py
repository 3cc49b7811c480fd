"""How the owners of requests share the queue of one model or one server."""

from collections import Counter
from typing import Generic, TypeVar

from vlm_demo.backends.stream import Ticket
from vlm_demo.core.errors import BusyError, ModelError
from vlm_demo.core.limits import Limits

T = TypeVar("T", bound=Ticket)

_ONE_ACTION = 8  # more requests than Reason's chains or Compare's models make at once
MAX_BACKGROUND = 8  # beyond this, the oldest is cancelled


def owners_share(limits: Limits) -> int:
    """A quarter of the queue, or enough for one action, but never its last place."""
    wanted = max(limits.waiting_requests // 4, limits.samples, _ONE_ACTION)
    return max(1, min(wanted, limits.waiting_requests - 1))


class FairQueue(Generic[T]):
    """Owners stand in a line, and whoever starts a request goes to the back of it.

    Changes need the caller's lock. Reading needs none, as each change makes a new list.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tickets: list[T] = []
        self._back = 0
        self.closed = False

    @property
    def tickets(self) -> list[T]:
        """In order of arrival, less those that were cancelled before they started."""
        return [each for each in self._tickets if each.started or not each.cancelled.is_set()]

    def join(self, ticket: T, name: str) -> None:
        """`name` is what the line is for, as this user knows it."""
        if self.closed:
            raise ModelError(f"{name} has been shut down.")
        tickets = [*self.tickets, ticket]
        if ticket.background:
            wanted = [each for each in tickets if each.background and not each.cancelled.is_set()]
            for old in wanted[:-MAX_BACKGROUND]:
                old.cancelled.set()
        else:
            # A newcomer stands just ahead of whoever was served last.
            own = (each.turn for each in self.in_turn() if each.owner == ticket.owner)
            ticket.turn = next(own, self._back - 1)
            self._check_room(ticket.owner, [each.owner for each in _waiting(tickets)], name)
        self._tickets = tickets

    def start(self, ticket: T) -> None:
        ticket.started = True
        self._back += 2
        for other in self._tickets:
            if other.owner == ticket.owner:
                other.turn = self._back

    def leave(self, *gone: T) -> None:
        """Also forgets those that were cancelled while they waited."""
        self._tickets = [each for each in self.tickets if each not in gone]

    def close(self) -> None:
        self.closed = True
        for ticket in self._tickets:
            ticket.cancelled.set()

    def in_turn(self) -> list[T]:
        """Those that have started, then each owner's first, then each owner's second, and so on."""
        return _in_turn(self.tickets)

    def describe_wait(self, ticket: T) -> str:
        """Empty unless it waits for somebody else."""
        waiting = _waiting(self.tickets)
        if ticket not in waiting:
            return ""
        return f"Waiting: {ordinal(waiting.index(ticket) + 1)} in the queue"

    def _check_room(self, owner: str, owners: list[str], name: str) -> None:
        most, share = self._limits.waiting_requests, owners_share(self._limits)
        if len(owners) > most:
            raise BusyError(
                f"{name} has reached its limit of {most} waiting requests; try again in a moment."
            )
        if owner and owners.count(owner) > share:
            raise BusyError(
                f"You have reached your limit of {share} waiting requests for {name};"
                " try again when one has finished."
            )


def _in_turn(tickets: list[T]) -> list[T]:
    rounds: Counter[str] = Counter()
    places = {}
    for ticket in tickets:
        if not ticket.background:
            started = ticket.started  # read once, as readers hold no lock
            rounds[ticket.owner] += not started
            places[ticket] = (0 if started else rounds[ticket.owner], ticket.turn)
    return sorted(places, key=places.__getitem__)


def _waiting(tickets: list[T]) -> list[T]:
    """The first in line never waits for anybody."""
    return [ticket for ticket in _in_turn(tickets)[1:] if not ticket.started]


def ordinal(number: int) -> str:
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{'th' if 11 <= number % 100 <= 13 else suffix}"
