"""The command as a process of its own, which may start and end faster than a library could."""

import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from vlm_demo.backends.local.machine.forecast import plain_cpu
from vlm_demo.cli.shortcuts import import_less
from vlm_demo.core import imports


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    status: list[int] = []
    atexit.register(_skip_teardown, status)  # first, so that it runs after every other handler
    # After each operation, torch's idle threads would spin for milliseconds on cores that
    # onnxruntime needs for the next token. OpenMP reads this as torch is imported.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if plain_cpu("auto"):  # the only kind of machine on which the shortcuts have been run
        import_less()
    imports.allow_freezing()
    with imports.lasting():
        from vlm_demo.cli.main import main
    status.append(main(arguments))
    sys.exit(status[0])


def _skip_teardown(status: list[int]) -> None:
    """Taking thousands of modules apart frees nothing that the system would not."""
    with suppress(IndexError, AttributeError, OSError, ValueError):  # then Python reports it
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status[0])
