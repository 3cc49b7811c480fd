"""Where a server is, the secrets that only it may be sent, and its failures told without them."""

import base64
import ipaddress
import json
import os
import random
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import httpx2

from vlm_demo.core.errors import (
    BusyError,
    InputError,
    ModelError,
    TooLongError,
    UnusableModelError,
    VlmDemoError,
)

_LONGEST_QUOTE = 300  # characters of a server's own words
FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30
_PASSING = (408, 429, 500, 502, 503, 504)
_STATUS_OF_CODE = {"rate_limit_exceeded": "429", "context_length_exceeded": "400"}
_TOO_LONG = re.compile(
    r"context|max_model_len|model length|too (long|many (tokens|images))|at most \d+ image",
    re.IGNORECASE,
)
_BUSY = re.compile(r"queue|busy|overload", re.IGNORECASE)  # 503 also means that nothing is there


@dataclass
class Failure(Exception):
    error: VlmDemoError
    may_pass: bool = False
    retry_after_s: float | None = None
    complaint: str = ""  # what the server said against the request

    def pause_s(self, tries: int, retries: int) -> float | None:
        """How long to wait after this many tries; None to give up."""
        if not self.may_pass or tries > retries:
            return None
        if self.retry_after_s is not None:
            return self.retry_after_s if self.retry_after_s <= _LONGEST_PAUSE_S else None
        doubled_s = FIRST_PAUSE_S * 2 ** min(tries - 1, 6)
        return min(doubled_s, _LONGEST_PAUSE_S) * random.uniform(1, 1.25)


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
        key = os.environ.get(key_variable, "").strip() if key_variable else ""
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"The key in {key_variable} must be printable ASCII characters.")
        basic = base64.b64encode(":".join(login).encode()).decode() if any(login) else ""
        authorization = f"Bearer {key}" if key else f"Basic {basic}" if basic else ""
        secrets = filter(None, (key, basic, login[1] or login[0]))
        return cls(root, host, key_variable, authorization, tuple(secrets))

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
            said = said.replace(form, "***")
        line = "".join(filter(str.isprintable, " ".join(said.split())))
        return line[:_LONGEST_QUOTE].rstrip(". ")

    def failure(self, what: str, kind: type[VlmDemoError] = ModelError, **more: Any) -> Failure:
        return Failure(kind(f"The server at {self.host} {what}."), **more)

    def failed_response(self, response: httpx2.Response, body: bytes) -> Failure:
        status = response.status_code
        if status in (401, 403):
            # Its own words are left out, since some servers repeat a part of the key.
            return self.failure(f"{self._key_advice()} (status {status})", UnusableModelError)
        if response.is_redirect:
            told = "answered with a redirect, which is not followed; give its final address"
            return self.failure(told, UnusableModelError)
        try:
            said = self.quotable(_message_of(json.loads(body)))
        except ValueError:
            text = body.decode(errors="replace").lstrip()
            said = "" if text.startswith("<") else self.quotable(text)  # not a proxy's page
        if status in (404, 405):
            told = f"answered with {_answer(status, said)}; check the address and the model's name"
            return self.failure(told, UnusableModelError)
        wait_s = _retry_after_s(response.headers.get("retry-after", ""))
        return replace(self._by_status(status, said, wait_s), retry_after_s=wait_s)

    def failed_chunk(self, chunk: dict[str, Any]) -> Failure:
        """An error in a stream that began with status 200, where its code is the true status."""
        said = self.quotable(_message_of(chunk))
        code = str((chunk["error"] if isinstance(chunk.get("error"), dict) else chunk).get("code"))
        if re.fullmatch(r"[45]\d\d", code := _STATUS_OF_CODE.get(code, code)):
            return replace(self._by_status(int(code), said), complaint=said)
        return self.failure(f"failed: {said}", complaint=said)

    def failed_connection(self, error: Exception) -> Failure:
        cause = self.quotable(str(error)) or type(error).__name__
        told = "broke the connection" + f" ({cause})" * ("peer closed" not in cause)
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
            told = f"cannot be reached ({cause}); check that it is running"
        return self.failure(told, may_pass=isinstance(error, httpx2.TransportError))

    def _by_status(self, status: int, said: str, wait_s: float | None = None) -> Failure:
        answer = _answer(status, said)
        if status < 500 and status not in _PASSING:
            kind = TooLongError if status == 413 or _TOO_LONG.search(said) else InputError
            return self.failure(f"refused the request with {answer}", kind, complaint=said)
        if status == 429 or (status == 503 and _BUSY.search(said)):
            when = f"in {wait_s:,.0f} s" if wait_s and wait_s >= 1 else "later"
            return self.failure(f"is busy ({answer}); try again {when}", BusyError, may_pass=True)
        return self.failure(f"failed with {answer}", may_pass=status in _PASSING)

    def _key_advice(self) -> str:
        if self.authorization.startswith("Bearer"):
            return f"refused the key in {self.key_variable}"
        if self.authorization:
            return "refused the user name and password in its address"
        if self.key_variable:
            return f"wants a key; put it in {self.key_variable}"
        return "wants a key; name its variable with server_key_env in the catalog"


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


def _answer(status: int, said: str) -> str:
    return f"status {status}: {said}" if said else f"status {status}"


def _message_of(document: object) -> str:
    """OpenAI nests it in `error`, FastAPI calls it `detail`, and others give it bare."""
    for key in ("error", "message", "detail", "msg"):
        if isinstance(document, dict) and document.get(key):
            return _message_of(document[key])
    return document if isinstance(document, str) else json.dumps(document)


def _retry_after_s(header: str) -> float | None:
    if re.fullmatch(r"\d{1,9}(\.\d+)?", header.strip()):
        return float(header)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None
