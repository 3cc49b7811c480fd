"""Runs requests together. Each step is some of a vision tower and a pass of the language model."""

import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.families.base import Features
from vlm_demo.backends.local.caches import Caches, Mark, Sight, marked, shared_length
from vlm_demo.backends.local.engine.decoder import Chunk, Decoder, EagerDecoder
from vlm_demo.backends.local.engine.graphs import Graphs
from vlm_demo.backends.local.engine.key_values import KeyValues, capacity_for
from vlm_demo.backends.local.engine.tower import Encoding
from vlm_demo.backends.local.jobs import Job, Outcome, explain
from vlm_demo.backends.local.sampler import (
    answer_room,
    checked_logprobs,
    choosers,
    repetition_penalty,
    stop_ids,
)
from vlm_demo.core.errors import ModelError
from vlm_demo.core.events import Done, FinishReason, Status, Usage

MAX_SEQUENCES = 8
SPARE_SEQUENCES = 4  # for owners with none running, or one owner's long answers would hold them up
_CPU_CHUNK_TOKENS = 256  # of prompts in a step, for which everybody else's next token waits
_GPU_CHUNK_TOKENS = 2048
_GPU_VISION_LAYERS = 64  # in a step, which is most pictures whole. On a CPU it is one
_WORTH_WAITING_TOKENS = 16  # fewer are read again sooner than waited for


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
        self.marks, self.sights = marked(family, prompt, job.owner)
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

    def attach(self, prefix: KeyValues | None) -> None:
        self.cache = prefix or KeyValues(self._decoder.shape, capacity_for(self.prompt_tokens))
        self._cached_tokens = len(self.cache)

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


