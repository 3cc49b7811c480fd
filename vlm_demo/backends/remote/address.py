"""Where a server is, and the secrets that only it may be sent."""

import base64
import ipaddress
import json
import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from vlm_demo.core.errors import InputError

_HIDDEN = "***"
_LONGEST_QUOTE = 300  # characters of a server's own words


@dataclass(frozen=True)
class Address:
    url: str  # of the API's root, with no user name or password
    host: str  # with the port; all that is ever shown of an address
    key_variable: str | None = field(default=None, compare=False)
    authorization: str = field(default="", repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, url: str, key_variable: str | None = None) -> "Address":
        """A key takes the place of a password in the URL. Errors never repeat the URL."""
        root, host, login = _split(url.strip())
        key = _read_key(key_variable)
        basic = base64.b64encode(":".join(login).encode()).decode() if any(login) else ""
        authorization = f"Bearer {key}" if key else f"Basic {basic}" if basic else ""
        secrets = filter(None, (key, basic, login[1] or login[0]))
        return cls(root, host, key_variable, authorization, tuple(secrets))

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": self.authorization} if self.authorization else {}

    @property
    def is_this_machine(self) -> bool:
        name = urlsplit(self.url).hostname or ""
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return name == "localhost"
        return address.is_loopback or address.is_unspecified

    def quotable(self, said: str) -> str:
        """A server's or a library's words, as one short line that holds no secret."""
        forms = {f for s in self.secrets for f in (s, quote(s, safe=""), json.dumps(s)[1:-1])}
        for form in sorted(forms, key=len, reverse=True):
            said = said.replace(form, _HIDDEN)
        line = "".join(filter(str.isprintable, " ".join(said.split())))
        return line[:_LONGEST_QUOTE].rstrip(". ")


def _split(url: str) -> tuple[str, str, tuple[str, str]]:
    problem = InputError(
        "A server's address must look like http://HOST:PORT/v1, with no ? or #, and with any"
        " special character in a password percent-encoded."
    )
    try:
        parts = urlsplit(url)
        _ = parts.port  # raises if it is no port
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise problem from None
    # An @ in the path is the rest of a password that holds a slash.
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.path:
        raise problem
    if re.search(r"[?#\s]", url) or not url.isprintable():
        raise problem
    host = parts.netloc.rpartition("@")[2].lower()
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    if not re.search(r"/v\d\w*(/|$)", path):
        path += "/v1"
    login = unquote(parts.username or ""), unquote(parts.password or "")
    return f"{parts.scheme}://{host}{path}", host, login


def _read_key(variable: str | None) -> str:
    key = os.environ.get(variable, "").strip() if variable else ""
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The key in {variable} must be printable ASCII characters.")
    return key
