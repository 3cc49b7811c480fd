"""The whole benchmark: one side after another, then their medians, ratios and verdicts."""

import multiprocessing
import os
import platform
import re
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import psutil

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.checkpoints.lineup import Lineup
from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError, ModelError, VlmDemoError, first_line
from vlm_demo.core.options import Sampling
from vlm_demo.diagnostics.bench import sides, workload
from vlm_demo.diagnostics.bench.sides import BenchSide, PlainSide, Report
from vlm_demo.diagnostics.bench.workload import Workload

Result = TypeVar("Result")
MEMORY_FACTOR = 1.25  # of plain transformers' peak; the cache budget comes on top
_MB = 1_000_000
_BUSY_SHARE = 0.05  # of the threads in use


@dataclass
class Results:
    work: Workload
    hardware: Hardware
    dtype_trials_s: dict[str, float]
    plain: PlainSide
    ours: BenchSide
    int8: BenchSide = field(default_factory=BenchSide)
    peer: dict[str, Any] | None = None  # as openvino_peer.py prints it
    failures: list[str] = field(default_factory=list)
    cores_used_by_others: float = 0.0  # on average


def run_benchmark(work: Workload, openvino: Path | None, report: Report) -> Results:
    """The optional sides may fail with a note, so that minutes of measuring are not lost."""
    Sampling(work.max_tokens).check(work.settings.limits)
    catalog = Catalog.load(work.settings.catalog)
    entry = Lineup(catalog, work.settings).resolve(work.model)
    if openvino and entry.adapter:
        raise InputError("OpenVINO would time the base model; leave out it or the adapter.")
    if openvino:
        _check_openvino(openvino)
    downloads.pull(entry, report, catalog)
    started_at, used, title = time.monotonic(), _others_cpu_seconds(), "Plain transformers"
    hardware, trials = in_own_process(title, partial(sides.try_dtypes, work), report)
    dtype = min(trials, key=lambda dtype: trials[dtype], default=work.settings.dtype)
    plain = in_own_process(title, partial(sides.measure_plain, work, dtype), report)
    measure = partial(sides.measure_ours, work, plain.scripts, openvino is not None)
    results = Results(work, hardware, trials, plain, in_own_process("Engine", measure, report))
    try:
        measure = partial(sides.measure_int8, work, plain.scripts[0])
        results.int8 = in_own_process("Engine with int8", measure, report)
    except ModelError as error:
        results.failures.append(f"int8 was not measured: {error}")
    if openvino:
        report("OpenVINO: exporting the model if need be, then timing it")
        try:
            results.peer = sides.measure_openvino(openvino, work, plain)
        except (ModelError, OSError) as error:
            results.failures.append(f"OpenVINO was not measured: {error}.")
    results.cores_used_by_others = (_others_cpu_seconds() - used) / (time.monotonic() - started_at)
    return results


def _check_openvino(python: Path) -> None:
    """So that a wrong path or a broken environment is known before the long runs."""
    try:
        sides.call_openvino(python, {})
    except (OSError, ModelError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{python} is not the Python of an environment with OpenVINO ({cause}); build one with"
            " scripts/install_openvino.sh."
        ) from error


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


def summarise(results: Results) -> dict[str, Any]:
    """All that is reported, as JSON."""
    work, plain, ours = results.work, results.plain, results.ours
    libraries = {name: version(name) for name in ("torch", "transformers")}
    peer = _conversation(ours, results.peer) if results.peer else None
    return {
        "model": work.model,
        "detail": work.detail,
        "max_tokens": work.max_tokens,
        "runs": work.runs,
        "prompt_tokens": plain.scripts[0].prompt_tokens[0],
        "dtype": {"plain": plain.dtype, "ours": ours.dtype, "trials_s": results.dtype_trials_s},
        "rows": _rows(results),
        "memory": _memory(results),
        "openvino": peer,
        "hardware": _hardware(results),
        "versions": {"python": platform.python_version(), **libraries},
        "notes": _notes(results, is_unlike=bool(peer and peer["met"] is None)),
    }


