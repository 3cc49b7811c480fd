"""One request's body, its HTTP exchange and its retries. Asynchronous, to be cut off at once.

The `openai` package (3.76) can be cancelled and kept from following redirects, but:
- it sends the operator's OPENAI_CUSTOM_HEADERS and OPENAI_ORG_ID to whatever server it calls;
- its streams hide `[DONE]`, the only sign of a whole answer where no finish reason is given;
- its streams are empty when a server answers with one JSON document;
- it reads an error's body however long it is.
Its raw responses avoid the middle two, and then leave it nothing to do but the POST.
"""

import asyncio
import codecs
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx2

from vlm_demo.backends.progress import POLL_S
from vlm_demo.backends.remote.address import Failure
from vlm_demo.backends.remote.prompt import ServerPrompt, guess_tokens
from vlm_demo.backends.remote.server import Listed, Server
from vlm_demo.backends.stream import StopFinder, Ticket
from vlm_demo.core.errors import BusyError, InputError, ModelError, TooLongError
from vlm_demo.core.events import Done, Event, FinishReason, Text, Timings, Token, Usage
from vlm_demo.core.options import Sampling

Body = dict[str, Any]

_MOST_BYTES = 64_000_000  # of an answer that is not streamed
_MOST_ERROR_BYTES = 1_000_000
_MOST_TOKEN_CHARACTERS = 100  # on average; more means that the server ignores the length
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_SENT_WHEN_SET = ("top_p", "seed", "top_k", *_PENALTIES)
_EVERY_TOKEN = -1  # as a top-k; SGLang refuses 0
_MOST_STOPS = 4  # OpenAI's limit; all of them are applied to the stream anyway
_MOST_ALTERNATIVES = 20
_UNKNOWN_ID = -1  # servers give a token's text, not its number
_LEAST_LOGPROB = -9999.0
_HELD_S = 2  # of an answer to a prompt that may have been cut


class Call(Ticket):
    """Is given its body only to run it, so that a stream keeps no picture in memory."""

    def __init__(self, server: Server, sampling: Sampling, **ticket: Any) -> None:
        super().__init__(**ticket)
        self._server, self._address, self._max_tokens = server, server.address, sampling.max_tokens
        self.answer = ChunkReader(sampling, self.prompt_tokens, self.arrivals.put)
        self._doing = f"Waiting for {server.address.host}"
        self._accepted = False  # the server has begun well; a good status is not enough
        self.may_be_cut: Callable[[str], bool] | None = None  # by the engine's fingerprint

    def describe_wait(self) -> str:
        own = "Writing the answer" if self.answer.begun else self._doing
        return self._server.line.describe_wait(self) or own

    def done_so_far(self) -> Done:
        return self.answer.done("cancelled")

    def awaits_verdict(self) -> bool:
        return self.started and not self._accepted

    def is_held(self) -> bool:
        """Only the usage shows a cut, and that comes last."""
        answer, may_be_cut = self.answer, self.may_be_cut
        is_early = not answer.first_at or time.perf_counter() - answer.first_at < _HELD_S
        is_suspect = may_be_cut is not None and may_be_cut(answer.fingerprint)
        return is_suspect and (is_early or bool(answer.finish_reason))

    def run(self, body: Body) -> None:
        """Fills in the answer, or raises `VlmDemoError`. Cancelling closes the connection."""

        async def until_cancelled() -> None:
            task = asyncio.create_task(self._with_retries(body))
            while not (task.done() or self.cancelled.is_set()):
                await asyncio.wait([task], timeout=POLL_S)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

        try:
            if not self.cancelled.is_set():
                asyncio.run(until_cancelled())
        finally:
            self.answer.flush()

    async def _with_retries(self, body: Body) -> None:
        tries, top_k_refusal = 0, ""
        while True:
            try:
                await self._try(body)
                if top_k_refusal and "top_k" not in body:  # so that was indeed the fault
                    self._server.top_k_refusal = top_k_refusal
                return
            except Failure as caught:
                failure = caught
            if self.answer.begun:  # a second answer would not continue the first
                raise ModelError(f"{failure.error} The answer is incomplete.")
            if "top_k" in body and "top_k" in failure.complaint:
                top_k_refusal = failure.complaint
            if other_form := _amended(body, failure):
                body = other_form
                continue
            tries += 1
            pause_s = failure.pause_s(tries, self._server.settings.retries)
            if pause_s is None:
                raise failure.error
            self._doing = f"Trying {self._address.host} again"
            await asyncio.sleep(pause_s)

    async def _try(self, body: Body) -> None:
        answer, timeout_s = self.answer, self._server.settings.timeout_seconds
        answer.started_at, answer.finish_reason = time.perf_counter(), ""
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
            failure = self._address.failure(f"wrote nothing for {timeout_s:g} s; {advice}")
        except httpx2.HTTPError as error:
            failure = self._address.failed_connection(error)
        else:
            failure = self._address.failure(
                "ended its stream without a finish reason", may_pass=True
            )
        # After any of these, only the usage can be missing.
        if not (answer.finish_reason or answer.stopped or answer.signed_off):
            raise failure

    async def _read(self, response: httpx2.Response, deadline: asyncio.Timeout) -> None:
        answer = self.answer
        if not response.is_success:
            said = await _content(response, _MOST_ERROR_BYTES)
            raise self._address.failed_response(response, said)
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
        answer = self.answer
        try:
            chunk = json.loads(data)
            if chunk.get("error") or chunk.get("object") == "error":
                raise self._address.failed_chunk(chunk)
            answer.take(chunk)
            self._accepted = True
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._address.failure("sent something that is not a chat completion") from None
        if max(answer.characters, answer.scored_tokens) > self._max_tokens * _MOST_TOKEN_CHARACTERS:
            raise self._address.failure(
                f"wrote far more than the {self._max_tokens:,} tokens asked for"
            )


