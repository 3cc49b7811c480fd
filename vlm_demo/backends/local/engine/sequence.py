"""One request inside the engine: how far it has been read, and how its tokens are chosen."""

import time
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from vlm_demo.backends.families.base import Features, View
from vlm_demo.backends.local.engine.caches import view_key
from vlm_demo.backends.local.engine.decoder import Chunk, Decoder
from vlm_demo.backends.local.engine.keyvalues import KeyValues, Mark
from vlm_demo.backends.local.jobs import Job
from vlm_demo.backends.local.sampler import (
    answer_room,
    checked_logprobs,
    choosers,
    repetition_penalty,
    stop_ids,
)
from vlm_demo.core.events import Done, FinishReason, Status, Usage


@dataclass(eq=False)
class Sight:
    """A view in its place in a prompt."""

    view: View
    key: bytes
    places: list[int]  # of the tokens that its features replace
    features: Features | None = None


class Sequence:
    def __init__(self, job: Job, model: Any, decoder: Decoder) -> None:
        assert job.request and job.prompt
        self._started_at = time.perf_counter()
        self.job = job
        self._request = request = job.request
        self._decoder = decoder
        family, prompt = job.family, job.prompt
        self._token_ids = list(prompt.token_ids)
        self._positions = family.positions(model, prompt)
        self._stop_ids = stop_ids(model, family)
        self._max_tokens = answer_room(family, prompt, request)
        self._processors = choosers(request, len(prompt.token_ids), job.constraint, self._stop_ids)
        penalty = repetition_penalty(request.sampling, model.generation_config.repetition_penalty)
        if penalty != 1:
            self._processors.insert(0, RepetitionPenaltyLogitsProcessor(penalty))
        self._status = ""
        self._cached_tokens = 0
        self.prompt_tokens = len(prompt.token_ids)
        self.sights = [
            Sight(view, view_key(family, view, job.owner), places)
            for view, places in zip(prompt.views, family.places(prompt), strict=True)
        ]
        keys = {place: sight.key for sight in self.sights for place in sight.places}
        first, *rest = (keys.get(place, token) for place, token in enumerate(prompt.token_ids))
        # Two owners never start alike, so neither can tell from its speed what the other sent.
        self.marks: list[Mark] = [(job.owner, first), *rest]
        self.cache: KeyValues | None = None  # None until it has its turn to read
        self.finish_reason: FinishReason | None = None

    @property
    def length(self) -> int:
        return len(self.cache.marks) if self.cache is not None else 0

    @property
    def is_reading(self) -> bool:
        return self.length < self.prompt_tokens

    @property
    def reusable_marks(self) -> list[Mark]:
        """The last token must go through the model, as its logits are not cached."""
        return self.marks[: self.prompt_tokens - 1]

    @property
    def ready_tokens(self) -> int:
        """How many can go through the model before another picture is needed."""
        sight = self.unseen(self.length)
        return max(0, (sight.places[0] if sight else len(self.marks)) - self.length)

    def unseen(self, position: int) -> Sight | None:
        """The first view from this position on that has yet to go through the vision tower."""
        waiting = (s for s in self.sights if s.features is None and s.places[-1] >= position)
        return next(waiting, None)

    def attach(self, cache: KeyValues) -> None:
        self.cache, self._cached_tokens = cache, len(cache)

    def report(self, position: int) -> None:
        sight = self.unseen(position)
        status = f"Reading {sight.view.label}" if sight else "Reading the question"
        if status != self._status:
            self._status = status
            self.job.streamer.send(Status(status))

    def chunk(self, count: int) -> Chunk:
        assert self.cache is not None
        start, end = self.length, self.length + count
        embeddings = self._decoder.embed(self._token_ids[start:end])
        if not self.is_reading:
            position = self._positions[..., -1:] + (end - self.prompt_tokens)
            return Chunk(self.cache, embeddings, position)
        additions = self._place_features(embeddings, start, end)
        scored = end == self.prompt_tokens and not self.job.background
        return Chunk(self.cache, embeddings, self._positions[..., start:end], additions, scored)

    def advance(self, count: int, logits: torch.Tensor | None) -> None:
        """Take in the result of a chunk."""
        assert self.cache is not None
        self.cache.marks += self.marks[self.length : self.length + count]
        if logits is not None:
            self._write(logits)
        elif not self.is_reading:
            self.finish_reason = "stop"

    def done(self) -> Done:
        streamer = self.job.streamer
        usage = Usage(self.prompt_tokens, len(streamer.token_ids), self._cached_tokens)
        return Done(self.finish_reason or "cancelled", usage, streamer.timings(self._started_at))

    def _place_features(self, rows: torch.Tensor, start: int, end: int) -> torch.Tensor | None:
        """Overwrite the placeholders' rows, and give anything to be added inside the layers."""
        additions = None
        for sight in self.sights:
            first, last = bisect_left(sight.places, start), bisect_left(sight.places, end)
            if first == last:
                continue
            assert sight.features
            places = [place - start for place in sight.places[first:last]]
            rows[places] = sight.features.embeddings[first:last].to(rows.dtype)
            for layer, extra in enumerate(sight.features.per_layer):
                if additions is None:
                    additions = rows.new_zeros(len(sight.features.per_layer), *rows.shape)
                additions[layer, places] = extra[first:last].to(rows.dtype)
        return additions

    def _write(self, logits: torch.Tensor) -> None:
        logprobs = checked_logprobs(logits, self._decoder.shape.dtype)
        scores = logits[None]
        if self._processors:
            token_ids = torch.tensor([self._token_ids])
            for processor in self._processors:
                scores = processor(token_ids, scores)
        token_id = int(scores.argmax())
        self._token_ids.append(token_id)
        self.marks.append(token_id)
        streamer = self.job.streamer
        streamer.send_scored(token_id, logprobs, self._request.top_logprobs)
        stops = streamer.stopped or token_id in self._stop_ids
        if len(streamer.token_ids) == self._max_tokens or (
            stops and not self._request.forced_tokens
        ):
            self.finish_reason = "stop" if stops else "length"
