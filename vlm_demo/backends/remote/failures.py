"""What went wrong in a call, in the user's terms, and whether to call again."""

import json
import random
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from vlm_demo.backends.remote.address import Address
from vlm_demo.core.errors import (
    BusyError,
    InputError,
    ModelError,
    TooLongError,
    UnusableModelError,
    VlmDemoError,
)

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
        return min(FIRST_PAUSE_S * 2 ** min(tries - 1, 6), _LONGEST_PAUSE_S) * random.uniform(
            1, 1.25
        )


def from_response(address: Address, response: httpx2.Response, body: bytes) -> Failure:
    status, server = response.status_code, f"The server at {address.host}"
    if status in (401, 403):
        # Its own words are left out, since some servers repeat a part of the key.
        return Failure(UnusableModelError(f"{server} {_key_advice(address)} (status {status})."))
    if response.is_redirect:
        advice = "which is not followed; give its final address"
        return Failure(UnusableModelError(f"{server} answered with a redirect, {advice}."))
    said = address.quotable(_message_in(body))
    if status in (404, 405):
        advice = "check the address and the model's name"
        told = f"{server} answered with {_answer(status, said)}; {advice}."
        return Failure(UnusableModelError(told))
    return _by_status(server, status, said, _retry_after_s(response.headers.get("retry-after", "")))


def from_chunk(address: Address, chunk: dict[str, Any]) -> Failure:
    """An error inside a stream that began with status 200, where its code is the true status."""
    server, said = f"The server at {address.host}", address.quotable(message_of(chunk))
    error = chunk["error"] if isinstance(chunk.get("error"), dict) else chunk
    code = str(error.get("code"))
    if re.fullmatch(r"[45]\d\d", code := _STATUS_OF_CODE.get(code, code)):
        return replace(_by_status(server, int(code), said), complaint=said)
    return Failure(ModelError(f"{server} failed: {said}."), complaint=said)


def _by_status(server: str, status: int, said: str, wait_s: float | None = None) -> Failure:
    answer = _answer(status, said)
    if status < 500 and status not in _PASSING:
        kind = TooLongError if status == 413 or _TOO_LONG.search(said) else InputError
        return Failure(kind(f"{server} refused the request with {answer}."), complaint=said)
    when = f"in {wait_s:,.0f} s" if wait_s and wait_s >= 1 else "later"
    if status == 429 or (status == 503 and _BUSY.search(said)):
        return Failure(BusyError(f"{server} is busy ({answer}); try again {when}."), True, wait_s)
    return Failure(ModelError(f"{server} failed with {answer}."), status in _PASSING, wait_s)


def _answer(status: int, said: str) -> str:
    return f"status {status}: {said}" if said else f"status {status}"


def from_exception(address: Address, error: Exception) -> Failure:
    cause = address.quotable(str(error)) or type(error).__name__
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
        told = f"cannot be reached ({cause}); check that it is running"
    elif "peer closed" in cause:
        told = "broke the connection"
    else:
        told = f"broke the connection ({cause})"
    may_pass = isinstance(error, httpx2.TransportError)
    return Failure(ModelError(f"The server at {address.host} {told}."), may_pass)


def message_of(document: object) -> str:
    """OpenAI nests it in `error`, FastAPI calls it `detail`, and others give it bare."""
    if isinstance(document, dict):
        keys = (key for key in ("error", "message", "detail", "msg") if document.get(key))
        if key := next(keys, None):
            return message_of(document[key])
    return document if isinstance(document, str) else json.dumps(document)


def _message_in(body: bytes) -> str:
    try:
        return message_of(json.loads(body))
    except ValueError:
        text = body.decode(errors="replace")
        return "" if text.lstrip().startswith("<") else text  # a proxy's page says nothing useful


def _key_advice(address: Address) -> str:
    variable = address.key_variable
    if address.authorization.startswith("Bearer"):
        return f"refused the key in {variable}"
    if address.authorization:
        return "refused the user name and password in its address"
    if variable:
        return f"wants a key; put it in {variable}"
    return "wants a key; name its variable with server_key_env in the catalog"


def _retry_after_s(header: str) -> float | None:
    if re.fullmatch(r"\d{1,9}(\.\d+)?", header.strip()):
        return float(header)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None
