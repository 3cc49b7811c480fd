"""The sides' samples as medians, ratios and verdicts."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, Literal

import psutil

from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.diagnostics.bench import workload
from vlm_demo.diagnostics.bench.openvino_side import PeerTimes
from vlm_demo.diagnostics.bench.our_side import OurTimes
from vlm_demo.diagnostics.bench.plain_side import PlainTimes
from vlm_demo.diagnostics.bench.workload import Workload

MEMORY_FACTOR = 1.25  # of plain transformers' peak; the cache budget comes on top
_MB = 1_000_000
_BUSY_SHARE = 0.05  # of the threads in use


@dataclass
class Results:
    work: Workload
    hardware: Hardware
    dtype_trials_s: dict[str, float]
    plain: PlainTimes
    ours: OurTimes
    int8: OurTimes | None = None
    peer: PeerTimes | None = None
    failures: list[str] = field(default_factory=list)
    cores_used_by_others: float = 0.0  # on average


def summarise(results: Results) -> dict[str, Any]:
    """All that is reported, as JSON."""
    work, plain, ours = results.work, results.plain, results.ours
    return {
        "model": work.model,
        "detail": work.detail,
        "max_tokens": work.max_tokens,
        "runs": work.runs,
        "prompt_tokens": plain.scripts[0].prompt_tokens[0],
        "dtype": {"plain": plain.dtype, "ours": ours.dtype, "trials_s": results.dtype_trials_s},
        "rows": _rows(results),
        "memory": _memory(results),
        "openvino": _conversation(ours, results.peer) if results.peer else None,
        "hardware": _hardware(results),
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "transformers")},
        },
        "notes": _notes(results),
    }


def _rows(results: Results) -> list[dict[str, Any]]:
    plain, ours, hardware = results.plain, results.ours, results.hardware

    def row(
        measure: str,
        unit: Literal["s", "tokens/s"],
        theirs: Sequence[float],
        own: Sequence[float],
        targets: tuple[float, float],  # with native bfloat16, and without
    ) -> dict[str, Any]:
        target = None if hardware.is_gpu else targets[0 if hardware.native_bfloat16 else 1]
        ratio = None
        if own:
            ratio = median(theirs) / median(own) if unit == "s" else median(own) / median(theirs)
        return {
            "measure": measure,
            "unit": unit,
            "plain": median(theirs),
            "ours": median(own) if own else None,
            "ratio": ratio,
            "target": target,
            "met": None if ratio is None or target is None else ratio >= target,
            "samples": {"plain": list(theirs), "ours": list(own)},
        }

    first, rate = plain.first_token_s, plain.tokens_per_s
    int8 = results.int8.tokens_per_s if results.int8 else []
    together = "Total tokens per second, four answers about a page already read"
    return [
        row("First token, new picture", "s", first, ours.first_token_s, (1.5, 1)),
        row("First token, picture read at upload", "s", first, ours.after_upload_s, (10, 10)),
        row("First token of a follow-up", "s", plain.follow_up_s, ours.follow_up_s, (30, 30)),
        row("Tokens per second, one user", "tokens/s", rate, ours.tokens_per_s, (2.2, 1.8)),
        row("The same with int8", "tokens/s", rate, int8, (3, 3)),
        row(together, "tokens/s", rate, ours.together_tokens_per_s, (6, 2.5)),
    ]


def _memory(results: Results) -> dict[str, Any]:
    budget = int(results.work.settings.cache_mb * _MB)
    bound = int(MEMORY_FACTOR * results.plain.peak_bytes) + budget
    int8 = results.int8.peak_bytes if results.int8 else None
    within = max(results.ours.peak_bytes, int8 or 0) <= bound
    return {
        "plain_bytes": results.plain.peak_bytes,
        "ours_bytes": results.ours.peak_bytes,
        "int8_bytes": int8,
        "cache_budget_bytes": budget,
        "bound_bytes": bound,
        "met": None if results.hardware.is_gpu else within,  # a GPU's own memory is not counted
    }


def _conversation(ours: OurTimes, peer: PeerTimes) -> dict[str, Any]:
    theirs, own = median(peer.conversation_s), median(ours.conversation_s)
    return {
        "openvino_s": theirs,
        "ours_s": own,
        "ratio": theirs / own,
        "met": own < theirs if peer.conversation_prompts == ours.conversation_prompts else None,
        "samples": {"openvino": peer.conversation_s, "ours": ours.conversation_s},
        "prompt_tokens": {"openvino": peer.conversation_prompts, "ours": ours.conversation_prompts},
        "versions": peer.versions,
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


def _notes(results: Results) -> list[str]:
    work, peer = results.work, results.peer
    notes = [*results.failures, *results.ours.notes]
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
    if peer and peer.conversation_prompts != results.ours.conversation_prompts:
        notes.append("OpenVINO's prompts differ from ours in length, so there is no verdict.")
    return notes
