"""Results go to standard output; progress, notes and errors to standard error."""

import json
import re
import sys
import time
import traceback
from contextvars import ContextVar
from typing import Any, Self

from rich.console import Console
from rich.text import Text
from typer import TyperException

from vlm_demo.core.errors import PasswordError, VlmDemoError, first_line

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_INTERVAL_S = 5.0

debugging = ContextVar("debugging", default=False)


def printable(text: str) -> str:
    """A file's name or a model's answer must not drive the terminal."""
    return _CONTROL.sub("", text)


def tell(message: str) -> None:
    print(printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def complain(message: str) -> None:
    tell(f"vlm-demo: {message}")


def explain(error: Exception) -> str:
    if isinstance(error, PasswordError):
        return f"{error} Give it with --password."
    if isinstance(error, VlmDemoError):
        return str(error)
    if isinstance(error, TyperException):
        return f"{error.format_message()} See --help."
    return f"{type(error).__name__}: {first_line(error)}. Run again with --debug for details."


def show_trace(error: BaseException) -> None:
    if debugging.get():
        traceback.print_exception(error)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def markdown_table(cells: list[list[str]]) -> str:
    """The first row is the heading. Every column but the first holds figures."""
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    rows = [cells[0], rule, *cells[1:]]
    lines = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Spinner:
    """A spinner on a terminal. In a log, a line every few seconds, and none for quick work."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._spinner = console.status("") if console.is_terminal else None
        self._logged = ""
        self._logged_at = time.monotonic()

    def show(self, status: str, *, now: bool = False) -> None:
        """`now` is for a status that even a quick run's log should have."""
        if self._spinner:
            self._spinner.update(Text(printable(status)))
            self._spinner.start()
        elif status != self._logged and (
            now or time.monotonic() - self._logged_at > _LOG_INTERVAL_S
        ):
            self._logged, self._logged_at = status, time.monotonic()
            tell(status)

    def hide(self) -> None:
        if self._spinner:
            self._spinner.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.hide()
