"""A request in the chat-completions format. Strict servers refuse fields they do not know."""

import json
from typing import Any

from vlm_demo.backends.remote.failures import Failure
from vlm_demo.backends.remote.prompt import Prompt
from vlm_demo.backends.remote.server import Listed
from vlm_demo.core.errors import BusyError, InputError, TooLongError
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
_EVERY_TOKEN = -1  # as a top-k; SGLang refuses 0
_MOST_STOPS = 4  # OpenAI's limit; all of them are applied to the stream anyway
_MOST_ALTERNATIVES = 20


def body_for(prompt: Prompt, model: Listed, top_k_refusal: str) -> Body:
    request = prompt.request
    sampling, usual = request.sampling, Sampling()
    body: Body = {
        "model": model.name,
        "messages": prompt.messages(),
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,  # always, since a server's default is not greedy
    }
    for name in _SENT_WHEN_SET:
        if getattr(sampling, name) != getattr(usual, name):
            body[name] = getattr(sampling, name)
    if sampling.temperature and sampling.top_p:
        # A server would take the checkpoint's own, and Qwen2-VL's leave one token to draw from.
        body |= {"top_p": sampling.top_p, "top_k": sampling.top_k or _EVERY_TOKEN}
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
    return (top_k_refusal and _without_top_k(body, top_k_refusal)) or body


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
    if isinstance(failure.error, TooLongError | BusyError):
        return None
    if isinstance(failure.error, InputError) and (other := _without_top_k(body, said)):
        return other
    if "stop" in body and said:  # `transformers serve` fails on it, with no word of the cause
        return without("stop")
    return None


def _without_top_k(body: Body, refusal: str) -> Body | None:
    """OpenAI has no top-k, and keeps every token. `transformers serve` has a field of its own."""
    if "top_k" not in body:
        return None
    rest = {name: value for name, value in body.items() if name != "top_k"}
    if "unexpected fields in the request" in refusal.lower():
        # It samples only where the checkpoint does, unless told.
        config = {"top_k": max(0, body["top_k"]), "do_sample": bool(body["temperature"])}
        return rest | {"generation_config": json.dumps(config)}
    if rest.get("top_p") == 1:  # also sent only to overrule a checkpoint, and some refuse it too
        del rest["top_p"]
    return rest if body["top_k"] == _EVERY_TOKEN else None


def _regex_field(pattern: str, owner: str) -> Body:
    """OpenAI has none, so each engine has named its own."""
    if owner == "vllm":
        return {"structured_outputs": {"regex": pattern}}
    return {"regex" if owner == "sglang" else "guided_regex": pattern}
