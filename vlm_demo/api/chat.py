"""POST /v1/chat/completions: queues the answers to a conversation, and follows them."""

import json
import random
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from vlm_demo.api import replies
from vlm_demo.api.endpoint import Work
from vlm_demo.api.replies import ApiError, ChunkChoice, Logprobs, quoted
from vlm_demo.api.shapes import ChatRequest, Json, Sampled
from vlm_demo.api.uploads import Uploads
from vlm_demo.backends.contract import Backend, Clip, Request, Spec, Stream
from vlm_demo.backends.grammar import ConstraintError
from vlm_demo.core.errors import InputError, TooLongError, VlmDemoError
from vlm_demo.core.events import Done, Text, Token, Usage
from vlm_demo.core.options import ChatOptions
from vlm_demo.core.settings import Settings
from vlm_demo.prompt.planning import Framing, Plan
from vlm_demo.prompt.sources import PHOTO_PIXELS
from vlm_demo.prompt.verbatim import Said, plan_verbatim
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Action, merge
from vlm_demo.tasks.workspace import Cancelled, Upload, Workspace

_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_PASSED_ON = ("temperature", "top_p", "seed", *_PENALTIES)
_LEAST_LOGPROB = -9999.0
_MOST_CHARS_A_TOKEN = 64  # text beyond this is refused without the wait for its tokens
_VERDICT_S = 5  # the longest wait for a server to take or refuse a request


def start_chat(runtime: Runtime, data: Json, action: Action) -> Work:
    body, settings = ChatRequest.checked(data), runtime.settings
    model, schema = served(runtime, body.model), _schema_of(body)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.n > (most := settings.limits.samples):
        raise ApiError(f"n is {body.n:,}, over the limit of {most} samples.", "n")
    options = sampled_options(
        settings, body, stop=body.stop, json_schema=schema, regex=body.guided_regex
    )
    uploads = Uploads(settings, action)
    messages = uploads.messages(body.messages)
    # A remote server is only asked for log-probabilities if it is asked for an alternative.
    alternatives = max(1, body.top_logprobs) if body.logprobs else 0
    framing = Framing(answer_prefix=_take_prefix(messages, body), top_logprobs=alternatives)
    try:
        backend, plan = plan_messages(runtime, model, messages, options, uploads, action, framing)
        answers = Answers(model, backend, plan, action, body.n, body.top_logprobs)
    except ConstraintError as error:
        raise ApiError(str(error), "response_format" if schema else "guided_regex") from None
    return answers.chunks(body.stream_options.include_usage) if body.stream else answers.whole


def served(runtime: Runtime, name: str, param: str = "model") -> str:
    """Any other name is refused, so that no client can load a folder or start a download."""
    if name not in runtime.served_models:
        raise ApiError(
            f"The model {quoted(name)} is not served here; /v1/models lists those that are.",
            param,
            status=404,
            code="model_not_found",
        )
    return name


def options_with(
    settings: Settings, length_param: str, stop: Sequence[str] = (), **sampling: Any
) -> ChatOptions:
    """A value of None leaves the server's own. An empty stop string is some clients' none."""
    given = {name: value for name, value in sampling.items() if value is not None}
    most = settings.limits.new_tokens
    if (length := given.get("max_tokens", 0)) > most:
        raise ApiError(
            f"{length_param} is {length:,}, over the limit of {most:,} new tokens.", length_param
        )
    defaults = settings.chat_options
    given["stop"] = tuple(filter(None, stop))
    return replace(defaults, sampling=replace(defaults.sampling, **given))


def sampled_options(settings: Settings, body: Sampled, **more: Any) -> ChatOptions:
    param = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    given = {name: getattr(body, name) for name in _PASSED_ON}
    given |= {"max_tokens": getattr(body, param), "top_k": max(0, body.top_k)}
    return options_with(settings, param, **given, **more)


