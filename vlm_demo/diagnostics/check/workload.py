"""What every side is asked. Each answer is dictated, so that all of them score the same tokens."""

import random
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice

from PIL import Image, ImageChops

from vlm_demo.backends.contract import Clip, Part, Picture, PromptTurn, Request, Size
from vlm_demo.core.options import Detail
from vlm_demo.diagnostics.bench.workload import BATCH_QUESTIONS, QUESTIONS, draw_page

COMPARED_TOKENS = 12
ALTERNATIVES = 20  # whose log-probabilities are compared, at each token
TIMED_TOKENS = 32
USERS = 8

_PAGE, _PHOTO, _FRAME = (1000, 1300), (640, 480), (448, 252)
_FRAMES, _FRAME_GAP_S = 4, 1.5
_ANSWER = "The page lists orders of bolts, cables and valves, with the port and the price of each."


class Workload:
    """Every picture is within each family's budget, so only the processor scales it."""

    def __init__(self, encode: Callable[[str], list[int]], on_gpu: bool) -> None:
        self._answer = encode(_ANSWER)
        self._detail: Detail = "high" if on_gpu else "low"
        self._scale = 1 if on_gpu else 0.35
        page, photo = self._picture("page", _PAGE), self._picture("photo", _PHOTO)
        self.picture = self._request(page, QUESTIONS[0])
        turns = PromptTurn("assistant", (_ANSWER,)), PromptTurn("user", (QUESTIONS[1],))
        self.follow_up = replace(self.picture, turns=self.picture.turns + turns)
        sizes = [(700, 900), (900, 700), (500, 750)]
        pages = [(f"Page {n}:", self._picture(f"page {n}", s)) for n, s in enumerate(sizes, 1)]
        self.pages = self._request(*(part for pair in pages for part in pair), QUESTIONS[2])
        frames = tuple(self._picture(f"frame {n}", _FRAME).image for n in range(_FRAMES))
        times = tuple(n * _FRAME_GAP_S for n in range(_FRAMES))
        self.video = self._request(Clip(frames, times, _FRAMES * _FRAME_GAP_S), "What changes?")
        # Two share a picture, one has a picture with the very same placeholders, and one has none.
        openings = [(photo, _ANSWER), (photo, _ANSWER), (self._picture("twin", _PHOTO),), ()]
        self.batch = tuple(
            self._request(*opening, question, start=n)
            for n, (opening, question) in enumerate(zip(openings, BATCH_QUESTIONS, strict=True))
        )
        self.timed_page = self._timed("one user", _PAGE)
        self.timed_users = [self._timed(f"user {number}", _PHOTO) for number in range(USERS)]

    @property
    def compared(self) -> tuple[Request, ...]:
        return self.picture, self.follow_up, self.pages, self.video, *self.batch

    def lengthened(self, request: Request, tokens: int) -> Request:
        return replace(request, forced_tokens=self._dictated(tokens), top_logprobs=0)

    def _timed(self, owner: str, size: Size) -> Request:
        """With a picture of its own, which no cache holds."""
        request = self._request(self._picture(owner, size), BATCH_QUESTIONS[0])
        return replace(self.lengthened(request, TIMED_TOKENS), owner=owner)

    def _request(self, *parts: Part, start: int = 0) -> Request:
        tokens = self._dictated(COMPARED_TOKENS, start)
        turns = (PromptTurn("user", parts),)
        return Request(turns, self._detail, top_logprobs=ALTERNATIVES, forced_tokens=tokens)

    def _dictated(self, tokens: int, start: int = 0) -> tuple[int, ...]:
        return tuple(islice(cycle(self._answer), start, start + tokens))

    def _picture(self, seed: str, size: Size) -> Picture:
        """Print on patches of colour: on white, one part of a page would pass for another."""
        size = round(size[0] * self._scale), round(size[1] * self._scale)
        colours = Image.frombytes("RGB", (12, 12), random.Random(seed).randbytes(12 * 12 * 3))
        return Picture(ImageChops.multiply(draw_page(seed, size), colours.resize(size)))
