"""Checks passwords and the API key."""

import base64
import hashlib
import hmac
from contextlib import suppress

from cachetools import LRUCache, TTLCache
from starlette.requests import Request

from vlm_demo.core.settings import Settings
from vlm_demo.server.access.refusals import PAUSE_S, RefusedError

KEY_HOLDER = ""  # the user's name when the key is all there is to log in with
MOST_GUESSES = 10
MOST_GUESSES_AT_A_NAME = 60  # from all addresses together, since a guesser may have many
_REMEMBERED_ADDRESSES = 100_000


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
