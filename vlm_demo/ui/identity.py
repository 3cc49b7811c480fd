"""Whose request this is: the logged-in user's, or else the browser's."""

import hashlib

import gradio as gr

BROWSER_COOKIE = "vlm-demo-browser"


def owner_of(request: gr.Request) -> str:
    if request.username:
        return f"user:{request.username}"
    secret = request.cookies.get(BROWSER_COOKIE) or request.session_hash or ""
    # Only a digest is ever stored, so a copy of the data folder opens nobody's page.
    return f"browser:{hashlib.sha256(secret.encode()).hexdigest()}"
