"""Cookies, and the headers that tell a browser what a response may do."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import Message, Send

from vlm_demo.core.settings import on_space
from vlm_demo.ui.identity import BROWSER_COOKIE

_LONGEST_COOKIE_S = 400 * 24 * 3600  # browsers allow no more
# Gradio needs inline and evaluated script, but nothing may come from or go to another host.
_PAGE_POLICY = (
    "default-src 'self' data: blob:; script-src 'self' 'unsafe-inline' 'unsafe-eval' blob:; "
    "style-src 'self' 'unsafe-inline'; object-src 'none'; base-uri 'self'; form-action 'self'"
)
_DEFAULTS = {
    "content-security-policy": _PAGE_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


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


def with_headers(send: Send, set_cookie: str | None = None) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message.setdefault("headers", [])
            headers = MutableHeaders(scope=message)
            for name, value in _DEFAULTS.items():
                headers.setdefault(name, value)
            if set_cookie:
                headers.append("set-cookie", set_cookie)
                headers["cache-control"] = "no-store"  # or a proxy could hand it to the next person
        await send(message)

    return send_with_headers
