"""The samples' medians, and how they stand to each peer, the targets and the hardware."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.diagnostics.bench import workload
from vlm_demo.diagnostics.bench.limits import Rates, best_possible
from vlm_demo.diagnostics.bench.sides import COMPARED_ANSWERS, PlainSide, Side
from vlm_demo.diagnostics.bench.workload import USERS, Workload

TITLES = {"plain": "Plain transformers", "openvino": "OpenVINO int8", "llama_cpp": "llama.cpp Q8_0"}

_ROWS: dict[str, tuple[str, str, dict[str, float]]] = {  # the title, the unit and the targets
    "first": ("First token, new page", "s", {"plain": 2.5, "openvino": 1.5}),
    "rate": ("Tokens/s, one user", "tokens/s", {"plain": 4, "openvino": 1.3}),
    "together": ("Tokens/s, four users together", "tokens/s", {"plain": 10, "openvino": 3}),
    "batch": ("The same, each peer given a batch", "tokens/s", {}),
    "upload": ("First token, page read at upload", "s", {"plain": 10}),
    "follow_up": ("First token of a follow-up", "s", {"plain": 30}),
    "memory": ("Peak memory, one user", "bytes", {}),
}
_ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")
_BUSY_SHARE = 0.05  # of the threads in use
_PROMPT_SLACK = 0.02  # a peer may mark tiles or turns a little differently


@dataclass
class Results:
    work: Workload
    hardware: Hardware
    threads: int
    rates: Rates | None  # of a CPU
    plain: PlainSide
    ours: Side
    peers: dict[str, Side] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    cores_used_by_others: float = 0.0  # on average


def summarise(results: Results) -> dict[str, Any]:
    """All that is reported, as JSON."""
    work, plain, ours, rates = results.work, results.plain, results.ours, results.rates
    sides = {"plain": plain, **results.peers, "ours": ours}
    prompts = {name: side.samples["prompt"][0] for name, side in sides.items()}
    alike = [n for n in sides if abs(prompts[n] / prompts["ours"] - 1) <= _PROMPT_SLACK]
    limits = {}
    if rates and plain.counts:
        limits = best_possible(rates, plain.counts, prompts["ours"] + work.max_tokens // 2, USERS)
    versions = {name: version(name) for name in ("torch", "transformers", "onnxruntime")}
    versions |= {name: number for side in sides.values() for name, number in side.versions.items()}
    return {
        "model": work.model,
        "detail": work.detail,
        "max_tokens": work.max_tokens,
        "runs": work.runs,
        "prompt_tokens": prompts,
        "dtype": {"plain": plain.dtype, "ours": ours.dtype},
        "rows": [_row(name, sides, alike, limits) for name in _ROWS],
        "batch_dependence": {"differing": ours.samples["differing"][0], "of": COMPARED_ANSWERS},
        "work": asdict(plain.counts) if limits and plain.counts else None,
        "hardware": _hardware(results),
        "versions": {"python": platform.python_version(), **versions},
        "notes": _notes(results, [name for name in sides if name not in alike]),
    }


def _row(
    name: str, sides: dict[str, Side], alike: list[str], limits: dict[str, float]
) -> dict[str, Any]:
    measure, unit, targets = _ROWS[name]
    samples = {key: side.samples[name] for key, side in sides.items() if side.samples[name]}
    medians = {key: median(values) for key, values in samples.items()}

    def ours_over(other: float) -> float:
        return medians["ours"] / other if unit == "tokens/s" else other / medians["ours"]

    ratios = {key: ours_over(medians[key]) for key in medians if key in alike and key != "ours"}
    targets = {key: targets[key] for key in ratios if key in targets and limits}  # none on a GPU
    return {
        "measure": measure,
        "unit": unit,
        "medians": medians,
        "ratios": ratios,
        "targets": targets,
        "met": {key: ratios[key] >= target for key, target in targets.items()},
        "limit": limits.get(name),
        "share_of_limit": ours_over(limits[name]) if name in limits else None,
        "samples": samples,
    }


def _hardware(results: Results) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "device": results.hardware.title,
        "cpu": cpu,
        "threads": results.threads,
        "instruction_limits": {n: os.environ[n] for n in _ISA_LIMITS if os.environ.get(n)},
        "rates": asdict(results.rates) if results.rates else None,
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
    }


def _notes(results: Results, unlike: list[str]) -> list[str]:
    work, notes = results.work, [*results.failures, *results.ours.notes]
    notes += [note for peer in results.peers.values() for note in peer.notes]
    notes += [f"{TITLES[name]} has a prompt of another length, so no ratios." for name in unlike]
    standard = (workload.MODEL, workload.DETAIL, workload.MAX_TOKENS, workload.RUNS, "auto")
    if (work.model, work.detail, work.max_tokens, work.runs, work.settings.dtype) != standard:
        notes.append("The targets are set for the default model, dtype, detail, length and runs.")
    if any(map(os.environ.get, _ISA_LIMITS)):
        notes.append("onnxruntime and llama.cpp do not heed these limits on the instruction set.")
    if results.cores_used_by_others > _BUSY_SHARE * results.threads:
        notes.append(
            f"Other programs used {results.cores_used_by_others:.1f} cores meanwhile, which can"
            " distort every figure; run it again on an idle machine."
        )
    if results.hardware.is_gpu:
        notes.append("The targets and limits are for CPUs, and the memory shown is the host's.")
    return notes
