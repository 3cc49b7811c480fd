"""Request bodies, read no further than a limit."""

from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.types import Message, Receive

from vlm_demo.server.access.refusals import RefusedError


async def bounded_chunks(request: Request, most_bytes: int, advice: str) -> AsyncIterator[bytes]:
    too_large = RefusedError(413, advice)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most_bytes:
        raise too_large
    seen = 0
    async for chunk in request.stream():
        seen += len(chunk)
        if seen > most_bytes:
            raise too_large
        yield chunk


async def bounded_body(request: Request, most_bytes: int, advice: str) -> bytes:
    return b"".join([chunk async for chunk in bounded_chunks(request, most_bytes, advice)])


def replay(body: bytes, receive: Receive) -> Receive:
    """Hands on a body that has been read, and then news of a disconnect."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()
