"""The signed cookie that says who has logged in. It outlasts a restart, but not a new password."""

import hmac
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from vlm_demo.media.disk import delete_if_unused

LIFETIME_S = 30 * 24 * 3600
_SECRET_BYTES = 32
_TICKET = re.compile(r"([0-9a-f]{32})\.([0-9]{1,12})\.([0-9a-f]{64})")  # id, expiry, signature


class Tickets:
    def __init__(self, folder: Path, passwords: Mapping[str, str]) -> None:
        self._passwords = passwords
        self._withdrawn = folder / "ended"
        self._secret = _lasting_secret(folder / "secret")
        # Cookies ignore ports, so two servers on one machine need a name each.
        self.cookie = f"vlm-demo-login-{self._sign('cookie')[:8]}"

    def issue(self, user: str) -> str:
        name, expiry = secrets.token_hex(16), str(int(time.time()) + LIFETIME_S)
        return f"{name}.{expiry}.{self._sign(name, expiry, user, self._passwords[user])}"

    def user_of(self, ticket: str) -> str | None:
        if not (found := _TICKET.fullmatch(ticket)):
            return None
        name, expiry, signature = found.groups()
        if int(expiry) < time.time() or (self._withdrawn / name).exists():
            return None
        for login in self._passwords.items():
            if hmac.compare_digest(signature, self._sign(name, expiry, *login)):
                return login[0]
        return None

    def withdraw(self, ticket: str) -> None:
        """So that a copy of the cookie is worth nothing after logging out."""
        if self.user_of(ticket) is None:
            return
        with suppress(OSError):
            self._withdrawn.mkdir(exist_ok=True)
            for earlier in self._withdrawn.iterdir():
                delete_if_unused(earlier, LIFETIME_S)
            (self._withdrawn / ticket.partition(".")[0]).touch()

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
