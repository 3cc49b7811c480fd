"""Passes for a server, leaks one of everything on SIGUSR2, and leaves its child behind."""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback

from scripts.load.watched import list_threads

_hoard = []


def _leak(*_):
    threading.Thread(target=threading.Event().wait, name="forgotten", daemon=True).start()
    child = subprocess.Popen(["sleep", "600"])
    _hoard.append((child, os.open(os.devnull, os.O_RDONLY), b"x" * 20_000_000))
    try:
        raise ValueError("on purpose")
    except ValueError:
        traceback.print_exc()


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, list_threads)
    signal.signal(signal.SIGUSR2, _leak)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print("vlm-demo is at no address", flush=True)
    while True:
        time.sleep(0.05)
