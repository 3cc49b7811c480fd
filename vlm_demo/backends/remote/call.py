"""One request's HTTP exchange and its retries. Asynchronous, so it can be cut off at once."""

import asyncio
import json
import threading
from contextlib import suppress

import httpx2

from vlm_demo.backends.remote.answer import Answer
from vlm_demo.backends.remote.body import Body, amended
from vlm_demo.backends.remote.failures import Failure, from_chunk, from_exception, from_response
from vlm_demo.backends.remote.server import Server
from vlm_demo.core.errors import ModelError

_POLL_S = 0.05
_MOST_BYTES = 64_000_000  # of an answer that is not streamed
_MOST_ERROR_BYTES = 1_000_000
_MOST_TOKEN_CHARACTERS = 100  # on average; more means that the server ignores the length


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
                await asyncio.wait([task], timeout=_POLL_S)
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
