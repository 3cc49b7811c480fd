"""Passwords, the API key, and the login page with its cookie."""

import base64
import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import jinja2
from cachetools import LRUCache, TTLCache
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from vlm_demo.core.settings import Settings
from vlm_demo.media.disk import delete_if_unused
from vlm_demo.server.http import PAUSE_S, UNCACHED, RefusedError, bounded_body, cookie, replay
from vlm_demo.ui.assets import ASSETS

KEY_HOLDER = ""  # the user's name when the key is all there is to log in with
MOST_GUESSES = 10
MOST_GUESSES_AT_A_NAME = 60  # from all addresses together, since a guesser may have many
_REMEMBERED_ADDRESSES = 100_000
LIFETIME_S = 30 * 24 * 3600  # of a login
_SECRET_BYTES = 32
_SIGNED = re.compile(r"([0-9a-f]{32})\.([0-9]{1,12})\.([0-9a-f]{64})")  # id, expiry, signature
_FORM_BYTES = 16_384


class Credentials:
    """For the event loop's thread alone."""

    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key.get_secret_value() if settings.api_key else None
        self.has_users = bool(settings.auth)
        self.passwords = settings.passwords or ({KEY_HOLDER: self._key} if self._key else {})
        self._guesses: TTLCache[str, int] = TTLCache(_REMEMBERED_ADDRESSES, PAUSE_S)
        self._guesses_at: TTLCache[int, int] = TTLCache(_REMEMBERED_ADDRESSES, PAUSE_S)
        self._familiar: LRUCache[tuple[str, str], bool] = LRUCache(_REMEMBERED_ADDRESSES)

    def check_login(self, request: Request, user: str, password: str) -> str:
        """Returns the user's name, or raises."""
        user = user.strip() if self.has_users else KEY_HOLDER
        is_right = _same(password, self.passwords.get(user, "")) and user in self.passwords
        self._count_try(request, user, is_right)
        if is_right:
            return user
        wrong = "user name or password" if self.has_users else "key"
        raise RefusedError(401, f"That {wrong} is not right.", "invalid_api_key")

    def _count_try(self, request: Request, user: str, is_right: bool) -> None:
        """After too many wrong tries the right one is refused too, or a guesser would go on."""
        address = request.client.host if request.client else ""
        name = hash(user)  # an unknown name counts too, and may be very long
        # A guesser must not lock users out of the places where they have logged in before.
        is_besieged = self._guesses_at.get(name, 0) >= MOST_GUESSES_AT_A_NAME
        if self._guesses.get(address, 0) >= MOST_GUESSES or (
            is_besieged and (address, user) not in self._familiar
        ):
            raise RefusedError(429, "Too many wrong tries. Wait a minute, then try again.")
        if is_right:
            self._familiar[address, user] = True
        else:
            self._guesses[address] = self._guesses.get(address, 0) + 1
            self._guesses_at[name] = self._guesses_at.get(name, 0) + 1

    def check_api(self, request: Request) -> str:
        """Returns the user's name, or raises. With no key, a user's login stands in for one."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        scheme, given = scheme.lower(), given.strip()
        if self._key and scheme == "bearer" and given:
            is_right = _same(given, self._key)
            self._count_try(request, KEY_HOLDER, is_right)
            if is_right:
                return KEY_HOLDER
        elif not self._key and (login := _login_in(scheme, given)) and ":" in login:
            return self.check_login(request, *login.split(":", 1))
        wanted = "KEY" if self._key else "USER:PASSWORD"
        message = f"The API key is missing or wrong: send `Authorization: Bearer {wanted}`."
        raise RefusedError(401, message, "invalid_api_key")


def _login_in(scheme: str, given: str) -> str | None:
    if scheme == "basic":
        with suppress(ValueError):
            return base64.b64decode(given).decode()
    return given if scheme == "bearer" else None


def _same(given: str, right: str) -> bool:
    """Digests are compared, so that the time taken does not tell even the length."""
    first, second = (hashlib.sha256(ascii(text).encode()).digest() for text in (given, right))
    return hmac.compare_digest(first, second)


class LoginCookies:
    """Each is signed, and says who logged in. It outlasts a restart, but not a new password."""

    def __init__(self, folder: Path, passwords: Mapping[str, str]) -> None:
        self._passwords = passwords
        self._withdrawn = folder / "ended"
        self._secret = _lasting_secret(folder / "secret")
        # Cookies ignore ports, so two servers on one machine need a name each.
        self.name = f"vlm-demo-login-{self._sign('cookie')[:8]}"

    def issue(self, user: str) -> str:
        name, expiry = secrets.token_hex(16), str(int(time.time()) + LIFETIME_S)
        return f"{name}.{expiry}.{self._sign(name, expiry, user, self._passwords[user])}"

    def user_of(self, signed: str) -> str | None:
        if not (found := _SIGNED.fullmatch(signed)):
            return None
        name, expiry, signature = found.groups()
        if int(expiry) < time.time() or (self._withdrawn / name).exists():
            return None
        for login in self._passwords.items():
            if hmac.compare_digest(signature, self._sign(name, expiry, *login)):
                return login[0]
        return None

    def withdraw(self, signed: str) -> None:
        """So that a copy of the cookie is worth nothing after logging out."""
        if self.user_of(signed) is None:
            return
        with suppress(OSError):
            self._withdrawn.mkdir(exist_ok=True)
            for earlier in self._withdrawn.iterdir():
                delete_if_unused(earlier, LIFETIME_S)
            (self._withdrawn / signed.partition(".")[0]).touch()

    def _sign(self, *parts: str) -> str:
        return hmac.new(self._secret, ascii(parts).encode(), "sha256").hexdigest()


def _lasting_secret(path: Path) -> bytes:
    with suppress(OSError):
        if len(saved := path.read_bytes()) == _SECRET_BYTES:
            return saved
    secret = secrets.token_bytes(_SECRET_BYTES)
    with suppress(OSError):  # on a full disk, logins last until the next restart
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_bytes(secret)
    return secret


class Login:
    """The login page. It stands alone, so that none of Gradio's files need be open."""

    def __init__(self, settings: Settings, credentials: Credentials) -> None:
        self._credentials = credentials
        self._cookies = LoginCookies(settings.data_dir / "logins", credentials.passwords)
        self._template = jinja2.Environment(autoescape=True).from_string(
            (ASSETS / "login.html").read_text("utf-8"),
            {
                "title": settings.title,
                "has_users": credentials.has_users,
                "icon": base64.b64encode((ASSETS / "favicon.svg").read_bytes()).decode(),
            },
        )

    def user_of(self, request: Request) -> str | None:
        return self._cookies.user_of(self._signed(request))

    def page(self, request: Request, status: int = 200, **shown: object) -> Response:
        html = self._template.render(
            home=_home(request),
            framed=request.headers.get("sec-fetch-dest") == "iframe",
            theme=request.query_params.get("__theme"),
            **shown,
        )
        return HTMLResponse(html, status, UNCACHED)

    async def log_in(self, request: Request) -> Response:
        if request.method != "POST":
            if self.user_of(request) is not None:
                return RedirectResponse(_home(request) + _theme(request, "?"), 303)
            return self.page(request, cookie_lost="accepted" in request.query_params)
        from_browser = "text/html" in request.headers.get("accept", "")
        name, password = await _fields(request)
        try:
            user = self._credentials.check_login(request, name, password)
        except RefusedError as refusal:
            if not from_browser:
                raise
            return self.page(request, refusal.status, problem=str(refusal), user=name)
        # The browser comes back here, which shows whether it kept the cookie.
        back = f"{_home(request)}login?accepted{_theme(request, '&')}"
        response = RedirectResponse(back, 303) if from_browser else JSONResponse({"success": True})
        return self._with_cookie(request, response, self._cookies.issue(user), LIFETIME_S)

    def log_out(self, request: Request) -> Response:
        self._cookies.withdraw(self._signed(request))
        return self._with_cookie(request, RedirectResponse(_home(request), 303), "", 0)

    def _signed(self, request: Request) -> str:
        return request.cookies.get(self._cookies.name, "")

    def _with_cookie(self, request: Request, response: Response, signed: str, age: int) -> Response:
        response.headers.append("set-cookie", cookie(request, self._cookies.name, signed, age))
        response.headers.update(UNCACHED)
        return response


async def _fields(request: Request) -> tuple[str, str]:
    body = await bounded_body(request, _FORM_BYTES, "That is too long for a login.")
    try:
        form = await replay(request, body).form(max_files=0)
    except (MultiPartException, HTTPException, ValueError) as error:
        raise RefusedError(400, "Send username and password as form fields.") from error
    return str(form.get("username", "")), str(form.get("password", ""))


def _home(request: Request) -> str:
    """Relative unless the operator gave a path, since a proxy may have added one."""
    return f"{request.scope.get('root_path') or '.'}/"


def _theme(request: Request, joiner: str) -> str:
    theme = request.query_params.get("__theme")
    return f"{joiner}__theme={theme}" if theme in ("light", "dark") else ""