def _rows(results: Results) -> list[dict[str, Any]]:
    plain, ours, hardware = results.plain.samples, results.ours.samples, results.hardware

    def row(measure: str, like: str, own: list[float], *targets: float) -> dict[str, Any]:
        """`like` names plain's samples. The targets are with native bfloat16, and without."""
        target = None if hardware.is_gpu else targets[0 if hardware.native_bfloat16 else 1]
        theirs, ratio = median(plain[like]), None
        if own:
            ratio = median(own) / theirs if like == "rate" else theirs / median(own)
        return {
            "measure": measure,
            "unit": "tokens/s" if like == "rate" else "s",
            "plain": theirs,
            "ours": median(own) if own else None,
            "ratio": ratio,
            "target": target,
            "met": None if ratio is None or target is None else ratio >= target,
            "samples": {"plain": plain[like], "ours": own},
        }

    together = "Total tokens per second, four answers about a page already read"
    return [
        row("First token, new picture", "first", ours["first"], 1.5, 1),
        row("First token, picture read at upload", "first", ours["after_upload"], 10, 10),
        row("First token of a follow-up", "follow_up", ours["follow_up"], 30, 30),
        row("Tokens per second, one user", "rate", ours["rate"], 2.2, 1.8),
        row("The same with int8", "rate", results.int8.samples["rate"], 3, 3),
        row(together, "rate", ours["together"], 6, 2.5),
    ]


def _memory(results: Results) -> dict[str, Any]:
    budget = int(results.work.settings.cache_mb * _MB)
    bound = int(MEMORY_FACTOR * results.plain.peak_bytes) + budget
    within = max(results.ours.peak_bytes, results.int8.peak_bytes) <= bound
    return {
        "plain_bytes": results.plain.peak_bytes,
        "ours_bytes": results.ours.peak_bytes,
        "int8_bytes": results.int8.peak_bytes or None,
        "cache_budget_bytes": budget,
        "bound_bytes": bound,
        "met": None if results.hardware.is_gpu else within,  # a GPU's own memory is not counted
    }


def _conversation(ours: BenchSide, peer: dict[str, Any]) -> dict[str, Any]:
    seconds = [result["seconds"] for result in peer["results"]]
    prompts = [result["prompt_tokens"] for result in peer["results"]]
    theirs, own = median(seconds), median(ours.samples["conversation"])
    return {
        "openvino_s": theirs,
        "ours_s": own,
        "ratio": theirs / own,
        "met": own < theirs if prompts == ours.samples["prompts"] else None,
        "samples": {"openvino": seconds, "ours": ours.samples["conversation"]},
        "prompt_tokens": {"openvino": prompts, "ours": ours.samples["prompts"]},
        "versions": peer["versions"],
    }


def _hardware(results: Results) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "device": results.hardware.title,
        "cpu": cpu,
        "threads": results.plain.threads,
        "native_bfloat16": results.hardware.native_bfloat16,
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
    }


def _notes(results: Results, is_unlike: bool) -> list[str]:
    work, notes = results.work, [*results.failures, *results.ours.notes]
    standard = (workload.MODEL, workload.DETAIL, workload.MAX_TOKENS, workload.RUNS, "auto")
    if (work.model, work.detail, work.max_tokens, work.runs, work.settings.dtype) != standard:
        notes.append("The targets are set for the default model, dtype, detail, length and runs.")
    if results.cores_used_by_others > _BUSY_SHARE * results.plain.threads:
        notes.append(
            f"Other programs used {results.cores_used_by_others:.1f} cores meanwhile, which can"
            " distort every figure; run it again on an idle machine."
        )
    if results.hardware.is_gpu:
        notes.append("The targets are for CPUs, and the memory shown is the host's.")
    if is_unlike:
        notes.append("OpenVINO's prompts differ from ours in length, so there is no verdict.")
    return notes
