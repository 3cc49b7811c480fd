"""Checks what the page sends to Gradio's queue, and keeps each holder's sessions apart."""

import json
from collections.abc import Iterator

from starlette.requests import Request

from vlm_demo.core.limits import Limits
from vlm_demo.server.access.bodies import bounded_body, media_type
from vlm_demo.server.access.files import VisitorFiles
from vlm_demo.server.access.refusals import RefusedError

_BYTES_A_CHARACTER = 40  # a question, a system prompt and a chain, all in JSON's longest escapes
_OTHER_BYTES = 1_000_000


def own_session(holder: str, session_hash: object) -> str:
    """The browser picks the hash, so the same one must mean another session to anyone else."""
    return f"{holder}-{str(session_hash)[:64]}"


async def checked_event(
    request: Request, holder: str, files: VisitorFiles, limits: Limits
) -> bytes:
    if media_type(request) != "application/json":
        raise RefusedError(415, "Send application/json.")
    most = limits.message_chars * _BYTES_A_CHARACTER + _OTHER_BYTES
    advice = f"That is over the limit of {limits.message_chars:,} characters a message."
    body = await bounded_body(request, most, advice)
    try:
        event = json.loads(body)
        event["session_hash"] = own_session(holder, event.get("session_hash"))
        for path in _paths(event):
            files.check(path, holder)
        return json.dumps(event).encode()
    except (ValueError, AttributeError, RecursionError) as error:
        raise RefusedError(400, "The body is not a JSON object.") from error


def _paths(value: object) -> Iterator[str]:
    """Gradio opens or downloads whatever a `path` names, however deep it lies."""
    if isinstance(value, dict):
        if isinstance(path := value.get("path"), str):
            yield path
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _paths(item)
