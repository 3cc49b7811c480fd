"""The whole benchmark: one side after another, then the comparison."""

import tempfile
import time
from functools import partial
from pathlib import Path

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.checkpoints.lineup import Lineup
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.options import Detail, Sampling
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.bench import openvino_side, our_side, plain_side, workload
from vlm_demo.diagnostics.bench.our_side import OpenServices
from vlm_demo.diagnostics.bench.processes import Report, in_own_process, others_cpu_seconds
from vlm_demo.diagnostics.bench.results import Results
from vlm_demo.diagnostics.bench.workload import Workload


def run_benchmark(
    settings: Settings,
    open_services: OpenServices,
    report: Report,
    *,
    detail: Detail,
    max_tokens: int,
    runs: int,
    openvino: Path | None = None,
) -> Results:
    Sampling(max_tokens).check(settings.limits)
    model = settings.model[0] if settings.model else workload.MODEL
    catalog = Catalog.load(settings.catalog)
    entry = Lineup(catalog, settings).resolve(model)
    if openvino:
        if entry.adapter:
            raise InputError("OpenVINO would time the base model; leave out it or the adapter.")
        openvino_side.check(openvino)
    downloads.pull(entry, report, catalog)
    with tempfile.TemporaryDirectory(prefix="vlm-demo-bench-") as folder:
        work = Workload(settings, model, detail, max_tokens, runs, Path(folder))
        started_at, used = time.monotonic(), others_cpu_seconds()
        results = _measure(work, open_services, openvino, report)
    results.cores_used_by_others = (others_cpu_seconds() - used) / (time.monotonic() - started_at)
    return results


def _measure(
    work: Workload, open_services: OpenServices, openvino: Path | None, report: Report
) -> Results:
    """The optional sides may fail with a note, so that minutes of measuring are not lost."""
    title = "Plain transformers"
    hardware, trials = in_own_process(title, partial(plain_side.try_dtypes, work), report)
    dtype = min(trials, key=lambda dtype: trials[dtype], default=work.settings.dtype)
    plain = in_own_process(title, partial(plain_side.measure, work, dtype), report)
    measure = partial(our_side.measure, work, open_services, plain.scripts, openvino is not None)
    results = Results(work, hardware, trials, plain, in_own_process("Engine", measure, report))
    try:
        measure = partial(our_side.measure_int8, work, open_services, plain.scripts[0])
        results.int8 = in_own_process("Engine with int8", measure, report)
    except ModelError as error:
        results.failures.append(f"int8 was not measured: {error}")
    if openvino:
        report("OpenVINO: exporting the model if need be, then timing it")
        try:
            results.peer = openvino_side.measure(openvino, work, plain)
        except (ModelError, OSError) as error:
            results.failures.append(f"OpenVINO was not measured: {error}.")
    return results
