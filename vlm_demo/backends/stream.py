"""The one stream that every backend gives, the ticket that feeds it, and its stop strings."""

import queue
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from vlm_demo.backends.progress import POLL_S
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Done, Event, Status, Timings, Usage

_HEARTBEAT_S = 0.3

Arrival = Event | VlmDemoError


@dataclass(eq=False, kw_only=True)
class Ticket:
    """One request, as whoever answers it sees it. The last arrival is `Done` or an error."""

    owner: str = ""
    background: bool = False
    prompt_tokens: int = 0
    status: str = "Reading the question"  # until something arrives
    arrivals: queue.Queue[Arrival] = field(default_factory=queue.Queue)
    cancelled: threading.Event = field(default_factory=threading.Event)
    started: bool = False
    turn: int = 0  # where its owner stands in the line

    def describe_wait(self) -> str:
        """What a heartbeat says; nothing repeats the latest status."""
        return ""

    def done_so_far(self) -> Done:
        return Done("stop", Usage(self.prompt_tokens, 0), Timings())

    def reports_cancel(self) -> bool:
        """Whether its own `Done` follows a cancel soon enough to be waited for."""
        return False

    def is_held(self) -> bool:
        """Whether what has arrived may yet be taken back."""
        return False

    def awaits_verdict(self) -> bool:
        return False


class EventStream:
    """Nobody who holds the ticket refers to this, so dropping it can cancel the request."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._status = ticket.status
        self._patience_s = 0.0  # the first heartbeat comes at once
        self._ended = False
        weakref.finalize(self, ticket.cancelled.set)

    @classmethod
    def finished(cls, prompt_tokens: int = 0) -> "EventStream":
        """For a request that leaves nothing to do."""
        ticket = Ticket(prompt_tokens=prompt_tokens)
        ticket.arrivals.put(ticket.done_so_far())
        return cls(ticket)

    def __iter__(self) -> "EventStream":
        return self

    def __next__(self) -> Event:
        if self._ended:
            raise StopIteration
        item = self._receive()
        self._ended = isinstance(item, Done | VlmDemoError)
        if self._ended and self._ticket.cancelled.is_set():
            done = item if isinstance(item, Done) else self._ticket.done_so_far()
            return replace(done, finish_reason="cancelled")
        if isinstance(item, VlmDemoError):
            raise item
        return item

    def cancel(self) -> None:
        # Only a flag: this may run inside the garbage collector, where a lock could deadlock.
        self._ticket.cancelled.set()

    def awaits_verdict(self) -> bool:
        return self._ticket.awaits_verdict()

    def _receive(self) -> Arrival:
        ticket, deadline = self._ticket, time.monotonic() + self._patience_s
        self._patience_s = _HEARTBEAT_S
        while not ticket.cancelled.is_set() or ticket.reports_cancel():
            if time.monotonic() >= deadline:
                return Status(ticket.describe_wait() or self._status)
            if ticket.is_held():
                time.sleep(POLL_S)
                continue
            with suppress(queue.Empty):
                item = ticket.arrivals.get(timeout=POLL_S)
                self._status = item.text if isinstance(item, Status) else "Writing the answer"
                return item
        with suppress(queue.Empty):
            return ticket.arrivals.get_nowait()
        return ticket.done_so_far()


class StopFinder:
    """Holds back any text that may yet become a stop string, so that none is ever half shown.

    The first stop string to be complete wins, however the text is split into pieces.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        self._held = ""
        self.stopped = False

    def feed(self, piece: str) -> str:
        """Give the text that is now certain to be part of the answer."""
        if self.stopped:
            return ""
        text = self._held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self._held, self.stopped = "", True
            return text[: min(found)[1]]
        certain = next(at for at in range(len(text) + 1) if self._may_stop(text[at:]))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """Give what was held back, once the answer has ended for another reason."""
        held, self._held = self._held, ""
        return held

    def _may_stop(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)
