"""A model's own thread, which loads it, takes up its queue in turn and unloads it."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.fairness import FairQueue
from vlm_demo.backends.local.jobs import Job, Outcome, explain
from vlm_demo.backends.local.runners import Hosted
from vlm_demo.backends.progress import POLL_S, Abandoned, Progress
from vlm_demo.backends.stream import EventStream
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.limits import Limits

_log = logging.getLogger(__name__)
_running: set["Worker"] = set()


class Worker:
    """`load` claims memory and brings the model in; `release` gives up the claim."""

    def __init__(
        self,
        load: Callable[["Worker", Progress], Hosted],
        release: Callable[["Worker"], None],
        limits: Limits,
    ) -> None:
        self._load = load
        self._release = release
        self._changed = threading.Condition()
        self._line = FairQueue[Job](limits)
        self._thread: threading.Thread | None = None
        self._load_status = ""
        self._vacate_at: float | None = None
        self.loaded: Hosted | None = None
        self.load_failed = False  # at the latest try
        self.last_used = 0.0

    @property
    def idle(self) -> bool:
        """Background work does not count. Takes no lock, as other models' threads ask."""
        return all(job.background for job in self._line.tickets)

    def submit(self, job: Job) -> EventStream:
        job.ask_worker = self._describe_wait
        with self._changed:
            self._line.join(job, job.name)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name=f"model {job.name}", daemon=True
                )
                _running.add(self)
                self._thread.start()
            self._changed.notify()
        return EventStream(job)

    def load_here(self, progress: Progress) -> None:
        """On the caller's thread, before any request. Takes only memory that is free."""
        self.loaded = self.loaded or self._load(self, progress)

    def vacate(self, asked_at: float | None) -> None:
        with self._changed:
            self._vacate_at = asked_at
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._line.close()
            self._changed.notify()

    def join(self) -> None:
        if self._thread:
            self._thread.join()
        _running.discard(self)

    def _describe_wait(self, job: Job) -> str:
        if self.loaded is None:
            return self._load_status or f"Loading {job.name}"
        return self._line.describe_wait(job) or ("" if job.request else f"Loading {job.name}")

    def _serve(self) -> None:
        while step := self._next_step():
            step()
            del step  # or a finished job's pictures would be kept until the next one
        if self.loaded:
            self._unload()

    def _next_step(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._line.closed or self._line.tickets:
                self._line.leave()
                if step := self._real_step() or self._background_step():
                    return step
                self._changed.wait(POLL_S if self._line.tickets else None)
        return None

    def _real_step(self) -> Callable[[], None] | None:
        until = self._vacate_at or float("inf")
        jobs = [job for job in self._line.in_turn() if job.started or job.arrived <= until]
        if not jobs:
            return None if self._vacate_at is None else self._unload
        if self.loaded is None:
            return partial(self._bring_in, jobs[0].name)
        first = next((job for job in jobs if not job.started), None)
        if first and self.loaded.runner.has_room(first):
            self._line.start(first)
            return partial(self._start, first)
        return self._advance

    def _background_step(self) -> Callable[[], None] | None:
        """Models share the processor, so this waits for every model's real requests."""
        if (job := next(iter(self._line.tickets), None)) is None:
            return None
        others_busy = any(worker.loaded and not worker.idle for worker in tuple(_running))
        if others_busy and not job.cancelled.is_set():
            return None
        if job.started:
            return self._advance
        if self.loaded is None:
            return partial(self._bring_in, job.name)
        job.started = True
        return partial(self._start, job)

    def _bring_in(self, name: str) -> None:
        """The load belongs to the whole queue: it goes on while anybody is waiting for it."""
        progress = Progress(name, self._set_load_status, self._load_is_wanted)
        self.load_failed = False
        try:
            self.loaded = self._load(self, progress)
        except Abandoned:
            pass
        except BaseException as error:
            failure, self.load_failed = explain(name, error), True
            with self._changed:
                failed = self._line.tickets
                self._line.leave(*failed)
            for job in failed:
                job.streamer.send(_copy(failure))
        self._load_status = ""
        self.last_used = time.monotonic()
        if self.loaded is None:
            self._unload()

    def _load_is_wanted(self) -> bool:
        return not self.idle or (bool(self._line.tickets) and self._vacate_at is None)

    def _set_load_status(self, text: str) -> None:
        self._load_status = text

    def _start(self, job: Job) -> None:
        assert self.loaded
        if job.request is None or (job.background and not self.loaded.reads_ahead):
            self._end(job, job.done_so_far())
        elif failure := _attempt(job.name, partial(self.loaded.runner.add, job)):
            self._end(job, failure)

    def _advance(self) -> None:
        assert self.loaded
        runner, ended = self.loaded.runner, []
        started = [job for job in self._line.tickets if job.started]
        if failure := _attempt(started[0].name, lambda: ended.extend(runner.step())):
            runner.close()
            ended = [(job, _copy(failure)) for job in started]
        for job, outcome in ended:
            self._end(job, outcome)

    def _end(self, job: Job, outcome: Outcome) -> None:
        self.last_used = time.monotonic()
        with self._changed:
            self._line.leave(job)
        job.streamer.send(outcome)

    def _unload(self) -> None:
        """Background work ends here, or it would bring the model straight back."""
        if self.loaded:
            self.loaded.runner.close()
        self.loaded = None
        for job in [job for job in self._line.tickets if job.background]:
            self._end(job, job.done_so_far())
        _release_memory()
        self._release(self)


def _attempt(name: str, work: Callable[[], None]) -> VlmDemoError | None:
    try:
        work()
    except BaseException as error:
        exhausted, failure = loading.is_out_of_memory(error), explain(name, error)
    else:
        return None
    if exhausted:
        _release_memory()
    return failure


def _release_memory() -> None:
    try:
        loading.release_memory()
    except Exception:  # a GPU in a failed state raises on every call
        _log.debug("Could not release memory", exc_info=True)


def _copy(error: VlmDemoError) -> VlmDemoError:
    """Raising changes an exception, so each reader gets its own."""
    twin = type(error)(*error.args)
    twin.__cause__ = error.__cause__
    return twin


@atexit.register
def _stop_all() -> None:
    """Python ends daemon threads by force, which aborts the process if one is inside torch."""
    workers = list(_running)
    try:
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.join()
    except KeyboardInterrupt:
        os._exit(130)
