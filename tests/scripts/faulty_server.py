"""`vlm-demo` with a fault for each of the load test's checks to find."""

import os
import subprocess
import sys
import threading
import traceback
from dataclasses import replace

from scripts.load import watched

_hoard = []


def _leak():
    threading.Thread(target=threading.Event().wait, name="forgotten", daemon=True).start()
    child = subprocess.Popen(["sleep", "600"])
    _hoard.append((child, os.open(os.devnull, os.O_RDONLY), b"x" * 20_000_000))
    try:
        raise ValueError("on purpose")
    except ValueError:
        traceback.print_exc(file=sys.stderr)


def _add_faults():
    from vlm_demo.backends.local.backend import LocalBackend
    from vlm_demo.runtime import Runtime
    from vlm_demo.server import process

    stream, begin, earlier = LocalBackend.stream, Runtime.begin, {}

    def answer_the_one_before(backend, request):
        turns = earlier.get(backend, request.turns)
        earlier[backend] = request.turns
        return stream(backend, replace(request, turns=turns))

    def leak_and_begin(runtime, owner):
        _leak()
        return begin(runtime, owner)

    LocalBackend.stream, Runtime.begin = answer_the_one_before, leak_and_begin
    process._exit = lambda: os._exit(0)  # the real one would end the leaked children too


if __name__ == "__main__":
    _add_faults()
    watched.main()
