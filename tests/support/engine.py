"""Drives the fast engine step by step on the test's own thread, so nothing depends on timing."""

import pytest
import torch

from tests.support.generation import drain, family_of, new_model
from vlm_demo.backends.local.caches import Caches
from vlm_demo.backends.local.conversions import Conversions
from vlm_demo.backends.local.engine.compiled import CompiledDecoder
from vlm_demo.backends.local.engine.decoder import EagerDecoder
from vlm_demo.backends.local.engine.kernels import choose_kernels
from vlm_demo.backends.local.engine.scheduler import Scheduler
from vlm_demo.backends.local.engine.tower import prepare_tower
from vlm_demo.backends.local.jobs import Job
from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.backends.local.sampler import constraint_for
from vlm_demo.backends.progress import Progress
from vlm_demo.core.events import Token

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Engine:
    def __init__(
        self,
        architecture,
        model=None,
        kernels=None,
        device="cpu",
        cache=10**8,
        working=10**8,
        batch=0,
        converted=None,  # a folder for 8-bit weights
    ):
        self.family = family_of(architecture)
        self.model = (model or new_model(architecture)).to(device)
        kernels = kernels or choose_kernels(Hardware(device, True), self.model.dtype)
        kept = converted and Conversions(converted / "kept/model", "1", Progress("tiny", print))
        with torch.inference_mode():
            prepare_tower(self.model, self.family, kernels, kept)
            decoder = (
                CompiledDecoder(self.model, kept) if kept else EagerDecoder(self.model, kernels)
            )
        self.scheduler = Scheduler(self.model, decoder, working, batch)
        self.caches = self.scheduler.caches = Caches(cache)
        self.outcomes = {}
        self.vision_layers = 0  # run so far
        self.passes = []  # for each eager pass of the language model, the rows of each sequence
        self._count_work()

    def job(self, request):
        job = Job("tiny", self.family, request, self.family.prompt(request))
        job.constraint = constraint_for(self.family, request)
        job.streamer.timeout = 0
        return job

    def add(self, request):
        self.scheduler.add(job := self.job(request))
        return job

    def step(self):
        for job, outcome in self.scheduler.step():
            self.outcomes[job] = outcome
            job.streamer.send(outcome)

    def step_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.step()
        raise AssertionError("the engine is stuck")

    def finish(self, job):
        self.step_until(lambda: job in self.outcomes)
        return drain(job.streamer)

    def answer(self, request):
        return self.finish(self.add(request))

    def answers(self, *requests):
        return [self.finish(job) for job in [self.add(request) for request in requests]]

    @property
    def rows(self):
        return sum(map(sum, self.passes))

    def _count_work(self):
        def count_layer(*_):
            self.vision_layers += 1

        def count_rows(chunks):
            self.passes.append([len(chunk.embeddings) for chunk in chunks])
            return forward(chunks)

        tower = self.model.get_encoder(modality="image")
        for layer in next(m for m in tower.modules() if isinstance(m, torch.nn.ModuleList)):
            layer.register_forward_hook(count_layer)
        forward = self.scheduler._decoder.forward
        self.scheduler._decoder.forward = count_rows


def scores(answer):
    """The log-probability of each token and of each of its alternatives."""
    return [t.logprob for token in answer.of(Token) for t in (token, *token.alternatives)]


def assert_same(found, expected, tolerance=2e-3):
    assert found.ids == expected.ids != []
    assert scores(found) == pytest.approx(scores(expected), abs=tolerance)
    assert (found.text, found.done.finish_reason) == (expected.text, expected.done.finish_reason)
    assert found.done.usage.prompt_tokens == expected.done.usage.prompt_tokens
