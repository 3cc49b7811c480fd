"""One request's place in a model's queue, and the stream through which its owner reads it."""

import queue
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from vlm_demo.backends.checkpoints.loading import is_out_of_memory
from vlm_demo.backends.constraints.constraint import Constraint
from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family, Prompt
from vlm_demo.backends.progress import POLL_S
from vlm_demo.backends.reference import answer_room
from vlm_demo.backends.streamer import EventStreamer
from vlm_demo.core.errors import ModelError, VlmDemoError, first_line
from vlm_demo.core.events import Done, Event, FinishReason, Status, Timings, Usage

HEARTBEAT_S = 0.3

Outcome = Done | VlmDemoError


@dataclass(eq=False)
class Job:
    name: str  # of the model, as this user gave it
    family: Family
    request: Request | None  # None only loads the model
    prompt: Prompt | None = None
    constraint: Constraint | None = None
    arrived: float = field(default_factory=time.monotonic)
    cancelled: threading.Event = field(default_factory=threading.Event)
    started: bool = False
    turn: int = 0  # where its owner stands in the line

    def __post_init__(self) -> None:
        self.streamer = EventStreamer(self.family, POLL_S, self.request)

    @property
    def owner(self) -> str:
        return self.request.owner if self.request else ""

    @property
    def background(self) -> bool:
        return bool(self.request and self.request.background)

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt.token_ids) if self.prompt else 0

    @property
    def most_tokens(self) -> int:
        """Of the prompt and the longest answer together."""
        if not (self.request and self.prompt):
            return 0
        return self.prompt_tokens + answer_room(self.family, self.prompt, self.request)

    def done_without_tokens(self) -> Done:
        reason: FinishReason = "cancelled" if self.cancelled.is_set() else "stop"
        return Done(reason, Usage(self.prompt_tokens, 0), Timings())


class JobStream:
    """The model's thread never refers to this, so dropping it can cancel the job."""

    def __init__(self, job: Job, describe_wait: Callable[[Job], str]) -> None:
        self._job = job
        self._describe_wait = describe_wait
        self._status = "Reading the question"
        self._greeted = False
        self._ended = False
        weakref.finalize(self, job.cancelled.set)

    def __iter__(self) -> "JobStream":
        return self

    def __next__(self) -> Event:
        if self._ended:
            raise StopIteration
        item = self._receive()
        self._ended = isinstance(item, Done | BaseException)
        if self._ended and self._job.cancelled.is_set():
            done = item if isinstance(item, Done) else self._job.done_without_tokens()
            return replace(done, finish_reason="cancelled")
        if isinstance(item, BaseException):
            raise item
        self._status = item.text if isinstance(item, Status) else "Writing the answer"
        return item

    def cancel(self) -> None:
        # Only a flag: this may run inside the garbage collector, where a lock could deadlock.
        self._job.cancelled.set()

    def _receive(self) -> Event | BaseException:
        job = self._job
        deadline = time.monotonic() + HEARTBEAT_S
        while not (job.cancelled.is_set() and not job.started):
            if not self._greeted or time.monotonic() >= deadline:
                self._greeted = True
                return self._heartbeat()
            try:
                return next(job.streamer)
            except queue.Empty:
                continue
        return job.done_without_tokens()

    def _heartbeat(self) -> Status:
        job = self._job
        if job.started and job.request:
            return Status(self._status)
        return Status(self._describe_wait(job) or self._status)


def explain(name: str, error: BaseException) -> VlmDemoError:
    """A fresh exception, because the original's traceback keeps tensors and the model alive."""
    if isinstance(error, VlmDemoError):
        explained = type(error)(*error.args)
    elif is_out_of_memory(error):
        explained = ModelError(
            f"{name} ran out of memory; use a lower detail, fewer pages or a smaller model."
        )
    else:
        # After a fault in a kernel, every later call to CUDA fails too.
        advice = "restart vlm-demo" if isinstance(error, torch.AcceleratorError) else "try again"
        explained = ModelError(f"{name} failed: {first_line(error)}; {advice}.")
    # Keep the trace as text, for --debug.
    explained.__cause__ = RuntimeError("".join(traceback.format_exception(error)))
    return explained
