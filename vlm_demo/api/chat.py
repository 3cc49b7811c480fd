"""POST /v1/chat/completions."""

import json

from vlm_demo.api.bodies import validate
from vlm_demo.api.endpoint import Streamed, Whole
from vlm_demo.api.errors import ApiError
from vlm_demo.api.models import served
from vlm_demo.api.options import sampled_options, stop_strings
from vlm_demo.api.replies import Replies
from vlm_demo.api.shapes import ChatRequest, Json, ResponseFormat
from vlm_demo.api.uploads import Uploads
from vlm_demo.backends.constraints.errors import ConstraintError
from vlm_demo.core.limits import Limits
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.completing.task import Order, start_completion
from vlm_demo.tasks.completing.workspace import Said
from vlm_demo.tasks.streams import Cancellation


def start_chat(runtime: Runtime, data: Json, cancellation: Cancellation) -> Whole | Streamed:
    body = validate(ChatRequest, data)
    settings, model = runtime.settings, served(runtime, body.model)
    schema = _schema_of(body.response_format)
    _check(body, settings.limits)
    options = sampled_options(
        settings, body, stop=stop_strings(body.stop), json_schema=schema, regex=body.guided_regex
    )
    uploads = Uploads(settings, cancellation)
    messages, prefix = _split_prefix(uploads.messages(body.messages), body)
    # A remote server is only asked for log-probabilities if it is asked for an alternative.
    alternatives = max(1, body.top_logprobs) if body.logprobs else 0
    order = Order(model, messages, options, tuple(uploads.details), body.n, alternatives, prefix)
    try:
        completion = start_completion(runtime.chat, settings.data_dir, order, cancellation)
    except ConstraintError as error:
        raise ApiError(str(error), "response_format" if schema else "guided_regex") from None
    replies = Replies(completion, model, body.n, body.top_logprobs if body.logprobs else None)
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


def _split_prefix(messages: tuple[Said, ...], body: ChatRequest) -> tuple[tuple[Said, ...], str]:
    if not body.continue_final_message:
        return messages, ""
    *earlier, last = messages
    if not earlier or last.role != "assistant" or last.uploads:
        raise ApiError(
            "continue_final_message needs a question, and then the assistant's text as the last"
            " message.",
            "continue_final_message",
        )
    return tuple(earlier), "".join(last.texts)
