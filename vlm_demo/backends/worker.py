"""A model's own thread, which loads it, answers its queue in order and unloads it."""

import atexit
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial

from vlm_demo.backends import reference
from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.checkpoints.loading import Loaded
from vlm_demo.backends.jobs import Job, JobStream
from vlm_demo.backends.progress import Abandoned, Progress
from vlm_demo.core.errors import BusyError, ModelError, VlmDemoError, first_line
from vlm_demo.core.events import Done

_log = logging.getLogger(__name__)
_running: set["Worker"] = set()


class Worker:
    """`load` claims memory and brings the model in; `release` gives up the claim."""

    def __init__(
        self,
        load: Callable[["Worker", Progress], Loaded],
        release: Callable[["Worker"], None],
        max_waiting: int,
    ) -> None:
        self._load = load
        self._release = release
        self._max_waiting = max_waiting
        self._changed = threading.Condition()
        self._jobs: list[Job] = []  # the first is being served
        self._thread: threading.Thread | None = None
        self._load_status = ""
        self._vacate_at: float | None = None
        self._closed = False
        self.loaded: Loaded | None = None
        self.last_used = 0.0

    @property
    def idle(self) -> bool:
        return not self._live_jobs()

    def submit(self, job: Job) -> JobStream:
        with self._changed:
            if self._closed:
                raise ModelError(f"{job.name} has been shut down.")
            self._jobs = self._live_jobs()
            if len(self._jobs) > self._max_waiting:
                raise BusyError(
                    f"{job.name} has reached its limit of {self._max_waiting} waiting requests;"
                    " try again in a moment."
                )
            self._jobs.append(job)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name=f"model {job.name}", daemon=True
                )
                _running.add(self)
                self._thread.start()
            self._changed.notify()
        return JobStream(job, self._describe_wait)

    def vacate(self, asked_at: float | None) -> None:
        with self._changed:
            self._vacate_at = asked_at
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._closed = True
            for job in self._jobs:
                job.cancelled.set()
            self._changed.notify()

    def join(self) -> None:
        if self._thread:
            self._thread.join()
        _running.discard(self)

    def _live_jobs(self) -> list[Job]:
        with self._changed:
            return [job for job in self._jobs if job.started or not job.cancelled.is_set()]

    def _describe_wait(self, job: Job) -> str:
        jobs = self._live_jobs()
        if self.loaded is None:
            return self._load_status or f"Loading {job.name}"
        if job in jobs[1:]:
            return f"Waiting: {ordinal(jobs.index(job))} in the queue"
        return "" if job.request else f"Loading {job.name}"

    def _serve(self) -> None:
        while step := self._next_step():
            step()
            del step  # or a finished job's pictures would be kept until the next one
        if self.loaded:
            self._unload()

    def _next_step(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._closed:
                self._jobs = self._live_jobs()
                job = self._jobs[0] if self._jobs else None
                if self._vacate_at is not None and (not job or job.arrived > self._vacate_at):
                    return self._unload
                if job and self.loaded is None:
                    return partial(self._bring_in, job.name)
                if job:
                    job.started = True
                    return partial(self._answer, job)
                self._changed.wait()
        return None

    def _bring_in(self, name: str) -> None:
        """The load belongs to the whole queue: it goes on while anybody is waiting for it."""
        progress = Progress(name, self._set_load_status, lambda: not self.idle)
        try:
            self.loaded = self._load(self, progress)
        except Abandoned:
            pass
        except BaseException as error:
            failure = _explain(name, error)
            with self._changed:
                failed, self._jobs = self._jobs, []
            for job in failed:
                job.streamer.send(_copy(failure))
        self._load_status = ""
        self.last_used = time.monotonic()
        if self.loaded is None:
            self._unload()

    def _set_load_status(self, text: str) -> None:
        self._load_status = text

    def _answer(self, job: Job) -> None:
        outcome: Done | VlmDemoError
        exhausted = False
        try:
            outcome = self._generate(job)
        except BaseException as error:
            exhausted = loading.is_out_of_memory(error)
            outcome = _explain(job.name, error)
        if exhausted:
            loading.release_memory()
        self.last_used = time.monotonic()
        with self._changed:
            self._jobs.remove(job)
        job.streamer.send(outcome)

    def _generate(self, job: Job) -> Done:
        if job.request is None or self.loaded is None:
            return job.done_without_tokens()
        return reference.generate(
            self.loaded.model, job.family, job.request, job.streamer, job.cancelled
        )

    def _unload(self) -> None:
        self.loaded = None
        try:
            loading.release_memory()
        except Exception:  # a GPU in a failed state raises on every call
            _log.debug("Could not release memory", exc_info=True)
        self._release(self)


def ordinal(number: int) -> str:
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{'th' if 11 <= number % 100 <= 13 else suffix}"


def _explain(name: str, error: BaseException) -> VlmDemoError:
    """A fresh exception, because the original's traceback keeps tensors and the model alive."""
    if isinstance(error, VlmDemoError):
        explained = type(error)(*error.args)
    elif loading.is_out_of_memory(error):
        explained = ModelError(
            f"{name} ran out of memory; use a lower detail, fewer pages or a smaller model."
        )
    else:
        explained = ModelError(f"{name} failed: {first_line(error)}; try again.")
    # Keep the trace as text, for --debug.
    explained.__cause__ = RuntimeError("".join(traceback.format_exception(error)))
    return explained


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
