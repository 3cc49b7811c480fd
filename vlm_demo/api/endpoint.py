"""Reads a bounded body, works on it in threads, sends the result, and stops on a disconnect."""

import asyncio
import contextvars
import json
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vlm_demo.api.replies import ApiError, Output, as_api_error
from vlm_demo.api.shapes import Json
from vlm_demo.api.uploads import occurrences
from vlm_demo.core.errors import BusyError, first_line
from vlm_demo.core.limits import Limits
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Action

Work = Callable[[], Output | Json] | Iterator[Output]  # waits for the whole reply, or streams it
# Checks a body and queues its work. Whatever it raises still gets its own status.
Start = Callable[[Runtime, Json, Action], Work]

_BESIDE_ONE_FILE = 16_000_000  # bytes
_LARGEST_BODIES_AT_ONCE = 4
_ALWAYS_READ = 1_000_000  # bytes; others' large uploads must not keep a small request out
_SPARE_REQUESTS = 32  # beyond the queue's length, for those that need not wait in it
_SILENCE_S = 60
_READING_S = 600
_MOST_VALUES = 250_000  # a parsed value takes many times the memory of its text
_KEEP_ALIVE_S = 10  # proxies close a stream that is silent while it waits in the queue
_STALLED_S = 300  # a reader that takes nothing for so long is let go
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


class Intake:
    """Counts the requests that have not yet reached a queue. Used on the event loop only."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._most_bytes = limits.file_bytes * 4 // 3 + _BESIDE_ONE_FILE
        self._requests = self._bytes = 0

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytearray]:
        """The body, which is emptied when the block ends."""
        declared = request.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError("Send the body uncompressed.", status=415)
        body = bytearray()  # in one piece, which the system gets back; many chunks it would not
        size, counted = 0, False
        try:
            stream, deadline = request.stream(), time.monotonic() + _READING_S
            while (chunk := await _next_chunk(stream, deadline)) is not None:
                body += chunk
                size += len(chunk)
                self._bytes += len(chunk)
                self._check_size(size)
                if size > _ALWAYS_READ:
                    _check_room(self._bytes, self._most_bytes * _LARGEST_BODIES_AT_ONCE)
            # Only now, so that connections which send nothing keep nobody out.
            self._requests += 1
            counted = True
            _check_room(self._requests, self._limits.waiting_requests + _SPARE_REQUESTS)
            yield body
        finally:
            body.clear()
            self._bytes -= size
            self._requests -= counted

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise ApiError(
                f"The request is over the limit of {self._most_bytes / 1e6:,.0f} MB a body, which"
                f" follows from the limit of {self._limits.file_mb:,g} MB a file.",
                status=413,
                code="request_too_large",
            )


def _check_room(used: int, most: int) -> None:
    if used > most:
        raise BusyError("The server is reading too many requests; try again in a moment.")


async def _next_chunk(stream: AsyncIterator[bytes], deadline: float) -> bytes | None:
    try:
        async with asyncio.timeout(min(_SILENCE_S, deadline - time.monotonic())):
            return await anext(stream, None)
    except TimeoutError:
        raise ApiError("The body arrived too slowly.", status=408) from None


def _parse(body: bytearray) -> Json:
    """Empties `body`. The parser bounds nesting, and refuses NaN and broken Unicode."""
    if sum(occurrences(body, mark) for mark in (b",", b"[", b"{")) > _MOST_VALUES:
        raise ApiError(f"The body is over the limit of {_MOST_VALUES:,} commas and brackets.")
    text = bytes(body)
    body.clear()
    try:
        # The parser's cache of strings would keep short prompts in memory.
        data = from_json(
            text.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {first_line(error)}.") from None
    if not isinstance(data, dict):
        raise ApiError("The body must be a JSON object.")
    return data


@dataclass(frozen=True)
class Endpoint:
    runtime: Runtime
    intake: Intake
    start: Start

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            with ExitStack() as ending:
                async with self.intake.body_of(request) as body:
                    action = self.runtime.begin(_owner_of(request))
                    ending.callback(action.cancel)
                    watcher = asyncio.create_task(_cancel_on_disconnect(receive, action))
                    ending.callback(watcher.cancel)
                    work = await _in_thread(lambda: self.start(self.runtime, _parse(body), action))
                if isinstance(work, Iterator):
                    await _send_stream(work, send)
                    return
                content = await _in_thread(lambda: _dump(work()))
                response = Response(content, media_type="application/json")
        except ClientDisconnect:
            return
        except Exception as error:
            response = as_api_error(error).response()
        with suppress(OSError):
            await response(scope, receive, send)


def _owner_of(request: Request) -> str:
    """The login, or else the address, since a client can write anything in the body's `user`."""
    if user := request.scope.get("user"):
        return f"api:user:{user}"
    return f"api:{request.client.host if request.client else 'local'}"


async def _cancel_on_disconnect(receive: Receive, action: Action) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    action.cancel()


async def _in_thread(work: Callable[[], Any]) -> Any:
    result = await _run_apart(lambda: iter([work()])).get()
    if isinstance(result, ApiError):
        raise result
    return result


def _run_apart(produce: Callable[[], Iterator[Any]]) -> asyncio.Queue[Any]:
    """The items, then any `ApiError`, then None. The producer never waits for the reader.

    Not in the server's pool of threads: requests waiting for a model would starve the page.
    """
    loop = asyncio.get_running_loop()
    arrivals: asyncio.Queue[Any] = asyncio.Queue()

    def put(item: object) -> None:
        with suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(arrivals.put_nowait, item)

    def run() -> None:
        try:
            for item in produce():
                put(item)
        except BaseException as error:
            failure = as_api_error(error)
            # Its traceback holds the body and the pictures, in a cycle that is collected late.
            failure.__context__ = None
            put(failure.with_traceback(None))
        put(None)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="vlm-demo-api", daemon=True).start()
    return arrivals


async def _send_stream(chunks: Iterator[Output], send: Send) -> None:
    async def write(data: bytes) -> None:
        async with asyncio.timeout(_STALLED_S):
            await send({"type": "http.response.body", "body": data, "more_body": bool(data)})

    arrivals = _run_apart(lambda: map(_event, chunks))
    with suppress(OSError):  # the client has gone, or has stalled
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_S):
                    item = await arrivals.get()
            except TimeoutError:
                item = b": waiting\n\n"
            if item is None:
                break
            await write(_event(item.reply) if isinstance(item, ApiError) else item)
        await write(b"data: [DONE]\n\n")
        await write(b"")


def _event(reply: Output) -> bytes:
    return b"data: " + _dump(reply) + b"\n\n"


def _dump(reply: Output | Json) -> bytes:
    # In ASCII, since some clients split a stream at Unicode's other line breaks too.
    return json.dumps(reply, separators=(",", ":"), default=Output.model_dump).encode()
