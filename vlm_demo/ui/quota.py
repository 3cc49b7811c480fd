"""Lets ZeroGPU charge an API request to its caller, as it does the page's own events."""

import gradio as gr
from gradio.context import LocalContext
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send


def naming_the_caller(app: ASGIApp) -> ASGIApp:
    """`spaces` looks for the caller's quota token in this variable of Gradio's."""

    async def named(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            LocalContext.request.set(gr.Request(Request(scope)))
        await app(scope, receive, send)

    return named
