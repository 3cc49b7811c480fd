"""One request's body, its HTTP exchange and its retries. Asynchronous, to be cut off at once.

The `openai` package (3.76) can be cancelled and kept from following redirects, but:
- it sends the operator's OPENAI_CUSTOM_HEADERS and OPENAI_ORG_ID to whatever server it calls;
- its streams hide `[DONE]`, the only sign of a whole answer where no finish reason is given;
- its streams are empty when a server answers with one JSON document;
- it reads an error's body however long it is.
Its raw responses avoid the middle two, and then leave it nothing to do but the POST.
"""

import asyncio
import json
import threading
from contextlib import suppress
from typing import Any

import httpx2

from vlm_demo.backends.progress import POLL_S
from vlm_demo.backends.remote.answer import Answer
from vlm_demo.backends.remote.failures import Failure, from_chunk, from_exception, from_response
from vlm_demo.backends.remote.prompt import Prompt
from vlm_demo.backends.remote.server import Listed, Server
from vlm_demo.core.errors import BusyError, InputError, ModelError, TooLongError
from vlm_demo.core.options import Sampling

Body = dict[str, Any]

_MOST_BYTES = 64_000_000  # of an answer that is not streamed
_MOST_ERROR_BYTES = 1_000_000
_MOST_TOKEN_CHARACTERS = 100  # on average; more means that the server ignores the length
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


class Call:
    def __init__(self, server: Server, answer: Answer, max_tokens: int) -> None:
        self._server = server
        self._answer = answer
        self._max_tokens = max_tokens
        self.status = f"Waiting for {server.address.host}"
        self.accepted = False  # the server has begun well; a good status is not enough

    def run(self, body: Body, cancelled: threading.Event) -> None:
        """Fills in the answer, or raises `VlmDemoError`. Cancelling closes the connection."""

        async def until_cancelled() -> None:
            task = asyncio.create_task(self._with_retries(body))
            while not (task.done() or cancelled.is_set()):
                await asyncio.wait([task], timeout=POLL_S)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

        if not cancelled.is_set():
            asyncio.run(until_cancelled())

    async def _with_retries(self, body: Body) -> None:
        tries, host, top_k_refusal = 0, self._server.address.host, ""
        while True:
            try:
                await self._try(body)
                if top_k_refusal and "top_k" not in body:  # so that was indeed the fault
                    self._server.top_k_refusal = top_k_refusal
                return
            except Failure as caught:
                failure = caught
            if self._answer.begun:  # a second answer would not continue the first
                raise ModelError(f"{failure.error} The answer is incomplete.")
            if "top_k" in body and "top_k" in failure.complaint:
                top_k_refusal = failure.complaint
            if other_form := amended(body, failure):
                body = other_form
                continue
            tries += 1
            pause_s = failure.pause_s(tries, self._server.settings.retries)
            if pause_s is None:
                raise failure.error
            self.status = f"Trying {host} again"
            await asyncio.sleep(pause_s)

    async def _try(self, body: Body) -> None:
        answer, timeout_s = self._answer, self._server.settings.timeout_seconds
        answer.start_clock()
        answer.finish_reason = ""
        try:
            async with (
                asyncio.timeout(timeout_s) as deadline,
                httpx2.AsyncClient(**self._server.client_options()) as client,
                client.stream("POST", "chat/completions", json=body) as response,
            ):
                await self._read(response, deadline)
        except TimeoutError:
            # Not tried again: the server may be hard at work on it.
            advice = "VLM_DEMO_SERVER_TIMEOUT_SECONDS allows longer"
            failure = self._fault(f"wrote nothing for {timeout_s:g} s; {advice}")
        except httpx2.HTTPError as error:
            failure = from_exception(self._server.address, error)
        else:
            failure = self._fault("ended its stream without a finish reason", may_pass=True)
        # After any of these, only the usage can be missing.
        if not (answer.finish_reason or answer.stopped or answer.signed_off):
            raise failure

    async def _read(self, response: httpx2.Response, deadline: asyncio.Timeout) -> None:
        answer = self._answer
        if not response.is_success:
            said = await _content(response, _MOST_ERROR_BYTES)
            raise from_response(self._server.address, response, said)
        if "event-stream" not in response.headers.get("content-type", "").lower():
            self._take(await _content(response, _MOST_BYTES))
            return
        async for event in httpx2.EventSource(response):
            if event.data.strip() == "[DONE]":
                answer.signed_off = answer.begun
                return
            before = answer.characters, answer.scored_tokens
            if event.data.strip():
                self._take(event.data)
            if answer.overran:
                return
            # Only more of the answer counts as a sign of life, or pings could go on for ever.
            if (answer.characters, answer.scored_tokens) != before:
                now = asyncio.get_running_loop().time()
                deadline.reschedule(now + self._server.settings.timeout_seconds)

    def _take(self, data: str | bytes) -> None:
        answer = self._answer
        try:
            chunk = json.loads(data)
            if chunk.get("error") or chunk.get("object") == "error":
                raise from_chunk(self._server.address, chunk)
            answer.take(chunk)
            self.accepted = True
        except Answer.MALFORMED:
            raise self._fault("sent something that is not a chat completion") from None
        if max(answer.characters, answer.scored_tokens) > self._max_tokens * _MOST_TOKEN_CHARACTERS:
            raise self._fault(f"wrote far more than the {self._max_tokens:,} tokens asked for")

    def _fault(self, what: str, may_pass: bool = False) -> Failure:
        return Failure(ModelError(f"The server at {self._server.address.host} {what}."), may_pass)


async def _content(response: httpx2.Response, most_bytes: int) -> bytes:
    content = bytearray()
    async for piece in response.aiter_bytes():
        content += piece
        if len(content) > most_bytes:
            break
    return bytes(content)


def body_for(prompt: Prompt, model: Listed, top_k_refusal: str) -> Body:
    """Strict servers refuse fields that they do not know, so few are sent unasked."""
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
