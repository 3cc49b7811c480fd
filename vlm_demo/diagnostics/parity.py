"""Feeds the reference's answer to the fast engine, and compares their scores at every step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from vlm_demo.backends.contract import Backend, ModelStatus, Request
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.events import Event, Status, Token
from vlm_demo.core.messages import Message
from vlm_demo.core.options import Sampling
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.tolerance import default_tolerance
from vlm_demo.prompt.planning import Planner

RequestFor = Callable[[Backend], tuple[Request, Sequence[str]]]

TOP = 5
LOOKED_UP = 50  # so that each side's top five can be found among the other's scores

_LOOSE = "Rounding can hide a small fault; the strict check is --dtype float32 with no --quantize."


@dataclass(frozen=True)
class Step:
    """The same token on both sides, each with its own alternatives, likeliest first."""

    reference: Token
    engine: Token

    @property
    def gap(self) -> float:
        """Scores are paired by token and not by rank, so a near-tie that flips costs little."""
        tops = (*self.reference.alternatives[:TOP], *self.engine.alternatives[:TOP])
        return max(abs(_score(self.reference, t.id) - _score(self.engine, t.id)) for t in tops)

    @property
    def same_choice(self) -> bool:
        return self.reference.alternatives[0].id == self.engine.alternatives[0].id


@dataclass(frozen=True)
class Parity:
    model: str
    dtype: str
    quantize: str
    tolerance: float
    steps: tuple[Step, ...]
    notes: tuple[str, ...]

    @property
    def first_divergence(self) -> int | None:
        """The index of the first step past the tolerance."""
        return next((n for n, step in enumerate(self.steps) if step.gap > self.tolerance), None)

    @property
    def match(self) -> bool:
        return self.first_divergence is None

    @property
    def max_gap(self) -> float:
        return max(step.gap for step in self.steps)


@dataclass(frozen=True)
class ParityTask:
    open_pool: Callable[[Settings], ModelPool]
    planner: Planner
    report: Callable[[str], None]

    def compare(
        self,
        settings: Settings,
        request_for: RequestFor,
        tolerance: float | None = None,
    ) -> Parity:
        """`request_for` gives a greedy request, and notes about it.

        Each side has a pool of its own, which is closed before the other loads.
        """
        if settings.engine == "reference":
            raise InputError("Parity checks the fast engine; leave out --engine reference.")
        check_tolerance(tolerance)
        tested = settings.model_copy(update={"engine": "fast"})
        untouched = settings.model_copy(update={"engine": "reference", "quantize": "none"})
        with closing(self.open_pool(tested)) as pool:
            name = pool.default_model()
            backend = pool.backend(name)
            require_fast_engine(pool.status(name))  # as planned, before the reference's long run
            request, request_notes = request_for(backend)
            request = replace(request, top_logprobs=LOOKED_UP)
            with closing(self.open_pool(untouched)) as own_pool:
                expected = self._tokens("Reference", own_pool.backend(name).stream(request))
            forced = replace(request, forced_tokens=tuple(token.id for token in expected))
            found = self._tokens("Engine", backend.stream(forced))
            status = require_fast_engine(pool.status(name))
        if not expected or tuple(token.id for token in found) != forced.forced_tokens:
            raise ModelError(
                f"The fast engine did not repeat the {len(expected)} tokens that it was given for"
                f" {name}, so it is faulty; use --engine reference."
            )
        if tolerance is None:
            tolerance = default_tolerance(status.dtype, status.quantize)
        steps = tuple(map(Step, expected, found))
        strict = (status.dtype, status.quantize) == ("float32", "none")
        notes = tuple(dict.fromkeys((*request_notes, *status.notes, *([] if strict else [_LOOSE]))))
        return Parity(name, status.dtype, status.quantize, tolerance, steps, notes)

    def plan(
        self,
        question: Message,
        settings: Settings,
        passwords: Mapping[str, str],
        backend: Backend,
    ) -> tuple[Request, Sequence[str]]:
        greedy = replace(settings.chat_options, sampling=Sampling(settings.max_tokens))
        planning = self.planner.plan(backend, [question], greedy, passwords)
        while True:
            try:
                self.report(next(planning).text)
            except StopIteration as finished:
                return finished.value.request, finished.value.notes

    def _tokens(self, side: str, events: Iterable[Event]) -> list[Token]:
        tokens = []
        for event in events:
            if isinstance(event, Token):
                tokens.append(event)
            elif isinstance(event, Status):
                self.report(f"{side}: {event.text}")
        return tokens


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise InputError(f"The tolerance must be 0 or more, not {tolerance:g}.")


def require_fast_engine(status: ModelStatus) -> ModelStatus:
    if status.engine != "fast":
        raise ModelError(
            f"The fast engine fell back to the reference for {status.entry.name}, so there is"
            f" nothing to compare. {' '.join(status.notes)}".strip()
        )
    return status


def _score(chosen: Token, token_id: int) -> float:
    """A token that is not listed scores at most what the last one does."""
    listed = (token for token in chosen.alternatives if token.id == token_id)
    return next(listed, chosen.alternatives[-1]).logprob


def text_of(token: Token) -> str:
    return token.data.decode(errors="backslashreplace")


def as_json(parity: Parity) -> dict[str, Any]:
    def scores(tokens: Sequence[Token]) -> list[dict[str, Any]]:
        return [{"id": t.id, "token": text_of(t), "logprob": t.logprob} for t in tokens[:TOP]]

    steps = [
        {
            "step": index,
            "id": step.reference.id,
            "token": text_of(step.reference),
            "gap": step.gap,
            "same_choice": step.same_choice,
            "reference": scores(step.reference.alternatives),
            "engine": scores(step.engine.alternatives),
        }
        for index, step in enumerate(parity.steps)
    ]
    return {
        "match": parity.match,
        "tokens_compared": len(steps),
        "first_divergence": parity.first_divergence,
        "max_logprob_gap": parity.max_gap,
        "tolerance": parity.tolerance,
        "model": parity.model,
        "dtype": parity.dtype,
        "quantize": parity.quantize,
        "notes": list(parity.notes),
        "steps": steps,
    }
