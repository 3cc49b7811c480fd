"""Keeps what visitors typed out of the log."""

import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def tracebacks_without_messages() -> Iterator[None]:
    """Tracebacks keep their lines and the error's type, but not its message, which can quote a
    prompt. Gradio prints them itself, past `logging`, so the change is made where all meet."""
    if os.environ.get("VLM_DEMO_DEBUG") == "1":
        yield
        return
    formatter = traceback.TracebackException
    whole, hook = formatter.format_exception_only, threading.excepthook
    formatter.format_exception_only = _type_alone  # type: ignore[method-assign,assignment]
    threading.excepthook = _print_thread_failure  # the built-in one does not use `traceback`
    try:
        yield
    finally:
        formatter.format_exception_only = whole  # type: ignore[method-assign]
        threading.excepthook = hook


def _type_alone(error: traceback.TracebackException, **_: object) -> Iterator[str]:
    name = getattr(error, "exc_type_str", None) or getattr(error.exc_type, "__name__", "Error")
    yield f"{name} (VLM_DEMO_DEBUG=1 shows the message)\n"


def _print_thread_failure(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        traceback.print_exception(failure.exc_value)
