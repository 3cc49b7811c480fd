"""POST /v1/chat/completions, answered whole or in chunks."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence

from vlm_demo.api.bodies import validate
from vlm_demo.api.endpoint import Streamed, Whole
from vlm_demo.api.errors import ApiError
from vlm_demo.api.options import sampled_options, served, stop_strings
from vlm_demo.api.shapes import ChatRequest, Json, ResponseFormat
from vlm_demo.api.uploads import Uploads
from vlm_demo.backends.grammar import ConstraintError
from vlm_demo.core.events import Done, Token
from vlm_demo.core.limits import Limits
from vlm_demo.prompt.verbatim import Said
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.completions import Completion, Order, Step, start_completion
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.workspace import Upload

_LEAST_LOGPROB = -9999.0


def start_chat(runtime: Runtime, data: Json, action: Action) -> Whole | Streamed:
    body = validate(ChatRequest, data)
    settings, model = runtime.settings, served(runtime, body.model)
    schema = _schema_of(body.response_format)
    _check(body, settings.limits)
    options = sampled_options(
        settings, body, stop=stop_strings(body.stop), json_schema=schema, regex=body.guided_regex
    )
    uploads = Uploads(settings, action)
    messages, prefix = _split_prefix(uploads.messages(body.messages), body)
    # A remote server is only asked for log-probabilities if it is asked for an alternative.
    alternatives = max(1, body.top_logprobs) if body.logprobs else 0
    order = Order(model, messages, options, tuple(uploads.details), body.n, alternatives, prefix)
    try:
        completion = start_completion(runtime.chat, settings.data_dir, order, action)
    except ConstraintError as error:
        raise ApiError(str(error), "response_format" if schema else "guided_regex") from None
    replies = _Replies(completion, model, body.n, body.top_logprobs if body.logprobs else None)
    if not body.stream:
        return Whole(replies.whole)
    return Streamed(replies.chunks(bool(body.stream_options and body.stream_options.include_usage)))


def _schema_of(form: ResponseFormat | None) -> str:
    if form is None:
        return ""
    if (form.type == "json_schema") != (form.json_schema is not None):
        param = "response_format.json_schema"
        raise ApiError(f"{param} goes with the type json_schema, and only with that.", param)
    if form.json_schema:
        return json.dumps(form.json_schema.definition, ensure_ascii=False)
    return '{"type": "object"}' if form.type == "json_object" else ""


def _check(body: ChatRequest, limits: Limits) -> None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.n > limits.samples:
        raise ApiError(f"n is {body.n:,}, over the limit of {limits.samples} samples.", "n")
    if body.add_generation_prompt == body.continue_final_message:
        raise ApiError(
            "add_generation_prompt must be the opposite of continue_final_message.",
            "add_generation_prompt",
        )


def _split_prefix(
    messages: tuple[Said[Upload], ...], body: ChatRequest
) -> tuple[tuple[Said[Upload], ...], str]:
    if not body.continue_final_message:
        return messages, ""
    *earlier, last = messages
    if not earlier or last.role != "assistant" or last.files:
        raise ApiError(
            "continue_final_message needs a question, and then the assistant's text as the last"
            " message.",
            "continue_final_message",
        )
    return tuple(earlier), "".join(last.texts)


class _Replies:
    def __init__(
        self, completion: Completion, model: str, samples: int, top_logprobs: int | None
    ) -> None:
        """`top_logprobs` is None if no log-probabilities were asked for."""
        self._steps = completion.steps
        self._notes = {"notes": list(completion.notes)} if completion.notes else {}
        self._samples = samples
        self._top_logprobs = top_logprobs
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> Json:
        steps = [step for batch in self._steps for step in batch]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [
                self._choice(index, [step for step in steps if step.index == index])
                for index in range(self._samples)
            ],
            "usage": _usage([step.done for step in steps if step.done]),
            **self._notes,
        }

    def chunks(self, include_usage: bool) -> Iterator[Json]:
        head: Json = {**self._head, "object": "chat.completion.chunk"}
        head |= {"usage": None} if include_usage else {}
        for index in range(self._samples):
            opening = _delta(index, {"role": "assistant", "content": ""})
            yield {**head, "choices": [opening], **({} if index else self._notes)}
        endings = []
        for step in (step for batch in self._steps for step in batch):
            if step.done:
                endings.append(step.done)
                choice = _delta(step.index, {}, finish_reason=step.done.finish_reason)
            else:
                logprobs = self._logprobs(step.tokens)
                choice = _delta(step.index, {"content": step.text}, logprobs=logprobs)
            yield {**head, "choices": [choice]}
        if include_usage:
            yield {**head, "choices": [], "usage": _usage(endings)}

    def _choice(self, index: int, steps: Sequence[Step]) -> Json:
        content = "".join(step.text for step in steps)
        return {
            "index": index,
            "message": {"role": "assistant", "content": content, "refusal": None},
            "logprobs": self._logprobs([token for step in steps for token in step.tokens]),
            "finish_reason": next(step.done.finish_reason for step in steps if step.done),
        }

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        count = self._top_logprobs
        if count is None:
            return None
        content = [
            {**_token(token), "top_logprobs": [_token(t) for t in token.alternatives[:count]]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}


def _delta(index: int, delta: Json, **more: object) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **more}


def _token(token: Token) -> Json:
    return {
        "token": token.data.decode(errors="backslashreplace"),
        "logprob": max(_LEAST_LOGPROB, token.logprob),  # in this order, NaN gives the floor too
        "bytes": list(token.data),
    }


def _usage(endings: Sequence[Done]) -> Json:
    """Never the cached tokens, which would hint at what other people have asked."""
    prompt = endings[0].usage.prompt_tokens
    written = sum(done.usage.completion_tokens for done in endings)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
