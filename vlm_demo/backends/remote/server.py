"""One server: how it is called, its models, its line, and what it has turned out not to offer."""

import re
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import httpx2
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from vlm_demo.backends.fairness import FairQueue
from vlm_demo.backends.remote.address import Address, Failure
from vlm_demo.backends.stream import Ticket
from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits

_PREFIX = "VLM_DEMO_SERVER_"
KEY_VARIABLE = f"{_PREFIX}KEY"
_PROMPTLY_S = 10  # to connect, or to list the models
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
_MOST_NAMED = 8
OLLAMA = "ollama"
OLLAMA_CONTEXT_TOKENS = 4096  # its default, with less than 24 GiB of GPU memory
_OLLAMA_NAMESPACE = "library"  # the `owned_by` of its own models, which shows through a proxy


class ServerSettings(BaseSettings):
    """Each field is also the environment variable `VLM_DEMO_SERVER_<NAME>`."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    timeout_seconds: PositiveFloat = 120  # for the first piece of an answer, and for each next one
    retries: NonNegativeInt = 2
    concurrency: PositiveInt = 8  # requests open at once, on each server
    context_tokens: PositiveInt | None = None  # of a server that does not tell its own


def load_server_settings() -> ServerSettings:
    try:
        return ServerSettings()
    except ValidationError as error:
        problem = error.errors()[0]
        variable = _PREFIX + str(problem["loc"][0]).upper()
        advice = problem["msg"].lower()
        raise InputError(f"{problem['input']!r} is not a valid {variable}: {advice}.") from error


@dataclass(frozen=True)
class Listed:
    """What `/v1/models` says about one model."""

    name: str
    context_tokens: int | None = None
    owner: str = ""  # vLLM and SGLang give their own names
    root: str = ""  # the checkpoint behind an alias
    architecture: str = ""  # in Ollama's word


class Server:
    def __init__(self, address: Address, settings: ServerSettings, limits: Limits) -> None:
        self.address = address
        self.settings = settings
        self._promptly_s = min(_PROMPTLY_S, settings.timeout_seconds)
        self.line = FairQueue[Ticket](limits)
        self.top_k_refusal = ""  # its words, once it has refused the field
        self._models: dict[str, Listed] | None = None
        self._lock = threading.Lock()  # guards the line and the work
        self._work: dict[Ticket, Callable[[], None]] = {}  # of those that have not started

    def submit(self, ticket: Ticket, work: Callable[[], None]) -> None:
        """`work` gets a thread in its turn. It never raises, and returns soon after a cancel."""
        with self._lock:
            self.line.join(ticket, self.address.host)
            self._work[ticket] = work
            self._advance()

    def close(self) -> None:
        with self._lock:
            self.line.close()

    def client_options(self) -> dict[str, Any]:
        authorization = self.address.authorization
        trust_env = not self.address.is_this_machine  # a company proxy cannot reach this one
        return {
            "base_url": self.address.url,
            "headers": {"Authorization": authorization} if authorization else {},
            "follow_redirects": False,
            "trust_env": trust_env,
            "verify": _tls(trust_env),
            "timeout": httpx2.Timeout(None, connect=self._promptly_s),
        }

    def models(self) -> dict[str, Listed]:
        """By name; empty if the server has no such list. Only a success is remembered."""
        tries = 0
        while self._models is None:  # with no lock, so that nobody waits out others' failures too
            try:
                self._models = {model.name: model for model in self._list()}
            except Failure as failure:
                if (pause_s := failure.pause_s(tries := tries + 1, self.settings.retries)) is None:
                    raise failure.error from None
                time.sleep(pause_s)
        return self._models

    def offer(self) -> str:
        """The names that it lists, for a message."""
        names = list(self.models())
        shown = ", ".join(self.address.quotable(name) for name in names[:_MOST_NAMED])
        return f"it lists {shown or 'no models'}{' and more' if names[_MOST_NAMED:] else ''}"

    def examined(self, model: Listed) -> Listed:
        """With its context and architecture if this is Ollama, which tells them in its own API."""
        ask = self._ask_ollama
        is_named = model.owner in (_OLLAMA_NAMESPACE, OLLAMA)
        if model.context_tokens or not (
            is_named or "models" in ask("ps") or list(ask("version")) == ["version"]
        ):
            return model
        named, architecture, context = {"model": model.name}, "", None
        with suppress(AttributeError, TypeError, ValueError):  # an answer of another form
            shown = ask("show", named)
            facts = shown.get("model_info") or {}
            architecture = str(facts.get("general.architecture", ""))
            trained = int(facts.get(f"{architecture}.context_length") or 0)
            if chosen := re.search(r"(?m)^num_ctx\s+(\d+)", shown.get("parameters") or ""):
                context = min(int(chosen[1]), trained or int(chosen[1]))
            elif 0 < trained < OLLAMA_CONTEXT_TOKENS:
                context = trained
            # With no prompt this loads the model as a question would, which settles its context.
            ask("generate", named | {"stream": False}, self.settings.timeout_seconds)
            for row in ask("ps").get("models") or ():
                if model.name in (row.get("name"), row.get("model")) and row.get("context_length"):
                    context = int(row["context_length"])
        return Listed(model.name, context, OLLAMA, model.root, architecture)

    def _ask_ollama(self, route: str, body: object = None, timeout_s: float = 0) -> dict[str, Any]:
        """Empty if the server has no such route."""
        url = f"{self.address.url.removesuffix('/v1')}/api/{route}"
        with suppress(httpx2.HTTPError, ValueError):
            document = self._request(url, body, timeout_s).raise_for_status().json()
            return document if isinstance(document, dict) else {}
        return {}

    def _request(self, url: str, body: object = None, timeout_s: float = 0) -> httpx2.Response:
        with httpx2.Client(**self.client_options()) as client:
            method = "POST" if body else "GET"
            return client.request(method, url, json=body, timeout=timeout_s or self._promptly_s)

    def _advance(self) -> None:
        for ticket in self.line.in_turn()[: self.settings.concurrency]:
            if not ticket.started:
                self.line.start(ticket)
                run = partial(self._run, ticket, self._work[ticket])
                threading.Thread(target=run, name="vlm-demo-server", daemon=True).start()
        self._work = {each: self._work[each] for each in self.line.tickets if not each.started}

    def _run(self, ticket: Ticket, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._lock:
                self.line.leave(ticket)
                self._advance()

    def _list(self) -> list[Listed]:
        try:
            response = self._request("models")
        except httpx2.TimeoutException:
            late = f"did not list its models within {self._promptly_s:g} s"
            raise self.address.failure(late) from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise self.address.failed_connection(error) from None
        if response.status_code in (404, 405, 501):
            return []
        if not response.is_success:
            raise self.address.failed_response(response, response.content)
        try:
            document = response.json()
            rows = document if isinstance(document, list) else document["data"]
            return [_listed(row, rows) for row in rows or ()]
        except (ValueError, LookupError, TypeError, AttributeError):
            odd = "did not answer with a list of models; check the address"
            raise self.address.failure(odd) from None


@cache
def _tls(trust_env: bool) -> ssl.SSLContext:
    """Or every call would read the certificates again, even over plain HTTP."""
    return httpx2.create_ssl_context(trust_env=trust_env)


def _listed(row: dict[str, Any], rows: list[dict[str, Any]]) -> Listed:
    """An adapter is listed with no context, and with its own folder as its root."""
    base, root = row, row.get("root")
    if parent := row.get("parent"):
        base = next((each for each in rows if parent in (each["id"], each.get("root"))), {})
        root = base.get("root") or base.get("id") or parent
    lengths = (each.get(name) for each in (row, base) for name in _CONTEXT_FIELDS)
    context = next((n for n in lengths if isinstance(n, int) and n > 0), None)
    return Listed(str(row["id"]), context, str(row.get("owned_by") or ""), str(root or ""))
