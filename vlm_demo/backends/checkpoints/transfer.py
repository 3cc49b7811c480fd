"""Downloads weights in a child process, which is the only way to stop one at any moment.

The Hub's client has no cancel: it may be blocked on a dead connection or inside native code.
The child prints one JSON object a line, and stops when its input gives a line or closes.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.utils import tqdm

from vlm_demo.backends.checkpoints import hub
from vlm_demo.backends.progress import POLL_S
from vlm_demo.core.errors import ModelError

_GRACE_S = 2  # for the child to remove its half-written file


def download(repo: str, folder: Path, names: list[str], tick: Callable[[int], None]) -> None:
    """Calls `tick` often with the bytes received so far; it may raise to stop the download."""
    received = 0
    with _start(repo, folder, names) as child:
        try:
            for message in _messages(child.stdout or ()):
                if "error" in message:
                    raise ModelError(message["error"])
                received = message.get("received", received)
                tick(received)
        finally:
            _stop(child)


def _start(repo: str, folder: Path, names: list[str]) -> subprocess.Popen[bytes]:
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "HF_ENDPOINT": constants.ENDPOINT,
        "HF_HUB_CACHE": str(constants.HF_HUB_CACHE),
        "HF_HUB_OFFLINE": str(int(constants.HF_HUB_OFFLINE)),
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, repo, str(folder), *names],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,  # Ctrl-C is for the parent to act on
    )


def _messages(output: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """The child's messages, with an empty one whenever it is silent."""
    lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def read() -> None:
        with suppress(OSError, ValueError):
            for line in output:
                lines.put(line)
        lines.put(None)

    threading.Thread(target=read, name="download progress", daemon=True).start()
    while True:
        try:
            line = lines.get(timeout=POLL_S)
        except queue.Empty:
            line = b"{}"
        if line is None:
            return
        if line.startswith(b"{"):
            yield json.loads(line)


def _stop(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        if child.stdin:
            child.stdin.write(b"\n")
    try:
        child.wait(_GRACE_S)
    except subprocess.TimeoutExpired:
        child.kill()


def _send(**message: object) -> None:
    print(json.dumps(message), flush=True)


class _Meter(tqdm):
    """Stands in for the client's progress bar, and counts across files."""

    received = 0

    def __init__(self, **_: object) -> None:
        super().__init__(disable=True)

    def update(self, n: float | None = 1) -> None:
        _Meter.received += int(n or 0)
        _send(received=_Meter.received)

    def update_transfer(self, n: float | None = 1) -> None:
        """Having this method stops the client from counting network bytes in `update` too."""

    def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
        """Comes with `update_transfer`."""


def _stop_when_told() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGINT)  # the client cleans up after a KeyboardInterrupt
    time.sleep(_GRACE_S)
    os._exit(1)


def _main(repo: str, folder: str, *names: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_stop_when_told, daemon=True).start()
    try:
        with hub.explained(repo):
            for name in names:
                hf.hf_hub_download(
                    repo,
                    name,
                    revision=Path(folder).name,
                    force_download=Path(folder, name).exists(),  # then it is damaged
                    tqdm_class=_Meter,
                )
    except ModelError as error:
        _send(error=str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
