"""What the guard's parts share: refusals, bounded bodies, cookies and headers."""

import re
import secrets
from collections.abc import AsyncIterator, Mapping

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Message, Send

from vlm_demo.core.settings import on_space
from vlm_demo.ui.identity import BROWSER_COOKIE

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
PAUSE_S = 60  # after too many wrong tries
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(PAUSE_S)}}
_LONGEST_COOKIE_S = 400 * 24 * 3600  # browsers allow no more
# Gradio needs inline and evaluated script, but nothing may come from or go to another host.
_DEFAULT_HEADERS = {
    "content-security-policy": (
        "default-src 'self' data: blob:; script-src 'self' 'unsafe-inline' 'unsafe-eval' blob:; "
        "style-src 'self' 'unsafe-inline'; object-src 'none'; base-uri 'self'; form-action 'self'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}
UNCACHED = {"cache-control": "no-store"}


class RefusedError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def for_api(self) -> Response:
        """OpenAI's shape."""
        kind = _KINDS.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return JSONResponse({"error": error}, self.status, _HEADERS.get(self.status))

    def for_page(self, is_upload: bool) -> Response:
        """Gradio's script shows an upload's answer as it is, and elsewhere reads either name."""
        if is_upload:
            return PlainTextResponse(str(self), self.status)
        return JSONResponse({"error": str(self), "detail": str(self)}, self.status)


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


def replay(request: Request, body: bytes) -> Request:
    """Hands on a body that has been read, and then news of a disconnect."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await request.receive()

    return Request(request.scope, receive_again)


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def cookie(request: Request, name: str, value: str, lifetime_s: int) -> str:
    """Over https it also works in another site's frame, where it is kept apart for that site."""
    forwarded = request.headers.get("x-forwarded-proto", "")
    secure = request.scope["scheme"] == "https" or forwarded.startswith("https")
    if secure or (on_space() and request.headers.get("host", "").endswith(".hf.space")):
        reach = "Secure; SameSite=None; Partitioned"
    else:
        reach = "SameSite=Lax"
    return f"{name}={value}; Max-Age={lifetime_s}; Path=/; HttpOnly; {reach}"


def browser_cookie(request: Request) -> str:
    """A new name for this browser, or its old one with more time."""
    secret = request.cookies.get(BROWSER_COOKIE, "")
    if not re.fullmatch(r"[\w-]{1,128}", secret, re.ASCII):
        secret = secrets.token_urlsafe(32)
    return cookie(request, BROWSER_COOKIE, secret, _LONGEST_COOKIE_S)


def with_headers(send: Send, on_success: Mapping[str, str]) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message.setdefault("headers", [])
            headers = MutableHeaders(scope=message)
            for name, value in _DEFAULT_HEADERS.items():
                headers.setdefault(name, value)
            headers.update(on_success if message["status"] == 200 else {})
        await send(message)

    return send_with_headers
