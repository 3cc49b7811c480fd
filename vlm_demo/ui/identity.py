"""Whose request this is: the logged-in user's, or else the browser's."""

import hashlib

import gradio as gr

from vlm_demo.ui.gradio_internals import current_request

BROWSER_COOKIE = "vlm-demo-browser"
UNLISTED = "unlisted"  # holds files for browsers that keep no cookies, under random names


def owner_of(request: gr.Request) -> str:
    if request.username:
        return f"user:{request.username}"
    secret = request.cookies.get(BROWSER_COOKIE) or request.session_hash or ""
    # Only a digest is ever stored, so a copy of the data folder opens nobody's page.
    return f"browser:{hashlib.sha256(secret.encode()).hexdigest()}"


def holder_of(user: str | None, browser_secret: str | None) -> str:
    """The name of the folder for an owner's files. An <img> sends cookies but no session hash."""
    if not (user or browser_secret):
        return UNLISTED
    known_as = ("user", user) if user else ("browser", browser_secret)
    return hashlib.sha256(ascii(known_as).encode()).hexdigest()[:32]


def current_holder() -> str:
    """The holder whose event this thread is handling."""
    request = current_request()
    if request is None:
        return UNLISTED
    return holder_of(request.username, request.cookies.get(BROWSER_COOKIE))
