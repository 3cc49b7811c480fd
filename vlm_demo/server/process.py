"""What a server changes about its process: variables, tracebacks and signals."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

import psutil

from vlm_demo.core.cgroups import cpu_quota, usable_cores
from vlm_demo.core.settings import Settings

_NO_TELEMETRY = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
# After each event, Gradio would go through the last 10,000 for a monitoring page that is closed.
_NO_STATISTICS = {"GRADIO_ANALYTICS_MAX_EVENTS": "1", "GRADIO_ANALYTICS_CACHE_FREQUENCY": "9" * 18}
_THREAD_COUNTS = ("OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")  # NumPy's and the tokenizers'
_GRACE_S = 6  # a long prefill or a load of weights cannot be interrupted, and is left behind
_POLL_S = 0.1


def prepare_environment(settings: Settings) -> None:
    """Sets the variables that libraries read as they are imported."""
    os.environ.update(_NO_TELEMETRY, GRADIO_TEMP_DIR=str((settings.data_dir / "uploads").resolve()))
    os.environ.update(_NO_STATISTICS)
    if cpu_quota():
        for name in _THREAD_COUNTS:
            os.environ.setdefault(name, os.environ.get("OMP_NUM_THREADS") or str(usable_cores()))
    # Gradio calls its own server at start-up, which a company proxy would refuse.
    direct = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")]
    if direct != ["*"]:
        direct += ["localhost", "127.0.0.1", "::1", settings.host.strip("[]")]
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, direct))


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


class StopSignals:
    """After SIGTERM or Ctrl+C, the process ends with the block, or within ten seconds at most."""

    def __init__(self) -> None:
        self._serving = False
        self.asked = False
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._earlier[number] = signal.signal(number, self._handle)
        return self

    def wait(self) -> None:
        self._serving = True
        while not self.asked:  # a handler that set an Event could deadlock with its waiter
            time.sleep(_POLL_S)
        deadline = threading.Timer(_GRACE_S, _exit)
        deadline.daemon = True
        deadline.start()

    def _handle(self, *_: object) -> None:
        if self.asked or not self._serving:  # told twice, or with nothing yet to put away
            _exit()
        self.asked = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.asked and kind is None:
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
