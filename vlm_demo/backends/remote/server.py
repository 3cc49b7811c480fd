"""One server: how it is called, its models, its line, and what it has turned out not to offer."""

import itertools
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import httpx2
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from vlm_demo.backends.fairness import Line
from vlm_demo.backends.remote.address import Address
from vlm_demo.backends.remote.failures import Failure, from_exception, from_response
from vlm_demo.backends.stream import Ticket
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.limits import Limits

_PREFIX = "VLM_DEMO_SERVER_"
KEY_VARIABLE = f"{_PREFIX}KEY"
_PROMPTLY_S = 10  # to connect, or to list the models
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
_MOST_NAMED = 8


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
        raise InputError(
            f"{problem['input']!r} is not a valid {variable}: {problem['msg'].lower()}."
        ) from error


@dataclass(frozen=True)
class Listed:
    """What `/v1/models` says about one model."""

    name: str
    context_tokens: int | None = None
    owner: str = ""  # vLLM and SGLang give their own names
    root: str = ""  # the checkpoint behind an alias
    parent: str = ""  # the model that an adapter changes
    architecture: str = ""  # in Ollama's word


class Server:
    def __init__(self, address: Address, settings: ServerSettings, limits: Limits) -> None:
        self.address = address
        self.settings = settings
        self.line = Line[Ticket](limits)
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
        return {
            "base_url": self.address.url,
            "headers": self.address.headers,
            "follow_redirects": False,
            "trust_env": not self.address.is_this_machine,  # a company proxy cannot reach it
            "verify": self._tls,
            "timeout": httpx2.Timeout(None, connect=self.promptly_s),
        }

    def models(self) -> dict[str, Listed]:
        """By name; empty if the server has no such list. Only a success is remembered."""
        if self._models is None:
            # With no lock, so that no caller has to wait out the others' failures too.
            self._models = {model.name: model for model in self._list_with_retries()}
        return self._models

    def offer(self) -> str:
        """The names that it lists, for a message."""
        names = list(self.models())
        shown = ", ".join(self.address.quotable(name) for name in names[:_MOST_NAMED])
        return f"it lists {shown or 'no models'}{' and more' if names[_MOST_NAMED:] else ''}"

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Or every call would read the certificates again, even over plain HTTP."""
        return httpx2.create_ssl_context(trust_env=not self.address.is_this_machine)

    @property
    def promptly_s(self) -> float:
        return min(_PROMPTLY_S, self.settings.timeout_seconds)

    def _advance(self) -> None:
        for ticket in self.line.in_turn()[: self.settings.concurrency]:
            if not ticket.started:
                self.line.start(ticket)
                job = ticket, self._work[ticket]
                threading.Thread(
                    target=self._run, args=job, name="vlm-demo-server", daemon=True
                ).start()
        self._work = {each: self._work[each] for each in self.line.tickets if not each.started}

    def _run(self, ticket: Ticket, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._lock:
                self.line.leave(ticket)
                self._advance()

    def _list_with_retries(self) -> list[Listed]:
        for tries in itertools.count(1):
            try:
                return self._list()
            except Failure as failure:
                error, pause_s = failure.error, failure.pause_s(tries, self.settings.retries)
            if pause_s is None:
                break
            time.sleep(pause_s)
        raise error

    def _list(self) -> list[Listed]:
        try:
            with httpx2.Client(**self.client_options()) as client:
                response = client.get("models", timeout=self.promptly_s)
        except httpx2.TimeoutException:
            late = f"did not list its models within {self.promptly_s:g} s"
            raise Failure(ModelError(f"The server at {self.address.host} {late}.")) from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise from_exception(self.address, error) from None
        if response.status_code in (404, 405, 501):
            return []
        if not response.is_success:
            raise from_response(self.address, response, response.content)
        try:
            document = response.json()
            rows = document if isinstance(document, list) else document["data"]
            models = [_listed(row) for row in rows or ()]
            return [_with_parent(model, models) for model in models]
        except (ValueError, LookupError, TypeError, AttributeError):
            odd = "did not answer with a list of models; check the address"
            raise Failure(ModelError(f"The server at {self.address.host} {odd}.")) from None


def _listed(row: dict[str, Any]) -> Listed:
    lengths = (row.get(name) for name in _CONTEXT_FIELDS)
    context = next((n for n in lengths if isinstance(n, int) and n > 0), None)
    owner, root, parent = (str(row.get(name) or "") for name in ("owned_by", "root", "parent"))
    return Listed(str(row["id"]), context, owner, root, parent)


def _with_parent(model: Listed, models: list[Listed]) -> Listed:
    """An adapter is listed with no context, and with its own folder as its root."""
    if not model.parent:
        return model
    parents = (each for each in models if model.parent in (each.name, each.root))
    parent = next(parents, Listed(model.parent))
    context = model.context_tokens or parent.context_tokens
    return replace(model, context_tokens=context, root=parent.root or parent.name)
