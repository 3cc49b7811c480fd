"""Chooses the models to check, and examines one after another."""

import importlib.util
import os
import platform
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.checkpoints.lineup import Lineup
from vlm_demo.backends.local.load_planning import LoadPlanner
from vlm_demo.backends.local.machine.hardware import GB, Hardware, flash_attention_obstacle
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.check.examination import Examination, Observer, Subject
from vlm_demo.diagnostics.check.results import Check, Results
from vlm_demo.diagnostics.stand_ins import FULL_SIZE, MINIATURES, Size

_MOST_PARAMETERS = 8.3e9  # of a full-size stand-in
_YARDSTICK_BYTES = 13 * GB  # beside the weights: its float32 copies, and three pages
_FEW_LAYERS, _FEW_LAYERS_BYTES = 4, 15 * GB


def run_checks(settings: Settings, observer: Observer) -> Results:
    started_at = time.monotonic()
    # The yardstick is unquantised, and so is what is held to it.
    settings = settings.model_copy(update={"quantize": "none"})
    catalog = Catalog.load(settings.catalog)
    planner = LoadPlanner(catalog, settings)
    hardware, dtype = planner.usual.hardware, planner.usual.dtype.value
    # Ahead of the checks, so that a wrong name is bad input and not a faulty machine.
    for name in settings.model:
        downloads.pull(Lineup(catalog, settings).resolve(name), observer.status, catalog)
    results = Results(hardware.title, dtype, _versions())
    # Or the CPU would pass in the name of a broken GPU. One that is hidden is not in question.
    if hardware.notes and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        detail = " ".join([*hardware.notes, "To leave it out, give --device."])
        results.checks.append(Check("this machine", "CUDA", False, detail))
        observer.checked(results.checks[-1])
    if obstacle := _flash_obstacle(hardware, dtype):
        results.notes.append(f"flash-attn was not checked: {obstacle}.")
    with tempfile.TemporaryDirectory(prefix="vlm-demo-check-") as folder:
        given = [Subject(name, name) for name in settings.model]
        free = max(planner.capacity().values()) if hardware.device == "cuda" else 0
        for subject in given or stand_ins(free, dtype, Path(folder)):
            Examination(subject, settings, hardware, not obstacle, results, observer).run()
    results.seconds = time.monotonic() - started_at
    return results


def stand_ins(gpu_bytes: int, dtype: str, folder: Path) -> list[Subject]:
    """As large as the free memory allows, since a small card is not a faulty one."""

    def fitted(size: Size) -> tuple[str, Size]:
        if gpu_bytes >= _MOST_PARAMETERS * getattr(torch, dtype).itemsize + _YARDSTICK_BYTES:
            return "random weights", size
        if gpu_bytes >= _FEW_LAYERS_BYTES:
            text = size.text | {"num_hidden_layers": _FEW_LAYERS}
            return f"random weights, cut to {_FEW_LAYERS} layers", replace(size, text=text)
        return "miniature", MINIATURES[size.architecture]

    return [
        Subject(f"{name} ({kind})", str(folder / size.architecture), size)
        for name, (kind, size) in zip(FULL_SIZE, map(fitted, FULL_SIZE.values()), strict=True)
    ]


def _flash_obstacle(hardware: Hardware, dtype: str) -> str:
    if importlib.util.find_spec("flash_attn") is None:
        return "it is not installed"
    return flash_attention_obstacle(hardware, dtype)


def _versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
