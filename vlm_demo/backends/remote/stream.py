"""The stream through which one request's owner reads what its thread receives."""

import queue
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from threading import Event as Flag

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Done, Event, Status

_HEARTBEAT_S = 0.3
_HELD_POLL_S = 0.1

Arrivals = queue.SimpleQueue[Event | VlmDemoError]


def discard(arrivals: Arrivals) -> None:
    with suppress(queue.Empty):
        while True:
            arrivals.get_nowait()


class RemoteStream:
    """The request's thread never refers to this, so dropping it can cancel the request."""

    def __init__(
        self,
        arrivals: Arrivals,
        cancelled: Flag,
        describe: Callable[[], str],
        done_so_far: Callable[[], Done],
        awaits_verdict: Callable[[], bool],
        is_held: Callable[[], bool],
    ) -> None:
        """`awaits_verdict` is true from the request's turn until the server has accepted it."""
        self.awaits_verdict = awaits_verdict
        self._is_held = is_held
        self._arrivals = arrivals
        self._cancelled = cancelled
        self._describe = describe
        self._done_so_far = done_so_far
        self._greeted = self._ended = False
        weakref.finalize(self, cancelled.set)

    def __iter__(self) -> "RemoteStream":
        return self

    def __next__(self) -> Event:
        if self._ended:
            raise StopIteration
        item = self._receive()
        self._ended = isinstance(item, Done | VlmDemoError)
        if self._ended and self._cancelled.is_set():
            done = item if isinstance(item, Done) else self._done_so_far()
            return replace(done, finish_reason="cancelled")
        if isinstance(item, VlmDemoError):
            raise item
        return item

    def cancel(self) -> None:
        self._cancelled.set()

    def _receive(self) -> Event | VlmDemoError:
        if self._greeted and self._is_held() and not self._cancelled.is_set():
            time.sleep(_HELD_POLL_S)
        elif self._greeted:
            with suppress(queue.Empty):
                return self._arrivals.get(not self._cancelled.is_set(), _HEARTBEAT_S)
            if self._cancelled.is_set():
                return self._done_so_far()
        self._greeted = True
        return Status(self._describe())