class Scheduler:
    """Takes a model whose tower is prepared, and whose layers the decoder has. For one thread.

    Running sequences may fill `working_bytes` and then borrow from the caches' budget. On CUDA,
    half of `batch_bytes` is theirs too, and half is the graphs' buffer.
    """

    @torch.inference_mode()
    def __init__(self, model: Any, decoder: Decoder, working_bytes: int, batch_bytes: int) -> None:
        self._model = model
        self._decoder = decoder
        self._runs: Decoder | Graphs = decoder
        if batch_bytes and isinstance(decoder, EagerDecoder):
            self._runs = Graphs(decoder, batch_bytes // 2)
        self.caches = Caches[KeyValues](0)
        self._working_bytes = working_bytes + batch_bytes // 2
        on_cpu = decoder.shape.device.type == "cpu"
        self._chunk_tokens = _CPU_CHUNK_TOKENS if on_cpu else _GPU_CHUNK_TOKENS
        self._vision_layers = 1 if on_cpu else _GPU_VISION_LAYERS
        self._sequences: list[Sequence] = []
        self._readings: dict[bytes, Encoding] = {}
        self._ended: list[tuple[Job, Outcome]] = []

    def has_room(self, job: Job) -> bool:
        running = [s.job for s in self._sequences if not s.job.background]
        needed = sum(map(self._most_bytes, [*running, job]))
        fits = needed <= self._working_bytes + self.caches.prefix_budget
        newcomer = all(other.owner != job.owner for other in running)
        most = MAX_SEQUENCES + (SPARE_SEQUENCES if newcomer else 0)
        return not running or (fits and len(running) < most)

    @torch.inference_mode()
    def add(self, job: Job) -> None:
        self._sequences.append(Sequence(job, self._model, self._decoder))

    @torch.inference_mode()
    def step(self) -> list[tuple[Job, Outcome]]:
        """Do a little for everybody, and give the jobs that have ended."""
        for sequence in [s for s in self._sequences if s.job.cancelled.is_set()]:
            self._finish(sequence)
        self._set_background_aside()
        for sequence in self._active:
            if sequence.is_reading:
                with self._failing([sequence]):
                    self._line_up(sequence)
        self._lend()
        self._read_pictures()
        self._run(self._plan())
        self._drop_unwanted_readings(spare=1 if self.caches.budget else 0)
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        self._sequences.clear()
        self._drop_unwanted_readings(spare=0)

    @property
    def _active(self) -> list[Sequence]:
        return [s for s in self._sequences if not s.job.background] or self._sequences[:1]

    def _most_bytes(self, job: Job) -> int:
        return capacity_for(job.most_tokens) * self._decoder.shape.token_bytes

    def _lend(self) -> None:
        held = [s.cache.nbytes for s in self._sequences if s.cache is not None]
        # The reference would need the largest too, so that one never costs the others their caches.
        self.caches.lend(max(0, sum(held) - max([self._working_bytes, *held])))

    def _set_background_aside(self) -> None:
        """Its progress goes into the caches, where a real request can take it over."""
        for sequence in set(self._sequences) - set(self._active):
            self._shelve(sequence)

    def _line_up(self, sequence: Sequence) -> None:
        """Give it a cache, unless another request is about to read a good deal of its prompt."""
        if sequence.cache is None:
            marks = sequence.reusable_marks
            others = [s for s in self._sequences if s.cache is not None]
            running = [s.cache for s in others if s.cache is not None]
            position = self.caches.reusable(marks, running)
            coming = max((shared_length(marks, s.marks) for s in others), default=0)
            if coming < position + _WORTH_WAITING_TOKENS:
                sequence.attach(self.caches.start(marks, running))
        else:
            position = sequence.length
        for sight in sequence.sights:
            sight.features = sight.features or self.caches.features(sight.key)
        sequence.report(position)

    def _read_pictures(self) -> None:
        """Requests take turns by whole pictures: few are half-read, and a PDF holds nobody up."""
        for _ in range(self._vision_layers):
            waiting = (s for s in self._active if s.cache is not None and not s.ready_tokens)
            sequence = next(waiting, None)
            if not sequence or not (sight := sequence.unseen(sequence.length)):
                return
            self._read_a_layer(sequence, sight)

    def _read_a_layer(self, sequence: Sequence, sight: Sight) -> None:
        with self._failing([sequence]):
            encode = partial(sequence.job.family.encode, self._model, sight.view)
            reading = self._readings.pop(sight.key, None) or Encoding(encode)
            if features := reading.advance():
                self._share(sight, features)
                self._sequences.append(self._sequences.pop(self._sequences.index(sequence)))
                sequence.report(sequence.length)
            else:
                self._readings[sight.key] = reading

    def _share(self, sight: Sight, features: Features) -> None:
        if len(features.embeddings) != len(sight.places):
            raise ModelError(
                f"The model made {len(features.embeddings):,} tokens of {sight.view.label}, but"
                f" its processor expects {len(sight.places):,}; use the one it was trained with."
            )
        self.caches.keep_features(sight.key, features)
        for other in (other for sequence in self._sequences for other in sequence.sights):
            if other.key == sight.key:
                other.features = features

    def _drop_unwanted_readings(self, spare: int) -> None:
        """A spare one lets a request that replaces a cancelled one go on from where it was."""
        wanted = {sight.key for sequence in self._sequences for sight in sequence.sights}
        unwanted = [key for key in self._readings if key not in wanted]
        for key in unwanted[: max(0, len(unwanted) - spare)]:
            self._readings.pop(key).abandon()

    def _plan(self) -> dict[Sequence, int]:
        """A token for each answer, then the shortest prompts first: follow-ups overtake pages."""
        ready = {s: s.ready_tokens for s in self._active if s.cache is not None}
        plan = {sequence: 1 for sequence in ready if not sequence.is_reading}
        left = self._chunk_tokens
        for sequence in sorted(ready, key=ready.__getitem__):
            # A chunk waits rather than shrinks, or its rounding would depend on the others.
            count = min(ready[sequence], self._chunk_tokens)
            if sequence.is_reading and 0 < count <= left:
                plan[sequence] = count
                left -= count
        return plan

    def _run(self, plan: dict[Sequence, int]) -> None:
        logits = None
        # If a shared pass fails, each goes again alone, so that only the one at fault is lost.
        with self._failing(list(plan) if len(plan) == 1 else []):
            logits = self._forward(plan)
        if logits is None:
            for sequence in plan if len(plan) > 1 else ():
                self._run({sequence: plan[sequence]})
            return
        for sequence, scores in zip(plan, logits, strict=True):
            with self._failing([sequence]):
                sequence.advance(plan[sequence], scores)
                if sequence.finish_reason:
                    self._finish(sequence)

    def _forward(self, plan: dict[Sequence, int]) -> list[torch.Tensor | None]:
        chunks = [sequence.chunk(count) for sequence, count in plan.items()]
        logits = self._runs.forward(chunks) if chunks else []
        if len(plan) > 1 and not all(row is None or row.sum().isfinite() for row in logits):
            raise FloatingPointError  # no mask stops a NaN, so it may have been somebody else's
        return logits

    def _finish(self, sequence: Sequence) -> None:
        self._shelve(sequence)
        self._sequences.remove(sequence)
        self._ended.append((sequence.job, sequence.done()))

    def _shelve(self, sequence: Sequence) -> None:
        cache, sequence.cache = sequence.cache, None
        if cache is not None:
            self._lend()
            with self._failing([]):  # no answer is lost for want of memory to keep it in
                self.caches.keep(cache.alone())

    @contextmanager
    def _failing(self, sequences: list[Sequence]) -> Iterator[None]:
        """An exception ends these sequences, and nobody else's."""
        try:
            yield
        except Exception as error:
            for sequence in sequences:
                sequence.cache = None
                self._sequences.remove(sequence)
                self._ended.append((sequence.job, explain(sequence.job.name, error)))
            if loading.is_out_of_memory(error):
                error.__traceback__ = None  # which holds the tensors of the failed call
                self.caches.clear()
                self._drop_unwanted_readings(spare=0)
                loading.release_memory()
