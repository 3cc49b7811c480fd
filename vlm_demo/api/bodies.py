"""Request bodies: bounded while they are read, then parsed and checked."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from vlm_demo.api.errors import ApiError
from vlm_demo.core.errors import BusyError, first_line
from vlm_demo.core.limits import Limits

Body = TypeVar("Body", bound=BaseModel)

PIECE = 1 << 20
_BESIDE_ONE_FILE = 16_000_000  # bytes
_LARGEST_BODIES_AT_ONCE = 4
_ALWAYS_READ = 1_000_000  # bytes; others' large uploads must not keep a small request out
_SPARE_REQUESTS = 32  # beyond the queue's length, for those that need not wait in it
_SILENCE_S = 60
_READING_S = 600
_MOST_VALUES = 250_000  # a parsed value takes many times the memory of its text


class Intake:
    """Counts the requests that have not yet reached a queue. Used on the event loop only."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._most_bytes = limits.file_bytes * 4 // 3 + _BESIDE_ONE_FILE
        self._requests = 0
        self._bytes = 0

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


def parse_json(body: bytearray) -> dict[str, Any]:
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


def occurrences(text: Any, mark: str | bytes) -> int:
    """In pieces, so that other threads run between them. Finding is far quicker than counting."""
    spans = ((at, at + PIECE) for at in range(0, len(text), PIECE))
    return sum(text.count(mark, *span) for span in spans if text.find(mark, *span) >= 0)


def validate(shape: type[Body], data: dict[str, Any]) -> Body:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
    # Names in angle brackets tell the members of a union apart, and are no part of the body.
    steps = [step for step in problem["loc"] if not str(step).startswith("<")]
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:80]}" for s in steps).lstrip(".")
    if problem["type"] == "missing":
        raise ApiError(f"{path} is required.", path, code="missing_required_parameter")
    if problem["type"] == "extra_forbidden":
        raise ApiError(f"{path} is not supported here.", path, code="unsupported_parameter")
    advice = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    raise ApiError(f"{path or 'The body'} is not valid: {advice[0].lower()}{advice[1:]}.", path)
