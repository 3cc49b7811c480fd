"""A request in the chat-completions format. Strict servers refuse fields they do not know."""

import json
from typing import Any

from vlm_demo.backends.contract import Request
from vlm_demo.backends.remote import prompt
from vlm_demo.backends.remote.failures import Failure
from vlm_demo.backends.remote.server import Listed
from vlm_demo.core.errors import TooLongError
from vlm_demo.core.options import Sampling

Body = dict[str, Any]

_SENT_WHEN_SET = (
    "top_p",
    "seed",
    "top_k",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
_MOST_STOPS = 4  # OpenAI's limit; all of them are applied to the stream anyway
_MOST_ALTERNATIVES = 20


def body_for(request: Request, model: Listed) -> Body:
    sampling, usual = request.sampling, Sampling()
    body: Body = {
        "model": model.name,
        "messages": prompt.messages(request),
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,  # always, since a server's default is not greedy
    }
    for name in _SENT_WHEN_SET:
        if getattr(sampling, name) != getattr(usual, name):
            body[name] = getattr(sampling, name)
    if sampling.temperature:  # vLLM would take the checkpoint's own, and Qwen2-VL's is 0.001
        body["top_p"] = sampling.top_p
    if sampling.top_p == 0:  # the same as greedy, and out of range for vLLM
        body["temperature"] = body.pop("top_p")
    if sampling.stop:
        body["stop"] = list(sampling.stop[:_MOST_STOPS])
    if request.top_logprobs:
        body |= {"logprobs": True, "top_logprobs": min(request.top_logprobs, _MOST_ALTERNATIVES)}
    if sampling.json_schema:
        shape = {"name": "answer", "schema": json.loads(sampling.json_schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": shape}
    if sampling.regex:
        body |= _regex_field(sampling.regex, model.owner)
    return body


def amended(body: Body, failure: Failure) -> Body | None:
    """The request in another form, if the server refused a field that the answer can do without."""
    said = failure.complaint.lower()

    def without(*names: str) -> Body:
        return {name: value for name, value in body.items() if name not in names}

    if "stream_options" in body and "stream_options" in said:
        return without("stream_options")
    if "logprobs" in body and "logprobs" in said:
        return without("logprobs", "top_logprobs")
    if "max_tokens" in body and isinstance(failure.error, TooLongError):
        return without("max_tokens")  # the answer then gets what room the prompt leaves
    if "max_tokens" in body and "max_completion_tokens" in said:
        return without("max_tokens") | {"max_completion_tokens": body["max_tokens"]}
    if "stop" in body and said:  # `transformers serve` fails on it, with no word of the cause
        return without("stop")
    return None


def _regex_field(pattern: str, owner: str) -> Body:
    """OpenAI has none, so each engine has named its own."""
    if owner == "vllm":
        return {"structured_outputs": {"regex": pattern}}
    return {"regex" if owner == "sglang" else "guided_regex": pattern}
