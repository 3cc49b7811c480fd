"""Runs one side in a new process, so that its peak memory is its own."""

import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import psutil

from vlm_demo.core.errors import ModelError, VlmDemoError, first_line

Report = Callable[[str], None]
Result = TypeVar("Result")


def in_own_process(title: str, work: Callable[[Report], Result], report: Report) -> Result:
    """`work` and its result must pickle. Its reports are passed on under the title."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, writer))
    report(f"{title}: starting")
    child.start()
    writer.close()
    try:
        kind, value = reader.recv()
        while kind == "report":
            report(f"{title}: {value}")
            kind, value = reader.recv()
    except EOFError:
        raise ModelError(
            f"The benchmark's process for {title.lower()} ended early, perhaps out of memory; use a"
            " lower --detail or a smaller model."
        ) from None
    finally:
        child.kill()  # its work is done or unwanted, and the next side needs the whole machine
        child.join()
        reader.close()
    if kind == "error":
        error, trace = value
        raise error from RuntimeError(trace)
    return value


def _serve(work: Callable[[Report], object], writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    try:
        writer.send(("result", work(lambda text: writer.send(("report", text)))))
    except Exception as error:
        if not isinstance(error, VlmDemoError):
            error = ModelError(f"The benchmark failed: {first_line(error)}; see --debug.")
        writer.send(("error", (error, traceback.format_exc())))


def others_cpu_seconds() -> float:
    """A running count of the processor time of all but this process and its finished children."""
    machine, own = psutil.cpu_times(), os.times()
    busy = machine.user + machine.system + getattr(machine, "nice", 0)
    return busy - (own.user + own.system + own.children_user + own.children_system)


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "linux":  # where getrusage starts from the parent's peak
        [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(kibibytes) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
