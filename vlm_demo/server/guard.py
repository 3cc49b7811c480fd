"""The outermost layer of the server. What it does not name is refused."""

import ipaddress
import json
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from vlm_demo.core.settings import Settings
from vlm_demo.server.cleanup import Cleanup
from vlm_demo.server.files import VisitorFiles
from vlm_demo.server.http import (
    UNCACHED,
    RefusedError,
    bounded_body,
    browser_cookie,
    media_type,
    replay,
    with_headers,
)
from vlm_demo.server.login import Credentials, Login
from vlm_demo.ui.identity import BROWSER_COOKIE, holder_of, is_forwarded, uploads_root

# Of Gradio's many routes, the ones that the page and gradio_client use.
_STATIC = re.compile(
    r"/(assets|static|svelte)/.+|/(theme\.css|favicon\.ico|robots\.txt|manifest\.json)"
    r"|/gradio_api/(info|app_id|login_check|user)/?"
)
_EVENT = re.compile(r"/gradio_api/(queue/join|cancel|reset|(run|api)/[^/]+)/?")
_FILE = "/gradio_api/file="
_UPLOAD = "/gradio_api/upload"
_HEARTBEAT = "/gradio_api/heartbeat/"
_PAGE = ("/", "/config", "/config/")
_NOTHING_HERE = "There is nothing at this address."
_BYTES_A_CHARACTER = 40  # a question, a system prompt and a chain, all in JSON's longest escapes
_OTHER_BYTES = 1_000_000
_USER = "user"  # where Starlette's own authentication would put it


def logged_in_user(request: Request) -> str | None:
    """For Gradio, which hands it to event handlers as `request.username`."""
    return request.scope.get(_USER)


