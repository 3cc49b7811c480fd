"""Queue one or more answers to a whole conversation, and follow them as they are written."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from vlm_demo.backends.contract import Request, Stream
from vlm_demo.backends.remote.stream import RemoteStream
from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Done, Text, Token
from vlm_demo.core.options import DETAILS, ChatOptions, Detail
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.completing.prompt import PromptBuilder
from vlm_demo.tasks.completing.workspace import Cancelled, Said, workspace
from vlm_demo.tasks.streams import Cancellation, merge

_VERDICT_S = 5  # the longest wait for a server to take or refuse a request


@dataclass(frozen=True)
class Order:
    model: str
    messages: tuple[Said, ...]
    options: ChatOptions  # its system prompt applies where the messages have none
    details: tuple[Detail | None, ...] = ()  # asked for single pictures; None is the default
    samples: int = 1
    top_logprobs: int = 0
    answer_prefix: str = ""


@dataclass(frozen=True)
class Step:
    """More of one answer: text with the tokens that spell it, or its end."""

    index: int
    text: str = ""
    tokens: tuple[Token, ...] = ()
    done: Done | None = None


@dataclass(frozen=True)
class Completion:
    notes: tuple[str, ...]
    # Several times a second, with whatever is new. Raises if any answer fails or is stopped.
    steps: Iterator[list[Step]]


def start_completion(
    chat: ChatTask, data_dir: Path, order: Order, cancellation: Cancellation
) -> Completion:
    """Returns once every answer is queued, so a refusal comes before any of them."""
    options, messages = order.options, order.messages
    options.sampling.check(chat.limits)
    with workspace(chat, data_dir, cancellation) as space:
        prefix = [Said("assistant", (order.answer_prefix,))] if order.answer_prefix else []
        space.check([*messages, *prefix])
        backend = chat.backend_for(order.model)
        if order.answer_prefix and not backend.spec.continues:
            raise InputError(f"{order.model} cannot continue an answer that has been begun.")
        if options.system.strip() and all(message.role != "system" for message in messages):
            messages = (Said("system", (options.system,)), *messages)
        detail = highest_detail(order.details, options.detail or backend.spec.default_detail)
        blank = Request((), detail, options.sampling, order.top_logprobs, order.answer_prefix)
        blank = replace(blank, owner=cancellation.owner)
        builder = PromptBuilder(space, backend, blank)
        request = builder.build(messages, options.pictures_only)
        space.check_wanted()
    cancellation.expect(order.samples, options.sampling.max_tokens)
    streams = [cancellation.start(backend, _nth(request, n)) for n in range(order.samples)]
    steps = _once_accepted(_follow(order, streams, cancellation), streams)
    return Completion(tuple(dict.fromkeys(builder.notes)), steps)


def highest_detail(asked: Sequence[Detail | None], default: Detail) -> Detail:
    """A request has one level, so that no picture gets less than was asked for it."""
    return max((detail or default for detail in asked), key=DETAILS.index, default=default)


def _nth(request: Request, index: int) -> Request:
    """Not seed + index, or the answers to neighbouring seeds would overlap."""
    seed = request.sampling.seed
    if seed is None or not index:
        return request
    own = random.Random(f"{seed} {index}").getrandbits(63)
    return replace(request, sampling=replace(request.sampling, seed=own))


def _once_accepted(steps: Iterator[list[Step]], streams: Sequence[Stream]) -> Iterator[list[Step]]:
    """A server may yet refuse a request that was queued, and that should be raised here too."""
    remote = [stream for stream in streams if isinstance(stream, RemoteStream)]
    deadline, early = time.monotonic() + _VERDICT_S, list[Step]()
    while not early and time.monotonic() < deadline and any(s.awaits_verdict() for s in remote):
        early = next(steps)
    return chain([early], steps)


def _follow(
    order: Order, streams: Sequence[Stream], cancellation: Cancellation
) -> Iterator[list[Step]]:
    unspoken: list[list[Token]] = [[] for _ in streams]
    unfinished, lacks_scores = len(streams), order.top_logprobs > 0
    for arrivals in merge(dict(enumerate(streams)), cancellation):
        steps: list[Step] = []
        for index, event in arrivals:
            tokens = unspoken[index]
            match event:
                case VlmDemoError():
                    yield steps
                    raise event
                case Token():
                    tokens.append(event)
                    lacks_scores = False
                case Text() if lacks_scores:
                    raise InputError(f"The server behind {order.model} gives no logprobs.")
                case Text():
                    steps.append(Step(index, event.text, tuple(tokens)))
                    tokens.clear()
                case Done(finish_reason="stop" | "length"):
                    # The token that ends an answer is no part of it; half a character is.
                    if tokens and event.finish_reason == "length":
                        steps.append(Step(index, "", tuple(tokens)))
                    steps.append(Step(index, done=event))
                    unfinished -= 1
        yield steps
    if unfinished:
        raise Cancelled
