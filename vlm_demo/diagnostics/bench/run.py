"""The whole benchmark: one side after another, each with the machine to itself."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import psutil

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.checkpoints.lineup import Lineup
from vlm_demo.backends.local.machine.hardware import Hardware, choose_dtype
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError, ModelError, VlmDemoError, first_line
from vlm_demo.core.options import Sampling
from vlm_demo.diagnostics.bench import peers, sides
from vlm_demo.diagnostics.bench.limits import Rates, measure_rates
from vlm_demo.diagnostics.bench.results import TITLES, Results
from vlm_demo.diagnostics.bench.sides import Report
from vlm_demo.diagnostics.bench.workload import Workload

Result = TypeVar("Result")
_PEERS = {
    "openvino": (peers.check_openvino, peers.measure_openvino),
    "llama_cpp": (peers.check_llama_cpp, peers.measure_llama_cpp),
}


def run_benchmark(work: Workload, places: dict[str, Path], report: Report) -> Results:
    """`places` says where each peer is. One may fail with a note, so that minutes are not lost."""
    Sampling(work.max_tokens).check(work.settings.limits)
    catalog = Catalog.load(work.settings.catalog)
    entry = Lineup(catalog, work.settings).resolve(work.model)
    for name, place in places.items():
        if entry.adapter:
            raise InputError(f"{TITLES[name]} would time the base model; leave out the adapter.")
        _PEERS[name][0](place)
    downloads.pull(entry, report, catalog)
    started_at, used = time.monotonic(), _others_cpu_seconds()
    hardware, threads, rates = in_own_process("Hardware", partial(_survey, work), report)
    dtype = choose_dtype(hardware, work.settings.dtype).value
    if rates and work.settings.dtype == "auto":
        dtype = max(("float32", "bfloat16"), key=rates.operations_per_s.__getitem__)
    plain = in_own_process(TITLES["plain"], partial(sides.measure_plain, work, dtype), report)
    ours = in_own_process("Our engine", partial(sides.measure_ours, work, plain.scripts), report)
    results = Results(work, hardware, threads, rates, plain, ours)
    for name, place in places.items():
        try:
            progress = partial(_report_under, TITLES[name], report)
            results.peers[name] = _PEERS[name][1](place, work, plain, progress)
        except (ModelError, OSError) as error:
            results.failures.append(f"{TITLES[name]} was not measured: {error}.")
    results.cores_used_by_others = (_others_cpu_seconds() - used) / (time.monotonic() - started_at)
    return results


def _survey(work: Workload, report: Report) -> tuple[Hardware, int, Rates | None]:
    import torch

    from vlm_demo.backends.local.machine.devices import detect_hardware

    hardware = detect_hardware(work.settings.device)
    return hardware, torch.get_num_threads(), None if hardware.is_gpu else measure_rates()


def _report_under(title: str, report: Report, text: str) -> None:
    report(f"{title}: {text}")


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


def _others_cpu_seconds() -> float:
    """A running count of the processor time of all but this process and its finished children."""
    machine, own = psutil.cpu_times(), os.times()
    busy = machine.user + machine.system + getattr(machine, "nice", 0)
    return busy - (own.user + own.system + own.children_user + own.children_system)
