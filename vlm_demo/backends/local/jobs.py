"""One request to a local model: its place in the queue, its events, and how it failed."""

import codecs
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from transformers import TextIteratorStreamer

from vlm_demo.backends.checkpoints.loading import is_out_of_memory
from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family, Prompt
from vlm_demo.backends.families.vocabulary import Vocabulary
from vlm_demo.backends.local.caches import Caches
from vlm_demo.backends.local.sampler import Constraint, answer_room
from vlm_demo.backends.stream import StopFinder, Ticket
from vlm_demo.core.errors import ModelError, VlmDemoError, first_line
from vlm_demo.core.events import Done, Event, Text, Timings, Token

Outcome = Done | VlmDemoError


class EventStreamer(TextIteratorStreamer):
    """Carries events in place of strings. It ends when the worker sends `Done` or an exception."""

    def __init__(
        self, family: Family, timeout: float | None = None, request: Request | None = None
    ) -> None:
        super().__init__(family.processor.tokenizer, skip_prompt=True, timeout=timeout)
        self.token_ids: list[int] = []
        self._vocabulary = family.vocabulary
        # Holds back half a character, and drops it if the answer is cut off there.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space = _opens_with_spare_space(family, request)
        self._stops = StopFinder(
            request.sampling.stop if request and not request.forced_tokens else ()
        )
        # Tokens wait with their text, each with the place in the answer where it starts.
        self._held: deque[tuple[int, Token]] = deque()
        self._decoded_chars = self._sent_chars = 0
        self._holds_tokens = bool(request and request.sampling.stop)
        # On MPS, `generate` hands a token over a step late, so two steps' scores can be waiting.
        self._scores: deque[tuple[torch.Tensor, int]] = deque()
        self._first_at = self._last_at = 0.0

    @property
    def stopped(self) -> bool:
        """Whether the answer has reached a stop string."""
        return self._stops.stopped

    def send(self, item: Event | BaseException) -> None:
        if isinstance(item, Done | BaseException) and not self.stopped:
            self._release(self._stops.flush(), every_token=True)
        self.text_queue.put(item)

    def __next__(self) -> Event | BaseException:
        """Raises `queue.Empty` after the timeout."""
        return self.text_queue.get(timeout=self.timeout)

    def score_next(self, logprobs: torch.Tensor, alternatives: int) -> None:
        """Give the log-probabilities of the whole vocabulary, before `put` gives the token."""
        self._scores.append((logprobs, alternatives))

    def put(self, value: torch.Tensor) -> None:
        """Called by `generate`: once with the prompt, then with each new token."""
        if self.next_tokens_are_prompt:
            self.next_tokens_are_prompt: bool = False
            return
        self.send_scored(int(value), *self._scores.popleft())

    def send_scored(self, token_id: int, logprobs: torch.Tensor, alternatives: int) -> None:
        self.send_token(scored_token(self._vocabulary, token_id, logprobs, alternatives))

    def end(self) -> None:
        """Called by `generate`. Text that is held back goes out ahead of the last event."""
        self._scores.clear()

    def send_token(self, token: Token) -> None:
        """Send the token, then any text that it completes, unless they may begin a stop string."""
        if self.stopped:
            return  # MPS runs one step too many
        self._last_at = time.perf_counter()
        if not self.token_ids:
            self._first_at = self._last_at
        self.token_ids.append(token.id)
        self._held.append((self._decoded_chars, token))
        text = "" if self._vocabulary.is_control(token.id) else self._decoder.decode(token.data)
        if text and self._drop_space:
            text, self._drop_space = text.removeprefix(" "), False
        self._decoded_chars += len(text)
        self._release(self._stops.feed(text), every_token=not self._holds_tokens)

    def timings(self, started_at: float) -> Timings:
        """`started_at` is a reading of `time.perf_counter`."""
        if not self.token_ids:
            return Timings()
        decoding_s = self._last_at - self._first_at
        rate = (len(self.token_ids) - 1) / decoding_s if decoding_s else 0.0
        return Timings(self._first_at - started_at, rate)

    def _release(self, text: str, every_token: bool) -> None:
        self._sent_chars += len(text)
        while self._held and (every_token or self._held[0][0] < self._sent_chars):
            self.send(self._held.popleft()[1])
        if text:
            self.send(Text(text))


def scored_token(
    vocabulary: Vocabulary, token_id: int, logprobs: torch.Tensor, alternatives: int
) -> Token:
    top = logprobs.topk(min(alternatives, len(logprobs)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    best = tuple(Token(index, vocabulary.bytes_of(index), score) for index, score in pairs)
    return Token(token_id, vocabulary.bytes_of(token_id), float(logprobs[token_id]), best)


def _opens_with_spare_space(family: Family, request: Request | None) -> bool:
    """Whether a space at the start belongs to the tokenizer or template, and not to the answer."""
    if request and request.answer_prefix:
        return False
    if request and request.constrained:
        return bool(family.before_answer)  # its grammar begins with that space
    return family.vocabulary.drops_first_space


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


class Runner(Protocol):
    """An engine. Called only on the model's thread. If `step` raises, all its jobs have failed."""

    caches: Caches[Any]

    def has_room(self, job: Job) -> bool: ...

    def add(self, job: Job) -> None: ...

    def step(self) -> list[tuple[Job, Outcome]]:
        """Do some work, and give the jobs that have ended."""

    def close(self) -> None:
        """Forget every job."""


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
