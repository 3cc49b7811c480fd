"""One request to a local model, from its place in the queue to the way in which it failed."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from vlm_demo.backends.checkpoints.loading import is_out_of_memory
from vlm_demo.backends.constraints.constraint import Constraint
from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family, Prompt
from vlm_demo.backends.local.sampler import answer_room
from vlm_demo.backends.local.streamer import EventStreamer
from vlm_demo.backends.stream import Ticket
from vlm_demo.core.errors import ModelError, VlmDemoError, first_line
from vlm_demo.core.events import Done

Outcome = Done | VlmDemoError


@dataclass(eq=False)
class Job(Ticket):
    name: str  # of the model, as this user gave it
    family: Family
    request: Request | None  # None only loads the model
    prompt: Prompt | None = None
    constraint: Constraint | None = None
    arrived: float = field(default_factory=time.monotonic)
    ask_worker: Callable[["Job"], str] = lambda _: ""  # what it waits for

    def __post_init__(self) -> None:
        self.streamer = EventStreamer(self.family, request=self.request)
        self.arrivals = self.streamer.text_queue
        if self.request and self.prompt:
            self.owner, self.background = self.request.owner, self.request.background
            self.prompt_tokens = len(self.prompt.token_ids)

    @property
    def most_tokens(self) -> int:
        """Of the prompt and the longest answer together."""
        if not (self.request and self.prompt):
            return 0
        return self.prompt_tokens + answer_room(self.family, self.prompt, self.request)

    def describe_wait(self) -> str:
        return "" if self.started and self.request else self.ask_worker(self)

    def reports_cancel(self) -> bool:
        return self.started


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
