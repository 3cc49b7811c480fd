"""Asks a local model and a server the same thing, and compares them until their answers part."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from vlm_demo.backends.contract import Backend, Request
from vlm_demo.backends.remote import RemoteModels
from vlm_demo.backends.router import ModelRouter
from vlm_demo.core.events import Status, Token
from vlm_demo.diagnostics.parity import (
    LOOKED_UP,
    TOP,
    RequestFor,
    check_tolerance,
    text_of,
)
from vlm_demo.diagnostics.tolerance import default_tolerance
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.streams import Action

_NO_SCORES = "The server gives no log-probabilities, so only the texts were compared."
_ROUNDING = (
    "The tolerance suits {dtype} on both sides. If the server runs in another dtype, give the"
    " same --dtype, or a --tolerance."
)


@dataclass(frozen=True)
class ServerStep:
    """What each side chose after the same tokens. Tokens are paired by their text."""

    reference: Token
    server: Token

    @property
    def same_choice(self) -> bool:
        """Servers respell a part of a character, and a leading space, so the texts judge those."""
        ours, theirs = _spelling(self.reference), _spelling(self.server)
        return self._is_fragment or ours.lstrip(" ") == theirs.lstrip(" ")

    @property
    def _is_fragment(self) -> bool:
        return "\ufffd" in _spelling(self.reference)

    @property
    def gap(self) -> float:
        """Over the tokens that both list: a server may spell a control token in its own way."""
        if self._is_fragment:
            return 0.0
        ours, theirs = (_scores(token) for token in (self.reference, self.server))
        return max((abs(ours[text] - theirs[text]) for text in ours.keys() & theirs), default=0.0)


@dataclass(frozen=True)
class ServerParity:
    model: str
    server_model: str
    tolerance: float
    steps: tuple[ServerStep, ...]  # up to and with the first divergence
    first_divergence: int | None
    answers: tuple[str, str]  # the reference's and the server's
    notes: tuple[str, ...]

    @property
    def match(self) -> bool:
        return self.first_divergence is None

    @property
    def max_gap(self) -> float | None:
        return max((step.gap for step in self.steps), default=None)


@dataclass(frozen=True)
class ServerParityTask:
    pool: ModelRouter
    servers: RemoteModels
    action: Action
    report: Callable[[str], None]

    def compare(
        self,
        request_for: RequestFor,
        tolerance: float | None = None,
    ) -> ServerParity:
        """`request_for` gives a greedy request, and notes about it."""
        check_tolerance(tolerance)
        name = self.pool.default_model()
        with closing(self.servers):
            remote = self.servers.counterpart(name)  # first, as it fails soonest
            local = self.pool.backend(name)
            request, request_notes = request_for(local)
            request = remote.as_sent(request)
            theirs = self._ask("Server", remote, replace(request, top_logprobs=TOP))
        ours = self._ask("Reference", local, replace(request, top_logprobs=LOOKED_UP))
        status = self.pool.status(name)
        notes = [*request_notes, *status.notes]
        if tolerance is None:
            tolerance = default_tolerance(status.dtype, status.quantize)
            notes += [_ROUNDING.format(dtype=status.dtype)] if theirs.tokens else []
        steps, divergence = walk(ours, theirs, tolerance)
        notes += [] if theirs.tokens else [_NO_SCORES]
        notes += _prompt_notes(ours, theirs) if remote.counts_tokens else []
        answers = ours.text, theirs.text
        return ServerParity(
            name, remote.spec.name, tolerance, steps, divergence, answers, tuple(notes)
        )

    def _ask(self, side: str, backend: Backend, request: Request) -> Reply:
        reply = Reply(backend.spec.name)
        for event in self.action.start(backend, request):
            reply.apply(event)
            if isinstance(event, Status):
                self.report(f"{side}: {event.text}")
        return reply


def walk(ours: Reply, theirs: Reply, tolerance: float) -> tuple[tuple[ServerStep, ...], int | None]:
    """The steps that can be compared, and the index of the first that differs."""
    parting = None if ours.text == theirs.text else _parting_token(ours, theirs.text)
    steps: list[ServerStep] = []
    for (_, reference), (_, server) in zip(ours.tokens, theirs.tokens, strict=False):
        step = ServerStep(reference, server)
        if not step.same_choice and parting is None:
            break  # the same text in other tokens, or with another name for the end of the turn
        steps.append(step)
        if not step.same_choice or step.gap > tolerance or len(steps) - 1 == parting:
            return tuple(steps), len(steps) - 1
    return tuple(steps), parting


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


def as_json(parity: ServerParity) -> dict[str, Any]:
    def scores(token: Token) -> list[dict[str, Any]]:
        return [{"token": text_of(t), "logprob": t.logprob} for t in token.alternatives[:TOP]]

    steps = [
        {
            "step": index,
            "token": text_of(step.reference),
            "server_token": text_of(step.server),
            "gap": step.gap,
            "same_choice": step.same_choice,
            "reference": scores(step.reference),
            "server": scores(step.server),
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
        "server_model": parity.server_model,
        "answers": dict(zip(("reference", "server"), parity.answers, strict=True)),
        "notes": list(parity.notes),
        "steps": steps,
    }
