"""Queue one or more answers to a whole conversation, and follow them as they are written."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from vlm_demo.backends.contract import Backend, Clip, Request, Spec, Stream
from vlm_demo.core.errors import InputError, TooLongError, VlmDemoError
from vlm_demo.core.events import Done, Text, Token
from vlm_demo.core.options import DETAILS, ChatOptions, Detail
from vlm_demo.prompt.planning import Framing, Plan
from vlm_demo.prompt.sources import PHOTO_PIXELS
from vlm_demo.prompt.verbatim import Said, plan_verbatim
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.streams import Action, merge
from vlm_demo.tasks.workspace import Cancelled, Upload, Workspace, workspace

_MOST_CHARS_A_TOKEN = 64  # text beyond this is refused without the wait for its tokens
_VERDICT_S = 5  # the longest wait for a server to take or refuse a request


@dataclass(frozen=True)
class Order:
    model: str
    messages: tuple[Said[Upload], ...]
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


def start_completion(chat: ChatTask, data_dir: Path, order: Order, action: Action) -> Completion:
    """Returns once every answer is queued, so a refusal comes before any of them."""
    options, messages = order.options, order.messages
    options.sampling.check(chat.limits)
    with workspace(chat, data_dir, action) as space:
        prefix = [Said[Upload]("assistant", (order.answer_prefix,))] if order.answer_prefix else []
        space.check([*messages, *prefix])
        backend = chat.backend_for(order.model)
        if order.answer_prefix and not backend.spec.continues:
            raise InputError(f"{order.model} cannot continue an answer that has been begun.")
        detail = highest_detail(order.details, options.detail or backend.spec.default_detail)
        plan = _plan(space, backend, replace(order, options=replace(options, detail=detail)))
        space.check_wanted()
    action.expect(order.samples, options.sampling.max_tokens)
    streams = [action.start(backend, _nth(plan.request, n)) for n in range(order.samples)]
    steps = _once_accepted(_follow(order, streams, action), streams)
    return Completion(plan.notes, steps)


def _plan(space: Workspace, backend: Backend, order: Order) -> Plan:
    """What does not fit is refused, as early as it can be told."""
    spec, options = backend.spec, order.options
    length = sum(len(text) for message in order.messages for text in message.texts)
    if length > spec.context_tokens * _MOST_CHARS_A_TOKEN:
        raise TooLongError(
            f"The messages have {length:,} characters, too many for the context of"
            f" {spec.context_tokens:,} tokens in {spec.name}; shorten the conversation."
        )
    messages = [message.with_files(space.receive) for message in order.messages]
    framing = Framing(answer_prefix=order.answer_prefix, top_logprobs=order.top_logprobs)
    build = partial(plan_verbatim, space.chat.planner, backend, messages)

    def check(so_far: Request) -> None:
        space.check_wanted()
        _check_tokens(spec, backend.prepare(so_far).prompt_tokens, "at least ")
        _check_pixels(so_far, space.chat.limits.files * PHOTO_PIXELS)

    if not options.pictures_only and any(f.kind == "pdf" for m in messages for f in m.files):
        build(replace(options, pictures_only=True), space.passwords, framing, check)  # before OCR
    plan = build(options, space.passwords, framing, check)
    _check_tokens(spec, plan.prepared.prompt_tokens)
    return plan


def _check_tokens(spec: Spec, tokens: int, bound: str = "") -> None:
    if tokens >= spec.context_tokens:
        raise TooLongError(
            f"The prompt has {bound}{tokens:,} tokens, which leaves no room for an answer in the"
            f" context of {spec.context_tokens:,} tokens in {spec.name}; shorten the conversation,"
            ' lower the detail, or send fewer pictures or pages (a file part takes "pages":'
            ' "1,3-5").'
        )


def _check_pixels(request: Request, most: int) -> None:
    shown = (part for turn in request.turns for part in turn.parts if not isinstance(part, str))
    images = chain.from_iterable(p.frames if isinstance(p, Clip) else [p.image] for p in shown)
    if sum(image.width * image.height for image in images) > most:
        raise InputError(
            f"The pictures and pages are over the limit of {most / 1e6:,g} megapixels"
            " together; send fewer or smaller ones."
        )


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
    deadline, early = time.monotonic() + _VERDICT_S, list[Step]()
    while not early and time.monotonic() < deadline and any(s.awaits_verdict() for s in streams):
        early = next(steps)
    return chain([early], steps)


def _follow(order: Order, streams: Sequence[Stream], action: Action) -> Iterator[list[Step]]:
    unspoken: list[list[Token]] = [[] for _ in streams]
    unfinished, lacks_scores = len(streams), order.top_logprobs > 0
    for arrivals in merge(dict(enumerate(streams)), action):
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
