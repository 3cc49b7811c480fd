"""A backend that says what it is told to, for tests of the layers above the model."""

import re
import threading

from vlm_demo.backends.contract import Clip, Picture, Prepared, Scaled, Spec
from vlm_demo.core.events import Done, Status, Text, Timings, Token, Usage

PICTURE_TOKENS = 100
LONGEST_SIDE = {"low": 512, "medium": 1024, "high": 2048}


def prompt_of(request):
    """The turns; an answer prefix is left out."""

    def show(part):
        if isinstance(part, Clip):
            return "<frame>" * len(part.frames)
        return "<picture>" if isinstance(part, Picture) else part

    return "\n".join(f"[{turn.role}]{''.join(map(show, turn.parts))}" for turn in request.turns)


class ScriptedBackend:
    """A word is a token. `script(request)` gives a text, or texts and an exception to raise."""

    def __init__(self, script=lambda request: "An answer.", delay_s=0.0, **spec):
        self.script = script
        self.delay_s = delay_s
        self.requests = []
        self.streams = []
        defaults = {
            "name": "scripted",
            "family": "Scripted",
            "context_tokens": 4000,
            "default_detail": "medium",
            "details": ("low", "medium", "high"),
            "max_frames": 8,
            "single_picture": False,
        }
        self.spec = Spec(**{**defaults, **spec})

    @property
    def last_prompt(self):
        return prompt_of(self.requests[-1])

    def prepare(self, request):
        images = []
        for part in (part for turn in request.turns for part in turn.parts):
            if not isinstance(part, str):
                images += part.frames if isinstance(part, Clip) else [part.image]
        shapes = []
        for image in images:
            scale = min(1, LONGEST_SIDE[request.detail] / max(image.size))
            size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
            shapes.append(Scaled(size, size))
        prompt = prompt_of(request)
        return Prepared(prompt, len(prompt.split()) + PICTURE_TOKENS * len(images), tuple(shapes))

    def stream(self, request):
        self.requests.append(request)
        tokens = self.prepare(request).prompt_tokens
        self.streams.append(_Stream(self.script(request), request, tokens, self.delay_s))
        return self.streams[-1]


class _Stream:
    def __init__(self, script, request, prompt_tokens, delay_s):
        self.cancelled = threading.Event()
        self._events = self._play(script, request, prompt_tokens, delay_s)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._events)

    def cancel(self):
        self.cancelled.set()

    def awaits_verdict(self):
        return False

    def _play(self, script, request, prompt_tokens, delay_s):
        yield Status("Reading")
        count, reason = 0, "stop"
        for item in [script] if isinstance(script, str) else script:
            if isinstance(item, Exception):
                raise item
            for word in re.findall(r"\s*\S+|\s+", item):
                if self.cancelled.wait(delay_s) or count == request.sampling.max_tokens:
                    reason = "cancelled" if self.cancelled.is_set() else "length"
                    break
                count += 1
                yield Token(
                    count, word.encode(), -0.1, (Token(0, b" or", -3.0),) * request.top_logprobs
                )
                yield Text(word)
        yield Done(reason, Usage(prompt_tokens, count), Timings(0.5, 20.0))
