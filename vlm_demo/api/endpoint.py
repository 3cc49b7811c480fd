"""Runs a route's work on threads of its own, sends the result, and stops it on a disconnect."""

import asyncio
import contextvars
import json
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vlm_demo.api.bodies import Intake, parse_json
from vlm_demo.api.errors import ApiError, as_api_error
from vlm_demo.api.shapes import Json
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Action

_JSON = "application/json"
_KEEP_ALIVE_S = 10  # proxies close a stream that is silent while it waits in the queue
_STALLED_S = 300  # a reader that takes nothing for so long is let go
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


@dataclass(frozen=True)
class Whole:
    finish: Callable[[], Json]


@dataclass(frozen=True)
class Streamed:
    chunks: Iterator[Json]


# Checks a body and starts its work. Whatever it raises still gets its own status.
Start = Callable[[Runtime, Json, Action], Whole | Streamed]


@dataclass(frozen=True)
class Endpoint:
    runtime: Runtime
    intake: Intake
    start: Start

    def _begin(self, body: bytearray, action: Action) -> Whole | Streamed:
        return self.start(self.runtime, parse_json(body), action)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        action: Action | None = None
        watcher: asyncio.Task[None] | None = None
        try:
            async with self.intake.body_of(request) as body:
                action = self.runtime.begin(_owner_of(request))
                watcher = asyncio.create_task(_cancel_on_disconnect(receive, action))
                work = await _in_thread(partial(self._begin, body, action))
            if isinstance(work, Streamed):
                await _send_stream(work.chunks, send)
                return
            response = Response(await _in_thread(lambda: _dump(work.finish())), media_type=_JSON)
        except ClientDisconnect:
            return
        except Exception as error:
            response = as_api_error(error).response()
        finally:
            if watcher:
                watcher.cancel()
            if action:
                action.cancel()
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
    arrivals = _run_apart(lambda: iter([work()]))
    result = await arrivals.get()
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


async def _send_stream(chunks: Iterator[Json], send: Send) -> None:
    with suppress(OSError):  # the client has gone, or has stalled
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        async for event in _events(chunks):
            async with asyncio.timeout(_STALLED_S):
                await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def _events(chunks: Iterator[Json]) -> AsyncIterator[bytes]:
    arrivals = _run_apart(lambda: map(_event, chunks))
    while True:
        try:
            async with asyncio.timeout(_KEEP_ALIVE_S):
                item = await arrivals.get()
        except TimeoutError:
            item = b": waiting\n\n"
        if item is None:
            break
        yield _event(item.as_json()) if isinstance(item, ApiError) else item
    yield b"data: [DONE]\n\n"


def _event(data: Json) -> bytes:
    return b"data: " + _dump(data) + b"\n\n"


def _dump(data: Json) -> bytes:
    # In ASCII, since some clients split a stream at Unicode's other line breaks too.
    return json.dumps(data, separators=(",", ":")).encode()
