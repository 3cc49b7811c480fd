"""The checks of one loaded engine, made through its backend. Each gives what it saw, or raises."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from vlm_demo.backends.contract import Backend, Request, Stream
from vlm_demo.core.errors import ModelError
from vlm_demo.core.events import Done, Event, Token, Usage
from vlm_demo.core.options import Sampling
from vlm_demo.diagnostics.check.results import Fault
from vlm_demo.diagnostics.check.workload import COMPARED_TOKENS, Workload
from vlm_demo.diagnostics.check.yardstick import Yardstick

_PATIENCE_S = 180  # with nothing but heartbeats
_LONG_TOKENS = 1000  # of an answer that is to be interrupted
_IMPOSSIBLE_BYTES = 1 << 50


@dataclass(frozen=True)
class Trials:
    backend: Backend
    workload: Workload
    yardstick: Yardstick
    device: str

    def by_name(self) -> dict[str, Callable[[], str]]:
        return {
            "one picture": partial(self.compare, self.workload.picture),
            "several pages": partial(self.compare, self.workload.pages),
            "video": partial(self.compare, self.workload.video),
            "cached follow-up": self.follow_up,
            "batch of four": self.batch,
            "choosing tokens": self.choosing,
            "Stop": self.stop,
            "out of memory": self.out_of_memory,
        }

    def compare(self, request: Request) -> str:
        return self._judge(request, self.backend.stream(request))[0]

    def follow_up(self) -> str:
        first, second = self.workload.picture, self.workload.follow_up
        _, earlier = _read(self.backend.stream(first))
        verdict, usage = self._judge(second, self.backend.stream(second))
        reused = f"{usage.cached_tokens:,} of {usage.prompt_tokens:,} prompt tokens reused"
        if self.backend.spec.engine == "fast" and usage.cached_tokens < earlier.prompt_tokens / 2:
            raise Fault(f"only {reused}")
        return f"{verdict}; {reused}"

    def batch(self) -> str:
        """Twice: some write while others read, and then, from the caches, all write together."""
        gaps = []
        for _ in range(2):
            queued = threading.Event()
            # The model waits for all four, or a quick one would answer them one by one.
            with _before_each_layer(queued.wait):
                try:
                    streams = [self.backend.stream(request) for request in self.workload.batch]
                finally:
                    queued.set()
                answers = [_read(stream) for stream in streams]
            for request, (tokens, usage) in zip(self.workload.batch, answers, strict=True):
                gaps.append(self.yardstick.gap(request, tokens, usage.prompt_tokens))
        return self.yardstick.describe(max(gaps))

    def choosing(self) -> str:
        """The other checks dictate their tokens, so they never reach the sampler."""
        greedy = Sampling(COMPARED_TOKENS, repetition_penalty=1)
        narrow = replace(greedy, temperature=1, top_k=3, top_p=0.99, seed=0)
        penalised = replace(narrow, repetition_penalty=1.2, frequency_penalty=0.5)
        free = replace(self.workload.batch[0], forced_tokens=())
        for sampling, rank in [(greedy, 1), (narrow, narrow.top_k), (penalised, None)]:
            tokens, _ = _read(self.backend.stream(replace(free, sampling=sampling)))
            if not tokens:
                raise Fault("wrote nothing")
            if rank and any(t.logprob < t.alternatives[rank - 1].logprob for t in tokens):
                raise Fault(f"chose a token that is not among its likeliest {rank}")
        return "greedy, sampled and with penalties"

    def stop(self) -> str:
        stream = self._long_answer()
        stream.cancel()
        stopped_at = time.perf_counter()
        written = _read(stream)[1].completion_tokens
        waited = time.perf_counter() - stopped_at
        if written == _LONG_TOKENS:
            raise Fault(f"wrote all {written:,} tokens after it was stopped")
        return f"ended in {waited:.2f} s; then {self._next_answer()}"

    def out_of_memory(self) -> str:
        """In mid-answer the model asks the device's own allocator for more than any device has."""
        stream = self._long_answer()
        exhaust = partial(torch.empty, _IMPOSSIBLE_BYTES, dtype=torch.uint8, device=self.device)
        try:
            with _before_each_layer(exhaust):
                _read(stream)
        except ModelError as error:
            if "ran out of memory" not in str(error):
                raise
            return f"reported; then {self._next_answer()}"
        raise Fault("the answer went on as if nothing had failed")

    def _long_answer(self) -> Stream:
        """One that has begun."""
        stream = self.backend.stream(self.workload.lengthened(self.workload.batch[0], _LONG_TOKENS))
        next(tokens_of(stream))
        return stream

    def _next_answer(self) -> str:
        return self.compare(self.workload.batch[1])

    def _judge(self, request: Request, stream: Stream) -> tuple[str, Usage]:
        tokens, usage = _read(stream)
        gap = self.yardstick.gap(request, tokens, usage.prompt_tokens)
        return self.yardstick.describe(gap), usage


def tokens_of(stream: Stream) -> Iterator[Token]:
    return (event for event in _events(stream) if isinstance(event, Token))


def _read(stream: Stream) -> tuple[list[Token], Usage]:
    *events, done = _events(stream)
    assert isinstance(done, Done)
    return [event for event in events if isinstance(event, Token)], done.usage


def _events(stream: Stream) -> Iterator[Event]:
    last, last_at = None, time.monotonic()
    for event in stream:
        if event != last:
            last, last_at = event, time.monotonic()
        elif time.monotonic() - last_at > _PATIENCE_S:
            stream.cancel()
            raise Fault(f"made no progress in {_PATIENCE_S} s")
        yield event


def _before_each_layer(act: Callable[[], object]) -> AbstractContextManager[object]:
    """The one way in to the model's thread that both engines share."""

    def hook(*_: object) -> None:
        act()

    return register_module_forward_pre_hook(hook)