def _schema_of(body: ChatRequest) -> str:
    form = body.response_format
    if (form.type == "json_schema") != (form.json_schema is not None):
        param = "response_format.json_schema"
        raise ApiError(f"{param} goes with the type json_schema, and only with that.", param)
    if form.json_schema:
        return json.dumps(form.json_schema.definition, ensure_ascii=False)
    return '{"type": "object"}' if form.type == "json_object" else ""


def _take_prefix(messages: list[Said[Upload]], body: ChatRequest) -> str:
    """The assistant's text that is to be continued, which then is no longer a message."""
    if body.add_generation_prompt == body.continue_final_message:
        param = "add_generation_prompt"
        raise ApiError(f"{param} must be the opposite of continue_final_message.", param)
    if not body.continue_final_message:
        return ""
    last, param = messages.pop(), "continue_final_message"
    if not messages or last.role != "assistant" or last.files:
        needed = "a question, and then the assistant's text as the last message"
        raise ApiError(f"{param} needs {needed}.", param)
    return "".join(last.texts)


def plan_messages(
    runtime: Runtime,
    model: str,
    messages: Sequence[Said[Upload]],
    options: ChatOptions,
    uploads: Uploads,
    action: Action,
    framing: Framing = Framing(),
) -> tuple[Backend, Plan]:
    """What does not fit is refused, as early as it can be told."""
    limits, prefix = runtime.settings.limits, framing.answer_prefix
    options.sampling.check(limits)
    with Workspace(runtime.chat, runtime.settings.data_dir, action) as space:
        space.check([*messages, Said("assistant", (prefix,))])
        backend = runtime.chat.backend_for(model)
        spec = backend.spec
        if prefix and not spec.continues:
            raise InputError(f"{model} cannot continue an answer that has been begun.")
        length = sum(len(text) for message in messages for text in message.texts)
        if length > spec.context_tokens * _MOST_CHARS_A_TOKEN:
            raise TooLongError(
                f"The messages have {length:,} characters, too many for the context of"
                f" {spec.context_tokens:,} tokens in {spec.name}; shorten the conversation."
            )

        def check(so_far: Request) -> None:
            space.check_wanted()
            _check_tokens(spec, backend.prepare(so_far).prompt_tokens, "at least ")
            _check_pixels(so_far, limits.files * PHOTO_PIXELS)

        options = uploads.with_detail(options, spec.default_detail)
        said = [message.with_files(space.receive) for message in messages]
        build = partial(plan_verbatim, space.chat.planner, backend, said)
        if not options.pictures_only and any(f.kind == "pdf" for m in said for f in m.files):
            build(replace(options, pictures_only=True), space.passwords, framing, check)  # no OCR
        plan = build(options, space.passwords, framing, check)
        _check_tokens(spec, plan.prepared.prompt_tokens)
        space.check_wanted()
        return backend, plan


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


