"""POST /v1/chat/completions: queues the answers to a conversation."""

import json
import random
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from vlm_demo.api.answers import Answers
from vlm_demo.api.documents import DocumentQuestion
from vlm_demo.api.endpoint import Work
from vlm_demo.api.replies import ApiError, Sources, quoted
from vlm_demo.api.shapes import ChatRequest, Json, Sampled
from vlm_demo.api.uploads import Uploads
from vlm_demo.backends.contract import Backend, Clip, Request, Spec
from vlm_demo.backends.grammar import ConstraintError
from vlm_demo.core.errors import InputError, TooLongError
from vlm_demo.core.messages import Attachment
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.core.settings import Settings
from vlm_demo.prompt.planning import Framing, Plan
from vlm_demo.prompt.sources import PHOTO_PIXELS
from vlm_demo.prompt.verbatim import Said, plan_verbatim
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.reply import ChatEvent
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.workspace import Upload, Workspace

_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_PASSED_ON = ("temperature", "top_p", "seed", *_PENALTIES)
_MOST_CHARS_A_TOKEN = 64  # text beyond this is refused without the wait for its tokens


class _TooManyPixelsError(InputError):
    pass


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
    wanted = framing, body.n, body.top_logprobs if body.logprobs else None
    try:
        answers = answer_messages(runtime, model, messages, options, uploads, action, *wanted)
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


def answer_messages(
    runtime: Runtime,
    model: str,
    messages: Sequence[Said[Upload]],
    options: ChatOptions,
    uploads: Uploads,
    action: Action,
    framing: Framing = Framing(),
    count: int = 1,
    top: int | None = None,
) -> Answers:
    """What does not fit is refused as early as it can be told, unless its pages can be chosen."""
    prefix = framing.answer_prefix
    options.sampling.check(runtime.settings.limits)
    with ExitStack() as files:
        space = files.enter_context(Workspace(runtime.chat, runtime.settings.data_dir, action))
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
        options = uploads.with_detail(options, spec.default_detail)
        said = [message.with_files(space.receive) for message in messages]
        asked = DocumentQuestion(space, model, said, options, framing, action)
        try:
            plan = None if uploads.auto_pages else _plan(space, backend, said, options, framing)
        except (TooLongError, _TooManyPixelsError):
            if not asked.can_search:
                raise
            plan = None

        action.expect(count, options.sampling.max_tokens)
        samplings = [_nth(options.sampling, index) for index in range(count)]
        if plan is None:
            searches = [*map(asked.by_search, samplings)]
            return Answers(model, searches, asked.is_planning, (), top, action, files.pop_all())
        streams = [action.start(backend, replace(plan.request, sampling=s)) for s in samplings]
        events: Sequence[Iterable[ChatEvent | Sources]] = streams
        if asked.documents:
            events = [*map(partial(asked.as_sent, plan.notes), streams, samplings)]
        else:
            files.close()

        def undecided() -> bool:
            """A server may yet refuse a request that was queued."""
            return any(stream.awaits_verdict() for stream in streams)

        return Answers(model, events, undecided, plan.notes, top, action, files.pop_all())


def _plan(
    space: Workspace,
    backend: Backend,
    said: Sequence[Said[Attachment]],
    options: ChatOptions,
    framing: Framing,
) -> Plan:
    def check(so_far: Request) -> None:
        space.check_wanted()
        _check_tokens(backend.spec, backend.prepare(so_far).prompt_tokens, "at least ")
        _check_pixels(so_far, space.chat.limits.files * PHOTO_PIXELS)

    build = partial(plan_verbatim, space.chat.planner, backend, said)
    if not options.pictures_only and any(f.kind == "pdf" for m in said for f in m.files):
        build(replace(options, pictures_only=True), space.passwords, framing, check)  # no OCR
    plan = build(options, space.passwords, framing, check)
    _check_tokens(backend.spec, plan.prepared.prompt_tokens)
    space.check_wanted()
    return plan


def _check_tokens(spec: Spec, tokens: int, bound: str = "") -> None:
    if tokens >= spec.context_tokens:
        raise TooLongError(
            f"The prompt has {bound}{tokens:,} tokens, which leaves no room for an answer in the"
            f" context of {spec.context_tokens:,} tokens in {spec.name}; shorten the conversation,"
            ' lower the detail, or send fewer pictures or pages (a file part takes "pages":'
            ' "1,3-5" or "auto").'
        )


def _check_pixels(request: Request, most: int) -> None:
    shown = (part for turn in request.turns for part in turn.parts if not isinstance(part, str))
    images = chain.from_iterable(p.frames if isinstance(p, Clip) else [p.image] for p in shown)
    if sum(image.width * image.height for image in images) > most:
        raise _TooManyPixelsError(
            f"The pictures and pages are over the limit of {most / 1e6:,g} megapixels"
            " together; send fewer or smaller ones."
        )


def _nth(sampling: Sampling, index: int) -> Sampling:
    """Not seed + index, or the answers to neighbouring seeds would overlap."""
    if sampling.seed is None or not index:
        return sampling
    return replace(sampling, seed=random.Random(f"{sampling.seed} {index}").getrandbits(63))
