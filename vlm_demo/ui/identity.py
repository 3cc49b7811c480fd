"""Whose request this is, and the folders that only they can open."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import gradio as gr

from vlm_demo.ui.gradio_internals import current_request

BROWSER_COOKIE = "vlm-demo-browser"
UNLISTED = "unlisted"  # holds files for browsers that keep no cookies, under random names
# In `uploads_root`. Each has a folder for every holder.
HELD_FOLDERS = RECEIVED, PREVIEWS = "received", "previews"
GRADIOS_COPIES = "[0-9a-f]" * 64  # beside them
_FORWARDING = ("forwarded", "x-forwarded-", "x-real-ip", "via")


def uploads_root(data_dir: Path) -> Path:
    """Gradio's folder. Only what lies in it can be sent to a browser."""
    return (data_dir / "uploads").resolve()


def is_forwarded(header_names: Iterable[str]) -> bool:
    """Whether a proxy or a tunnel says that it brought the request."""
    return any(name.startswith(_FORWARDING) for name in header_names)


def owner_of(request: gr.Request) -> str:
    """The logged-in user, or else the browser."""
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


def own_folder(data_dir: Path, kind: str) -> Path:
    """Of the holder whose event this thread is handling."""
    request = current_request()
    name = holder_of(request.username, request.cookies.get(BROWSER_COOKIE)) if request else UNLISTED
    return uploads_root(data_dir) / kind / name
