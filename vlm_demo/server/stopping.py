"""Ends the server within ten seconds of SIGTERM or Ctrl+C, whatever it is doing."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn, Self

import psutil

_GRACE_S = 6  # a long prefill or a load of weights cannot be interrupted, and is left behind
_POLL_S = 0.1


class StopSignals:
    """After a signal, leaving the block ends the process."""

    def __init__(self) -> None:
        self._serving = False
        self._asked = False
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._earlier[number] = signal.signal(number, self._handle)
        return self

    def wait(self) -> None:
        self._serving = True
        while not self._asked:  # a handler that set an Event could deadlock with its waiter
            time.sleep(_POLL_S)
        deadline = threading.Timer(_GRACE_S, _exit)
        deadline.daemon = True
        deadline.start()

    def _handle(self, *_: object) -> None:
        if self._asked or not self._serving:  # told twice, or with nothing yet to put away
            _exit()
        self._asked = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._asked and kind is None:
            _exit()  # Python's own ending waits for threads, and aborts if one is inside torch
        for number, handler in self._earlier.items():
            signal.signal(number, handler)


def _exit() -> NoReturn:
    try:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)