class Guard:
    def __init__(
        self, settings: Settings, api_routes: Sequence[BaseRoute], cleanup: Cleanup
    ) -> None:
        self._settings = settings
        self._api_routes = api_routes
        self._credentials = Credentials(settings)
        self._login = Login(settings, self._credentials) if settings.has_login else None
        self._files = VisitorFiles(uploads_root(settings.data_dir), settings.limits, cleanup)
        self.starting = True  # Gradio starts its queue by calling its own server

    def around(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._answer(app, Request(scope, receive), send)
            elif scope["type"] == "websocket":  # the page uses none
                await send({"type": "websocket.close", "code": 1008})
            else:
                await app(scope, receive, send)

        return guarded

    async def _answer(self, app: ASGIApp, request: Request, send: Send) -> None:
        path = _route_path(request.scope)
        for_api = path.startswith("/v1/") or any(
            route.matches(dict(request.scope))[0] != Match.NONE for route in self._api_routes
        )
        try:
            verdict = await self._judge(request, path, for_api)
        except RefusedError as refusal:
            verdict = refusal.for_api() if for_api else refusal.for_page(path == _UPLOAD)
        except ClientDisconnect:
            verdict = Response(status_code=400)
        if isinstance(verdict, Response):
            await verdict(request.scope, request.receive, with_headers(send, {}))
            return
        # With an Origin, Gradio would add headers that let that origin read the answer.
        headers = [pair for pair in verdict.scope["headers"] if pair[0] != b"origin"]
        send = with_headers(send, _own_headers(request, path))
        await app({**verdict.scope, "headers": headers}, verdict.receive, send)

    async def _judge(self, request: Request, path: str, for_api: bool) -> Response | Request:
        """Our own answer, or the request as it may go on to the app."""
        if (path == "/health" and request.method in ("GET", "HEAD")) or (
            path == "/gradio_api/startup-events" and self.starting
        ):
            return request
        self._check_site(request, path)
        if for_api:
            return self._to_api(request)
        if self._login is None:
            return await self._to_page(request, path, None)
        if path in ("/login", "/login/"):
            return await self._login.log_in(request)
        if path == "/logout":
            return self._login.log_out(request)
        if (user := self._login.user_of(request)) is not None:
            return await self._to_page(request, path, user)
        if path == "/" and request.method in ("GET", "HEAD"):
            return self._login.page(request)
        raise RefusedError(401, "You are not logged in: reload the page.")

    def _check_site(self, request: Request, path: str) -> None:
        # The other site cannot read what its link or frame leads to.
        is_link = request.method == "GET" and request.headers.get("sec-fetch-mode") == "navigate"
        if _is_cross_site(request) and not (is_link and path in ("/", "/login")):
            raise RefusedError(403, "Requests from other websites are refused.")
        settings = self._settings
        is_private = settings.is_loopback and not settings.has_login
        if is_private and _is_rebound(request, settings.host, settings.port):
            raise RefusedError(
                403,
                "This server has no login, so it answers only as localhost,"
                " or through a proxy that sends X-Forwarded-For.",
            )

    def _to_api(self, request: Request) -> Request:
        user = self._credentials.check_api(request) if self._settings.has_login else None
        if not self._settings.api:
            raise RefusedError(404, "The API is off here; VLM_DEMO_API=1 turns it on.", "api_off")
        is_text = request.method == "POST" and media_type(request) == "text/plain"
        if is_text and not self._settings.has_login:
            # Any website's form can send that type, with JSON inside.
            raise RefusedError(415, "Send `Content-Type: application/json`.")
        request.scope[_USER] = user
        return request

    async def _to_page(self, request: Request, path: str, user: str | None) -> Response | Request:
        holder = holder_of(user, request.cookies.get(BROWSER_COOKIE))
        request.scope[_USER] = user
        if request.method in ("GET", "HEAD"):
            return self._to_read(request, path, holder)
        if request.method == "POST":
            if path == _UPLOAD:
                return await self._files.receive(request, holder)
            if path == "/login":  # a client may bring a password that is not needed
                return JSONResponse({"success": True})
            if _EVENT.fullmatch(path):
                return replay(request, await self._checked_event(request, holder))
        raise RefusedError(404, _NOTHING_HERE)

    def _to_read(self, request: Request, path: str, holder: str) -> Response | Request:
        if path.startswith(_FILE):
            return self._files.send(path.removeprefix(_FILE), holder)
        if path == "/gradio_api/upload_progress":
            return Response(status_code=204)  # tells the browser to stop asking
        if path == "/login":
            return RedirectResponse("./", 303)
        scope = dict(request.scope)
        if path in _PAGE:
            scope["query_string"] = b""  # it could name a file for Gradio to build the page from
        elif path == "/gradio_api/queue/data":
            session = _own_session(holder, request.query_params.get("session_hash"))
            scope["query_string"] = urlencode({"session_hash": session}).encode()
        elif path.startswith(_HEARTBEAT):
            session = _own_session(holder, path.removeprefix(_HEARTBEAT))
            scope["path"] = scope["path"].removesuffix(path) + _HEARTBEAT + session
        elif not _STATIC.fullmatch(path):
            raise RefusedError(404, _NOTHING_HERE)
        return Request(scope, request.receive)

    async def _checked_event(self, request: Request, holder: str) -> bytes:
        """What the page sends to Gradio's queue, in the holder's own session."""
        if media_type(request) != "application/json":
            raise RefusedError(415, "Send application/json.")
        chars = self._settings.limits.message_chars
        advice = f"That is over the limit of {chars:,} characters a message."
        body = await bounded_body(request, chars * _BYTES_A_CHARACTER + _OTHER_BYTES, advice)
        try:
            event = json.loads(body)
            event["session_hash"] = _own_session(holder, event.get("session_hash"))
            for path in _paths(event):
                self._files.check(path, holder)
            return json.dumps(event).encode()
        except (ValueError, AttributeError, RecursionError) as error:
            raise RefusedError(400, "The body is not a JSON object.") from error


def _own_headers(request: Request, path: str) -> dict[str, str]:
    if path in _PAGE:  # a proxy that cached it could hand the cookie to the next person
        return {"set-cookie": browser_cookie(request), **UNCACHED}
    if path.startswith("/assets/"):  # named by their digests; Gradio would compress them anew
        return {"cache-control": "private, max-age=31536000, immutable"}
    return {}


def _own_session(holder: str, session_hash: object) -> str:
    """The browser picks the hash, so the same one must mean another session to anyone else."""
    return f"{holder}-{str(session_hash)[:64]}"


def _route_path(scope: Scope) -> str:
    """The path as the router will see it: a proxy may or may not have taken its prefix off."""
    path, root = scope["path"], scope.get("root_path", "")
    if root and (path == root or path.startswith(f"{root}/")):
        return path.removeprefix(root) or "/"
    return path


def _is_cross_site(request: Request) -> bool:
    """Whether another origin's page made the request. Programs send neither header."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):  # sent only to https and to this machine
        return site not in ("same-origin", "none")
    if "origin" not in headers:
        return False
    name, port = _name_and_port(headers["origin"].partition("://")[2])
    hosts = (headers.get("host", ""), headers.get("x-forwarded-host", "").split(",")[0].strip())
    # Proxies often leave the port out.
    return not name or not any(_name_and_port(h) in ((name, port), (name, None)) for h in hosts)


def _is_rebound(request: Request, own_name: str, own_port: int) -> bool:
    """Whether a loopback server was reached under a name that a stranger may have pointed at it.

    Such a page can forge a proxy's headers, but not the port in Host, which is then our own.
    """
    name, port = _name_and_port(request.headers.get("host", "localhost"))
    known = ("localhost", "host.docker.internal", own_name.lower(), socket.gethostname().lower())
    if name in known or name.endswith(".localhost"):
        return False
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return False
    proxied = request.scope.get("root_path") or is_forwarded(request.headers)
    return not proxied or (port or 80) == own_port


def _name_and_port(authority: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//{authority}")
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def _paths(value: object) -> Iterator[str]:
    """Gradio opens or downloads whatever a `path` names, however deep it lies."""
    if isinstance(value, dict):
        if isinstance(path := value.get("path"), str):
            yield path
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _paths(item)
