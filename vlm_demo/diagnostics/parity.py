"""Compares one answer, step by step: an engine's or a server's with the model's own."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from vlm_demo.backends.contract import Backend, ModelStatus, Request
from vlm_demo.backends.local.comparison import LISTED, TOP, TokenPair, allowed_gap
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.backends.progress import Progress
from vlm_demo.backends.remote import RemoteModels
from vlm_demo.core.errors import ModelError
from vlm_demo.core.events import Status, Token
from vlm_demo.diagnostics.plain import PlainModel
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.reply import Reply

RequestFor = Callable[[Backend], tuple[Request, Sequence[str]]]  # a greedy one, with notes

_LOOSE = "Rounding can hide a small fault; the strict check is --dtype float32 with no --quantize."
_NO_SCORES = "The server gives no log-probabilities, so only the texts were compared."
_SAME_DTYPE = (
    "The tolerance suits {dtype} on both sides. If the server runs in another dtype, give the"
    " same --dtype, or a --tolerance."
)


@dataclass(frozen=True)
class Parity:
    side: str  # "engine" or "server"
    steps: Sequence[TokenPair]
    first_divergence: int | None
    tolerance: float
    notes: Sequence[str]
    facts: dict[str, Any]  # further fields of the JSON

    @property
    def match(self) -> bool:
        return self.first_divergence is None

    @property
    def max_gap(self) -> float | None:
        return max((step.gap for step in self.steps), default=None)

    def as_json(self) -> dict[str, Any]:
        def scores(chosen: Token) -> list[dict[str, Any]]:
            best = chosen.alternatives[:TOP]
            return [{"id": t.id, "token": text_of(t), "logprob": t.logprob} for t in best]

        steps = [
            {
                "step": index,
                "id": step.reference.id,
                "token": text_of(step.reference),
                f"{self.side}_token": text_of(step.other),
                "gap": step.gap,
                "same_choice": step.same_choice,
                "reference": scores(step.reference),
                self.side: scores(step.other),
            }
            for index, step in enumerate(self.steps)
        ]
        return {
            "match": self.match,
            "tokens_compared": len(steps),
            "first_divergence": self.first_divergence,
            "max_logprob_gap": self.max_gap,
            "tolerance": self.tolerance,
            **self.facts,
            "notes": list(self.notes),
            "steps": steps,
        }


@dataclass(frozen=True)
class ParityTask:
    runtime: Runtime
    request_for: RequestFor
    tolerance: float | None
    report: Callable[[str], None]

    def against_engine(self) -> Parity:
        """The engine is unloaded before an untouched copy of the model scores its answer."""
        # With no probe, which would keep a faulty engine from showing where it goes wrong.
        settings = self.runtime.settings.model_copy(update={"probe": False})
        with closing(ModelPool(self.runtime.catalog, settings)) as pool:
            name = pool.default_model()
            backend = pool.backend(name)
            request, request_notes = self.request_for(backend)
            reply = self._ask("Engine", backend, replace(request, top_logprobs=LISTED))
            status = pool.status(name)
        if settings.engine == "fast":
            require_fast_engine(status)
        tokens = [token for _, token in reply.tokens]
        forced = replace(request, forced_tokens=tuple(token.id for token in tokens))
        with closing(PlainModel(settings, status.dtype, Progress(name, self.report))) as plain:
            self.report("Reference: scoring the answer")
            steps = plain.yardstick([forced]).steps(forced, tokens)
        usual = allowed_gap(status.dtype, status.quantize)
        tolerance = usual if self.tolerance is None else self.tolerance
        divergence = next((n for n, step in enumerate(steps) if step.gap > tolerance), None)
        notes = [
            *request_notes,
            *status.notes,
            *([_LOOSE] if usual > allowed_gap("float32") else []),
        ]
        facts: dict[str, Any] = {"model": name, "engine": status.engine}
        facts |= {"dtype": status.dtype, "quantize": status.quantize}
        return Parity("engine", steps, divergence, tolerance, list(dict.fromkeys(notes)), facts)

    def against_server(self, address: str) -> Parity:
        """A server cannot be fed tokens, so the two are compared until their answers part."""
        pool, limits = self.runtime.pool, self.runtime.settings.limits
        name = pool.default_model()
        with closing(RemoteModels(self.runtime.catalog, address, limits)) as servers:
            remote = servers.counterpart(name)  # first, as it fails soonest
            local = pool.backend(name)
            request, request_notes = self.request_for(local)
            request = remote.as_sent(request)
            theirs = self._ask("Server", remote, replace(request, top_logprobs=TOP))
        ours = self._ask("Reference", local, replace(request, top_logprobs=LISTED))
        status, tolerance = pool.status(name), self.tolerance
        notes = [*request_notes, *status.notes]
        if tolerance is None:
            tolerance = allowed_gap(status.dtype, status.quantize)
            notes += [_SAME_DTYPE.format(dtype=status.dtype)] if theirs.tokens else []
        notes += [] if theirs.tokens else [_NO_SCORES]
        notes += _prompt_notes(ours, theirs) if remote.counts_tokens else []
        answers = {"reference": ours.text, "server": theirs.text}
        facts = {"model": name, "server_model": remote.spec.name, "answers": answers}
        return Parity("server", *walk(ours, theirs, tolerance), tolerance, notes, facts)

    def _ask(self, side: str, backend: Backend, request: Request) -> Reply:
        reply, action = Reply(backend.spec.name), self.runtime.begin("")
        try:
            for event in action.start(backend, request):
                reply.apply(event)
                if isinstance(event, Status):
                    self.report(f"{side}: {event.text}")
        finally:
            action.cancel()
        return reply


def require_fast_engine(status: ModelStatus) -> ModelStatus:
    if status.engine != "fast":
        raise ModelError(
            f"The fast engine fell back to the reference for {status.entry.name}, so there is"
            f" nothing to compare. {' '.join(status.notes)}".strip()
        )
    return status


def text_of(token: Token) -> str:
    return token.data.decode(errors="backslashreplace")


class ServerStep(TokenPair):
    """What each side chose after the same tokens. Tokens are paired by their text."""

    @property
    def same_choice(self) -> bool:
        """Servers respell a part of a character, and a leading space, so the texts judge those."""
        ours, theirs = _spelling(self.reference), _spelling(self.other)
        return "\ufffd" in ours or ours.lstrip(" ") == theirs.lstrip(" ")

    def differences(self, count: int) -> list[float]:
        """Over the tokens that both list: a server may spell a control token in its own way."""
        if "\ufffd" in _spelling(self.reference):
            return []
        ours, theirs = _scores(self.reference), _scores(self.other)
        return [ours[text] - theirs[text] for text in ours.keys() & theirs]


def walk(ours: Reply, theirs: Reply, tolerance: float) -> tuple[list[TokenPair], int | None]:
    """The steps that can be compared, and the index of the first that differs."""
    parting = None if ours.text == theirs.text else _parting_token(ours, theirs.text)
    steps: list[TokenPair] = []
    for (_, reference), (_, server) in zip(ours.tokens, theirs.tokens, strict=False):
        step = ServerStep(reference, server)
        if not step.same_choice and parting is None:
            break  # the same text in other tokens, or with another name for the end of the turn
        steps.append(step)
        if not step.same_choice or step.gap > tolerance or len(steps) - 1 == parting:
            return steps, len(steps) - 1
    return steps, parting


def _parting_token(ours: Reply, other: str) -> int:
    indent = len(ours.streamed) - len(ours.streamed.lstrip())
    differing = (n for n, (a, b) in enumerate(zip(ours.text, other, strict=False)) if a != b)
    shared = indent + next(differing, min(len(ours.text), len(other)))
    return max(0, sum(start <= shared for start, _ in ours.tokens) - 1)


def _spelling(token: Token) -> str:
    return token.data.decode(errors="replace")


def _scores(chosen: Token) -> dict[str, float]:
    """The likeliest of each spelling. Halves of characters look alike, so are left out."""
    tokens = sorted((chosen, *chosen.alternatives), key=lambda token: token.logprob)
    return {text: t.logprob for t in tokens if (text := _spelling(t)) and "\ufffd" not in text}


def _prompt_notes(ours: Reply, theirs: Reply) -> list[str]:
    here, there = (reply.answer().usage.prompt_tokens for reply in (ours, theirs))
    if here == there:
        return []
    return [
        f"The prompt has {here:,} tokens here and {there:,} on the server, so they differ in the"
        " chat template or in scaling pictures; --detail high is closest to a checkpoint's own."
    ]
