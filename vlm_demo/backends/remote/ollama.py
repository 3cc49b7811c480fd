"""Ollama drops the start of a long prompt in silence, and tells its context only in its own API."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx2

from vlm_demo.backends.remote.server import Listed, Server

OWNER = "ollama"
DEFAULT_CONTEXT_TOKENS = 4096  # with less than 24 GiB of GPU memory
COUNTED_PICTURE_TOKENS = 768  # for any picture, when it decides what to drop
LEAST_QWEN_TOKENS = 1024  # it enlarges a smaller picture

_NAMESPACE = "library"  # the `owned_by` of its own models, which shows through a proxy


def examined(server: Server, model: Listed) -> Listed:
    """The model with its context and architecture, if the server is Ollama."""
    if model.context_tokens:
        return model
    if not (
        model.owner in (_NAMESPACE, OWNER)
        or "models" in _ask(server, "ps")
        or list(_ask(server, "version")) == ["version"]
    ):
        return model
    model, named = replace(model, owner=OWNER), {"model": model.name}
    with suppress(AttributeError, TypeError, ValueError):  # an answer of another form
        shown = _ask(server, "show", named)
        facts = shown.get("model_info") or {}
        architecture = str(facts.get("general.architecture", ""))
        model = replace(model, architecture=architecture)
        trained = int(facts.get(f"{architecture}.context_length") or 0)
        if chosen := re.search(r"^num_ctx\s+(\d+)", shown.get("parameters") or "", re.MULTILINE):
            model = replace(model, context_tokens=min(int(chosen[1]), trained or int(chosen[1])))
        elif 0 < trained < DEFAULT_CONTEXT_TOKENS:
            model = replace(model, context_tokens=trained)
        # With no prompt this loads the model as a question would, which settles its context.
        _ask(server, "generate", named | {"stream": False}, server.settings.timeout_seconds)
        for row in _ask(server, "ps").get("models") or ():
            if model.name in (row.get("name"), row.get("model")) and row.get("context_length"):
                model = replace(model, context_tokens=int(row["context_length"]))
    return model


def _ask(
    server: Server, route: str, body: dict[str, Any] | None = None, timeout_s: float | None = None
) -> dict[str, Any]:
    """Empty if the server has no such route."""
    url = f"{server.address.url.removesuffix('/v1')}/api/{route}"
    with suppress(httpx2.HTTPError, ValueError), httpx2.Client(**server.client_options()) as client:
        method = "POST" if body else "GET"
        response = client.request(method, url, json=body, timeout=timeout_s or server.promptly_s)
        if isinstance(document := response.raise_for_status().json(), dict):
            return document
    return {}
