"""What every side is asked, and the checks of one loaded engine, made through its backend."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

import torch
from PIL import Image, ImageChops
from torch.nn.modules.module import register_module_forward_pre_hook

from vlm_demo.backends.contract import (
    Backend,
    Clip,
    ModelStatus,
    Part,
    Picture,
    PromptTurn,
    Request,
    Size,
    Stream,
)
from vlm_demo.backends.families.base import Family
from vlm_demo.backends.local.comparison import LISTED, Mismatch, Yardstick
from vlm_demo.backends.local.runners import NO_REUSE
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.events import Done, Event, Token, Usage
from vlm_demo.core.options import Detail, Sampling
from vlm_demo.diagnostics.bench.workload import BATCH_QUESTIONS, QUESTIONS, draw_page

_COMPARED_TOKENS = 12
_TIMED_TOKENS = {"high": 128, "low": 32}  # on a GPU, reading would outweigh a shorter answer
_USERS = 8
_PAGE, _PHOTO, _FRAME = (1000, 1300), (640, 480), (448, 252)
_FRAMES, _FRAME_GAP_S = 4, 1.5
_ANSWER = "The page lists orders of bolts, cables and valves, with the port and the price of each."
_PATIENCE_S = 180  # with nothing but heartbeats
_LONG_TOKENS = 1000  # of an answer that is to be interrupted
_IMPOSSIBLE_BYTES = 1 << 50


class Cases:
    """Each answer is dictated, so that all sides score the same tokens.

    Every picture is within each family's budget, so only the processor scales it.
    """

    def __init__(self, family: Family, on_gpu: bool) -> None:
        self._answer = family.vocabulary.encode_plainly(_ANSWER)
        self._detail: Detail = "high" if on_gpu else "low"
        self._scale = 1 if on_gpu else 0.35
        page, photo = self._picture("page", _PAGE), self._picture("photo", _PHOTO)
        self.picture = self._request(page, QUESTIONS[0])
        turns = PromptTurn("assistant", (_ANSWER,)), PromptTurn("user", (QUESTIONS[1],))
        self.follow_up = replace(self.picture, turns=self.picture.turns + turns)
        sizes = [(700, 900), (900, 700), (500, 750)]
        pages = [(f"Page {n}:", self._picture(f"page {n}", s)) for n, s in enumerate(sizes, 1)]
        several = self._request(*(part for pair in pages for part in pair), QUESTIONS[2])
        frames = tuple(self._picture(f"frame {n}", _FRAME).image for n in range(_FRAMES))
        times = tuple(n * _FRAME_GAP_S for n in range(_FRAMES))
        video = self._request(Clip(frames, times, _FRAMES * _FRAME_GAP_S), "What changes?")
        # Two share a picture, one has a picture with the very same placeholders, and one has none.
        openings = [(photo, _ANSWER), (photo, _ANSWER), (self._picture("twin", _PHOTO),), ()]
        self.batch = tuple(
            self._request(*opening, question, start=n)
            for n, (opening, question) in enumerate(zip(openings, BATCH_QUESTIONS, strict=True))
        )
        self.singles = {"one picture": self.picture, "several pages": several}
        with suppress(InputError):  # not every model takes video
            family.prepare(video)
            self.singles["video"] = video
        self.compared = (*self.singles.values(), self.follow_up, *self.batch)
        self.warm_up = self.lengthened(self.picture, 2)
        self.timed_page = self._timed("one user", _PAGE)
        self.timed_prompt_tokens = family.prepare(self.timed_page).prompt_tokens
        self.timed_users = [self._timed(f"user {number}", _PHOTO) for number in range(_USERS)]

    def lengthened(self, request: Request, tokens: int) -> Request:
        return replace(request, forced_tokens=self._dictated(tokens), top_logprobs=0)

    def _timed(self, owner: str, size: Size) -> Request:
        """With a picture of its own, which no cache holds."""
        request = self._request(self._picture(owner, size), BATCH_QUESTIONS[0])
        return replace(self.lengthened(request, _TIMED_TOKENS[self._detail]), owner=owner)

    def _request(self, *parts: Part, start: int = 0) -> Request:
        tokens = self._dictated(_COMPARED_TOKENS, start)
        turns = (PromptTurn("user", parts),)
        return Request(turns, self._detail, top_logprobs=LISTED, forced_tokens=tokens)

    def _dictated(self, tokens: int, start: int = 0) -> tuple[int, ...]:
        return tuple(islice(cycle(self._answer), start, start + tokens))

    def _picture(self, seed: str, size: Size) -> Picture:
        """Print on patches of colour: on white, one part of a page would pass for another."""
        size = round(size[0] * self._scale), round(size[1] * self._scale)
        colours = Image.frombytes("RGB", (12, 12), random.Random(seed).randbytes(12 * 12 * 3))
        return Picture(ImageChops.multiply(draw_page(seed, size), colours.resize(size)))


@dataclass(frozen=True)
class Trials:
    """Each check gives what it saw, or raises."""

    backend: Backend
    workload: Cases
    yardstick: Yardstick
    status: ModelStatus

    def by_name(self) -> dict[str, Callable[[], str]]:
        return {
            **{name: partial(self.compare, each) for name, each in self.workload.singles.items()},
            "cached follow-up": self.follow_up,
            "batch of four": self.batch,
            "choosing tokens": self.choosing,
            "Stop": self.stop,
            "out of memory": self.out_of_memory,
        }

    def compare(self, request: Request) -> str:
        return self.yardstick.judge((request, _read(self.backend.stream(request))[0]))

    def follow_up(self) -> str:
        first, second = self.workload.picture, self.workload.follow_up
        _, earlier = _read(self.backend.stream(first))
        tokens, usage = _read(self.backend.stream(second))
        verdict = self.yardstick.judge((second, tokens))
        reused = f"{usage.cached_tokens:,} of {usage.prompt_tokens:,} prompt tokens reused"
        excused = any(note.startswith(NO_REUSE) for note in self.status.notes)
        if usage.cached_tokens < earlier.prompt_tokens / 4 and not excused:
            raise Mismatch(f"only {reused}")
        return f"{verdict}; {reused}"

    def attention(self, wanted: str) -> str:
        if self.status.attention != wanted:
            raise Mismatch(f"installed but not in use. {' '.join(self.status.notes)}")
        return f"in use; {self.compare(self.workload.batch[2])}"

    def batch(self) -> str:
        """Twice: some write while others read, and then, from the caches, all write together."""
        answers: list[tuple[Request, list[Token]]] = []
        for _ in range(2):
            queued = threading.Event()
            # The model waits for all four, or a quick one would answer them one by one.
            with _before_each_layer(queued.wait):
                try:
                    streams = [self.backend.stream(request) for request in self.workload.batch]
                finally:
                    queued.set()
                answers += zip(self.workload.batch, [_read(s)[0] for s in streams], strict=True)
        return self.yardstick.judge(*answers)

    def choosing(self) -> str:
        """The other checks dictate their tokens, so they never reach the sampler."""
        greedy = Sampling(_COMPARED_TOKENS, repetition_penalty=1)
        narrow = replace(greedy, temperature=1, top_k=3, top_p=0.99, seed=0)
        penalised = replace(narrow, repetition_penalty=1.2, frequency_penalty=0.5)
        free = replace(self.workload.batch[0], forced_tokens=())
        for sampling, rank in [(greedy, 1), (narrow, narrow.top_k), (penalised, None)]:
            tokens, _ = _read(self.backend.stream(replace(free, sampling=sampling)))
            if not tokens:
                raise Mismatch("wrote nothing")
            if rank and any(t.logprob < t.alternatives[rank - 1].logprob for t in tokens):
                raise Mismatch(f"chose a token that is not among its likeliest {rank}")
        return "greedy, sampled and with penalties"

    def stop(self) -> str:
        stream = self._long_answer()
        stream.cancel()
        stopped_at = time.perf_counter()
        written = _read(stream)[1].completion_tokens
        waited = time.perf_counter() - stopped_at
        if written == _LONG_TOKENS:
            raise Mismatch(f"wrote all {written:,} tokens after it was stopped")
        return f"ended in {waited:.2f} s; then {self._next_answer()}"

    def out_of_memory(self) -> str:
        """In mid-answer the model asks the device's own allocator for more than any device has."""
        stream = self._long_answer()
        device = self.status.device.split(",")[0]
        exhaust = partial(torch.empty, _IMPOSSIBLE_BYTES, dtype=torch.uint8, device=device)
        try:
            with _before_each_layer(exhaust):
                _read(stream)
        except ModelError as error:
            if "ran out of memory" not in str(error):
                raise
            return f"reported; then {self._next_answer()}"
        raise Mismatch("the answer went on as if nothing had failed")

    def _long_answer(self) -> Stream:
        """One that has begun."""
        stream = self.backend.stream(self.workload.lengthened(self.workload.batch[0], _LONG_TOKENS))
        next(tokens_of(stream))
        return stream

    def _next_answer(self) -> str:
        return self.compare(self.workload.batch[1])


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
            raise Mismatch(f"made no progress in {_PATIENCE_S} s")
        yield event


def _before_each_layer(act: Callable[[], object]) -> AbstractContextManager[object]:
    """The one way in to the model's thread that both engines share, at least once a step."""

    def hook(*_: object) -> None:
        act()

    return register_module_forward_pre_hook(hook)