class Answers:
    """Made once every answer is queued and accepted, so a refusal comes before any of them."""

    def __init__(
        self, model: str, backend: Backend, plan: Plan, action: Action, count: int = 1, top: int = 0
    ) -> None:
        """`top` is the number of alternatives to list with each token."""
        self._model, self._count, self._top = model, count, top
        self._notes, self._is_scored = list(plan.notes), plan.request.top_logprobs > 0
        self._usages: list[Usage] = []
        name = f"chatcmpl-{uuid.uuid4().hex}"
        self._head: Json = {"id": name, "created": int(time.time()), "model": model}
        action.expect(count, plan.request.sampling.max_tokens)
        streams = [action.start(backend, _nth(plan.request, n)) for n in range(count)]
        # A server may yet refuse a request that was queued.
        batches, deadline = self._follow(streams, action), time.monotonic() + _VERDICT_S
        early: list[ChunkChoice] = []
        while time.monotonic() < deadline and any(stream.awaits_verdict() for stream in streams):
            if early := next(batches):
                break
        self._pieces = chain(early, chain.from_iterable(batches))

    def whole(self) -> replies.ChatCompletion:
        pieces, choices = list(self._pieces), []
        for index in range(self._count):
            *own, end = (piece for piece in pieces if piece.index == index)
            reason = end.finish_reason or "stop"
            message = replies.Answer(content="".join(piece.delta["content"] for piece in own))
            tokens = [token for piece in own if piece.logprobs for token in piece.logprobs.content]
            logprobs = Logprobs(content=tokens) if self._is_scored else None
            choices.append(
                replies.Choice(
                    index=index, message=message, logprobs=logprobs, finish_reason=reason
                )
            )
        return replies.ChatCompletion(
            **self._head, notes=self._notes, choices=choices, usage=self._usage()
        )

    def chunks(self, include_usage: bool) -> Iterator[replies.ChatCompletionChunk]:
        chunk = replies.ChunkWithUsage if include_usage else replies.ChatCompletionChunk
        for index in range(self._count):
            opening = ChunkChoice(index=index, delta={"role": "assistant", "content": ""})
            yield chunk(**self._head, choices=[opening], notes=[] if index else self._notes)
        yield from (chunk(**self._head, choices=[piece]) for piece in self._pieces)
        if include_usage:
            yield replies.ChunkWithUsage(**self._head, choices=[], usage=self._usage())

    def _follow(self, streams: Sequence[Stream], action: Action) -> Iterator[list[ChunkChoice]]:
        """Several times a second, with whatever is new. Raises if an answer fails or is stopped."""
        unspoken: list[list[Token]] = [[] for _ in streams]
        lacks_scores = self._is_scored
        for arrivals in merge(dict(enumerate(streams)), action):
            pieces: list[ChunkChoice] = []
            for index, event in arrivals:
                match event:
                    case VlmDemoError():
                        yield pieces
                        raise event
                    case Token():
                        unspoken[index].append(event)
                        lacks_scores = False
                    case Text() if lacks_scores:
                        raise InputError(f"The server behind {self._model} gives no logprobs.")
                    case Text():
                        pieces.append(self._piece(index, event.text, unspoken[index]))
                        unspoken[index] = []
                    case Done(finish_reason="stop" | "length" as reason):
                        # The token that ends an answer is no part of it; half a character is.
                        if unspoken[index] and reason == "length":
                            pieces.append(self._piece(index, "", unspoken[index]))
                        pieces.append(ChunkChoice(index=index, finish_reason=reason))
                        self._usages.append(event.usage)
            yield pieces
        if len(self._usages) < len(streams):
            raise Cancelled

    def _piece(self, index: int, text: str, tokens: Sequence[Token]) -> ChunkChoice:
        piece = ChunkChoice(index=index, delta={"content": text})
        if self._is_scored:
            rows = [
                _scored(token) | {"top_logprobs": [*map(_scored, token.alternatives[: self._top])]}
                for token in tokens
            ]
            piece.logprobs = Logprobs.model_validate({"content": rows})
        return piece

    def _usage(self) -> replies.Usage:
        """Never the cached tokens, which would hint at what other people have asked."""
        read = self._usages[0].prompt_tokens
        wrote = sum(usage.completion_tokens for usage in self._usages)
        return replies.Usage(prompt_tokens=read, completion_tokens=wrote, total_tokens=read + wrote)


def _nth(request: Request, index: int) -> Request:
    """Not seed + index, or the answers to neighbouring seeds would overlap."""
    seed = request.sampling.seed
    if seed is None or not index:
        return request
    own = random.Random(f"{seed} {index}").getrandbits(63)
    return replace(request, sampling=replace(request.sampling, seed=own))


def _scored(token: Token) -> Json:
    return {
        "token": token.data.decode(errors="backslashreplace"),
        "logprob": max(_LEAST_LOGPROB, token.logprob),  # in this order, NaN gives the floor too
        "bytes": list(token.data),
    }
