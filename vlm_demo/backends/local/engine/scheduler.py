"""Runs requests together. Each step is one vision layer and one pass of the language model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.families.base import Features
from vlm_demo.backends.local.engine.caches import Caches
from vlm_demo.backends.local.engine.decoder import Decoder
from vlm_demo.backends.local.engine.kernels import Kernels
from vlm_demo.backends.local.engine.keyvalues import capacity_for, shared_length
from vlm_demo.backends.local.engine.sequence import Sequence, Sight
from vlm_demo.backends.local.engine.vision import Reading, prepare_tower
from vlm_demo.backends.local.jobs import Job, Outcome, explain
from vlm_demo.core.errors import ModelError

MAX_SEQUENCES = 8
SPARE_SEQUENCES = 4  # for owners with none running, or one owner's long answers would hold them up
_CPU_CHUNK_TOKENS = 256  # of prompts in a step, for which everybody else's next token waits
_GPU_CHUNK_TOKENS = 2048
_WORTH_WAITING_TOKENS = 16  # fewer are read again sooner than waited for


class Scheduler:
    """Takes the model over: `generate` cannot run on it afterwards. Used by one thread only.

    Running sequences may fill `working_bytes` and then borrow from `cache_bytes`.
    """

    @torch.inference_mode()
    def __init__(self, model: Any, kernels: Kernels, cache_bytes: int, working_bytes: int) -> None:
        self._model = model
        self._decoder = Decoder(model, kernels)
        prepare_tower(model, kernels)
        self.caches = Caches(self._decoder.shape, cache_bytes)
        self._working_bytes = working_bytes
        on_cpu = self._decoder.shape.device.type == "cpu"
        self._chunk_tokens = _CPU_CHUNK_TOKENS if on_cpu else _GPU_CHUNK_TOKENS
        self._sequences: list[Sequence] = []
        self._readings: dict[bytes, Reading] = {}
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
        self._read_a_layer()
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

    def _read_a_layer(self) -> None:
        """Requests take turns by whole pictures: few are half-read, and a PDF holds nobody up."""
        waiting = (s for s in self._active if s.cache is not None and not s.ready_tokens)
        if not (sequence := next(waiting, None)) or not (sight := sequence.unseen(sequence.length)):
            return
        with self._failing([sequence]):
            encode = partial(sequence.job.family.encode, self._model, sight.view, in_tiles=True)
            reading = self._readings.pop(sight.key, None) or Reading(encode)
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
            if sequence.is_reading and (count := min(ready[sequence], left)):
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
        logits = self._decoder.forward(chunks) if chunks else []
        if len(plan) > 1 and not all(row is None or row.isfinite().all() for row in logits):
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
                self.caches.keep(cache)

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
