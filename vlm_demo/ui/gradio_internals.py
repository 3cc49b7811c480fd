"""Everything that leans on Gradio's private parts. Check each when its version changes."""

from typing import Any

import gradio as gr
from gradio.blocks import Block, BlockContext
from gradio.context import LocalContext
from gradio.route_utils import GradioMultiPartParser
from gradio_client.utils import strip_invalid_filename_characters  # type: ignore[import-untyped]
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

# Beside what is defined here.
__all__ = ["Block", "BlockContext", "GradioMultiPartParser", "strip_invalid_filename_characters"]


def current_request() -> gr.Request | None:
    """That of the event which this thread is handling."""
    return LocalContext.request.get(None)


def start_queue(page: gr.Blocks) -> gr.Blocks:
    """It holds nobody back: models have their own, which can tell a visitor where they stand."""
    page.queue(default_concurrency_limit=None)
    page._queue.sleep_when_free = 0.01  # at Gradio's own rate, an idle server uses 5% of a core
    return page


def hang_up(page: gr.Blocks) -> None:
    """Stop listening, and drop every open connection."""
    server = page.server

    def abort() -> None:
        server.servers[0].close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()

    server.servers[0].get_loop().call_soon_threadsafe(abort)


def naming_the_caller(app: ASGIApp) -> ASGIApp:
    """Lets ZeroGPU charge an API request to its caller, as it does the page's own events:
    `spaces` looks for the caller's quota token in this variable."""

    async def named(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            LocalContext.request.set(gr.Request(Request(scope)))
        await app(scope, receive, send)

    return named


class WholeUpdates(gr.Blocks):
    """Gradio streams the edits from one update to the next, and the browser makes them in place,
    even in an update that still waits to be drawn. On a busy machine, "leave the buttons alone"
    would so wipe out the "show Stop" before it. A replaced update stays as it was."""

    def handle_streaming_diffs(
        self, block_fn: Any, data: list, *, final: bool, **others: Any
    ) -> list:
        updates = list(data)  # Gradio overwrites them with their edits
        sent = super().handle_streaming_diffs(block_fn, data, final=final, **others)
        if final:
            return sent
        return [
            [["replace", [], update]] if _edits_an_object(update, edits) else edits
            for update, edits in zip(updates, sent, strict=True)
        ]


def _edits_an_object(update: Any, edits: Any) -> bool:
    return isinstance(update, dict) and isinstance(edits, list) and bool(edits)
