"""Stopping work from another thread, and reading slow streams without ever blocking for long."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TypeVar

from vlm_demo.backends.contract import Backend, Request, Stream
from vlm_demo.backends.zerogpu import Lease
from vlm_demo.core.errors import VlmDemoError, first_line

Key = TypeVar("Key")
Item = TypeVar("Item")

_HEARTBEAT_S = 0.25
_GATHER_S = 0.06  # a fast model must not redraw the page for every token
_END = object()
_log = logging.getLogger(__name__)


class Action:
    """One action of one user, with its Stop button. `cancel` is thread-safe and never blocks."""

    def __init__(self, owner: str = "", lease: Lease | None = None) -> None:
        """On ZeroGPU, all its requests share the `lease`."""
        self.owner = owner
        self._lease = lease
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], None]] = []
        self.cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def on_cancel(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if not self.cancelled:
                self._callbacks.append(callback)
                return
        callback()

    def expect(self, answers: int, tokens: int) -> None:
        """How much work is coming, for a GPU that is booked by the second; the largest counts."""
        if self._lease:
            self._lease.expected = max(self._lease.expected, (answers, tokens))

    def start(self, backend: Backend, request: Request) -> Stream:
        """Queue a request as part of this action: in its owner's turn, and ended by its Stop."""
        with self._lease.as_current() if self._lease else nullcontext():
            stream = backend.stream(replace(request, owner=self.owner))
        self.on_cancel(stream.cancel)
        return stream

    @contextmanager
    def part(self) -> Iterator["Action"]:
        """A piece of this action that can be stopped alone, and is forgotten once it ends."""
        part = Action(self.owner, self._lease)
        self.on_cancel(part.cancel)
        try:
            yield part
        finally:
            part.cancel()
            with self._lock, suppress(ValueError):
                self._callbacks.remove(part.cancel)


def result_of(steps: Generator[object, None, Item]) -> Item:
    """For a caller with nowhere to show progress."""
    while True:
        try:
            next(steps)
        except StopIteration as finished:
            return finished.value


def merge(
    streams: Mapping[Key, Iterable[Item]], action: Action
) -> Iterator[list[tuple[Key, Item | VlmDemoError]]]:
    """Read streams on threads of their own, and yield whatever has arrived several times a second.

    A stream's failure arrives as its last item and leaves the others running. Cancelling ends
    the iteration at once; abandoning it cancels.
    """
    arrivals: queue.SimpleQueue = queue.SimpleQueue()
    for key, stream in streams.items():
        threading.Thread(
            target=_pump, args=(key, stream, arrivals), name="vlm-demo-stream", daemon=True
        ).start()
    running = len(streams)
    try:
        while running and not action.cancelled:
            batch = _gather(arrivals)
            running -= sum(item is _END for _, item in batch)
            yield [(key, item) for key, item in batch if item is not _END]
    finally:
        if running:
            action.cancel()


def _pump(key: object, stream: Iterable[object], arrivals: queue.SimpleQueue) -> None:
    try:
        for item in stream:
            arrivals.put((key, item))
    except VlmDemoError as error:
        arrivals.put((key, error))
    except Exception as error:
        _log.exception("A stream failed")
        arrivals.put((key, VlmDemoError(f"Something went wrong: {first_line(error)}.")))
    finally:
        arrivals.put((key, _END))


def _gather(arrivals: queue.SimpleQueue) -> list:
    try:
        batch = [arrivals.get(timeout=_HEARTBEAT_S)]
    except queue.Empty:
        return []
    time.sleep(_GATHER_S)
    while not arrivals.empty():
        batch.append(arrivals.get())
    return batch