async def _content(response: httpx2.Response, most_bytes: int) -> bytes:
    content = bytearray()
    async for piece in response.aiter_bytes():
        content += piece
        if len(content) > most_bytes:
            break
    return bytes(content)


class ChunkReader:
    """Turns a server's chunks into events."""

    def __init__(
        self, sampling: Sampling, prompt_guess: int, send: Callable[[Event], None]
    ) -> None:
        self._stops = StopFinder(sampling.stop)
        self._shows_thoughts = not (sampling.json_schema or sampling.regex)
        self._prompt_guess = prompt_guess
        self._send = send
        self._thinking = False
        self.started_at = self.first_at = self._last_at = 0.0
        self._guessed_tokens = 0
        self.text = ""  # as sent on, without thoughts
        self.characters = 0  # received, with thoughts
        self.scored_tokens = 0
        self.usage: Usage | None = None
        self.finish_reason = ""  # in the server's own word
        self.fingerprint = ""  # which names the engine, even through a proxy
        self.signed_off = False  # it closed the stream in good order, after some text
        self.overran = False  # the server wrote on after a stop string

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def begun(self) -> bool:
        return bool(self.characters or self.scored_tokens)

    def take(self, chunk: dict[str, Any]) -> None:
        """Also takes a whole completion, from a server that does not stream."""
        self.fingerprint = str(chunk.get("system_fingerprint") or self.fingerprint)
        usage = chunk.get("usage") or {}
        if (prompt := int(usage.get("prompt_tokens") or 0)) > 0:  # Xinference gives -1
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            self.usage = Usage(prompt, int(usage.get("completion_tokens") or 0), int(cached))
        for choice in (chunk.get("choices") or ())[:1]:
            delta = choice.get("delta") or choice.get("message") or {}
            thought = _text(delta.get("reasoning_content") or delta.get("reasoning"))
            content = _text(delta.get("content") or delta.get("refusal"))
            tokens = [_token(row) for row in (choice.get("logprobs") or {}).get("content") or ()]
            if self.stopped:
                self.overran = bool(content)
            elif thought or content or tokens:
                self._count(thought + content, tokens)
                self._think(thought, ends=bool(content))
                self._write_scored(content, tokens)
            self.finish_reason = str(choice.get("finish_reason") or self.finish_reason)

    def flush(self) -> None:
        """Give up what was held back, however the stream ended."""
        self._emit(self._stops.flush())

    def done(self, reason: FinishReason) -> Done:
        usage = self.usage or Usage(self._prompt_guess, self.scored_tokens or self._guessed_tokens)
        if not self.first_at:
            return Done(reason, usage, Timings())
        writing_s = self._last_at - self.first_at
        rate = max(0, usage.completion_tokens - 1) / writing_s if writing_s else 0.0
        return Done(reason, usage, Timings(self.first_at - self.started_at, rate))

    def _count(self, text: str, tokens: list[Token]) -> None:
        self._last_at = time.perf_counter()
        self.first_at = self.first_at or self._last_at
        self.characters += len(text)
        self.scored_tokens += len(tokens)
        self._guessed_tokens += max(1, guess_tokens(text))

    def _think(self, thought: str, ends: bool) -> None:
        """Puts back the markers that the server's parser took out, as a local model keeps them."""
        if thought and self._shows_thoughts:
            self._send(Text(thought if self._thinking else f"<think>{thought}"))
            self._thinking = True
        if ends and self._thinking:
            self._send(Text("</think>\n"))
            self._thinking = False

    def _write_scored(self, content: str, tokens: list[Token]) -> None:
        """Each token goes just before its own text, where the two can be matched.

        Stop strings are applied here too: `transformers serve` leaves them in the text.
        """
        spelled = b"".join(token.data for token in tokens) == content.encode()
        decoder = codecs.getincrementaldecoder("utf-8")()
        for token in tokens:
            if not self.stopped:
                self._send(token)
                self._emit(self._stops.feed(decoder.decode(token.data) if spelled else ""))
        if not spelled:
            self._emit(self._stops.feed(content))

    def _emit(self, text: str) -> None:
        if text:
            self.text += text
            self._send(Text(text))


def _text(value: Any) -> str:
    if isinstance(value, list):  # of parts, as in a request
        value = "".join(part.get("text") or "" for part in value)
    return (value or "").encode(errors="replace").decode()  # JSON can hold a lone surrogate


def _token(row: dict[str, Any]) -> Token:
    data = bytes(list(row["bytes"])) if row.get("bytes") else _text(row["token"]).encode()
    alternatives = sorted(map(_token, row.get("top_logprobs") or ()), key=lambda t: -t.logprob)
    logprob = _LEAST_LOGPROB if row["logprob"] is None else float(row["logprob"])
    return Token(_UNKNOWN_ID, data, min(0.0, max(_LEAST_LOGPROB, logprob)), tuple(alternatives))


def body_for(prompt: ServerPrompt, model: Listed, top_k_refusal: str) -> Body:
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
        # OpenAI has no such field, so each engine has named its own.
        pattern = {"regex": sampling.regex}
        fields: dict[str, Any] = {"vllm": {"structured_outputs": pattern}, "sglang": pattern}
        body |= fields.get(model.owner, {"guided_regex": sampling.regex})
    return (top_k_refusal and _without_top_k(body, top_k_refusal)) or body


def _amended(body: Body, failure: Failure) -> Body | None:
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
