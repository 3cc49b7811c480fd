"""Chooses the models to check, and examines one after another."""

import importlib.util
import platform
import tempfile
import time
from pathlib import Path

import torch
import transformers

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.checkpoints.lineup import Lineup
from vlm_demo.backends.load_planning import LoadPlanner
from vlm_demo.backends.machine.hardware import Hardware, flash_attention_obstacle
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.examination import Examination, Observer, Subject
from vlm_demo.diagnostics.results import Results
from vlm_demo.diagnostics.stand_ins.sizes import FULL_SIZE, MINIATURES


def run_checks(settings: Settings, observer: Observer) -> Results:
    started_at = time.monotonic()
    # The yardstick is unquantised, and so is what is held to it.
    settings = settings.model_copy(update={"quantize": "none"})
    catalog = Catalog.load(settings.catalog)
    setup = LoadPlanner(catalog, settings).usual
    hardware, dtype = setup.hardware, setup.dtype.value
    # Ahead of the checks, so that a wrong name is bad input and not a faulty machine.
    for name in settings.model:
        downloads.pull(Lineup(catalog, settings).resolve(name), observer.status, catalog)
    results = Results(hardware.title, dtype, _versions(), notes=[*hardware.notes])
    if obstacle := _flash_obstacle(hardware, dtype):
        results.notes.append(f"flash-attn was not checked: {obstacle}.")
    with tempfile.TemporaryDirectory(prefix="vlm-demo-check-") as folder:
        given = [Subject(name, name) for name in settings.model]
        for subject in given or stand_ins(hardware, Path(folder)):
            Examination(subject, settings, hardware, not obstacle, results, observer).run()
    results.seconds = time.monotonic() - started_at
    return results


def stand_ins(hardware: Hardware, folder: Path) -> list[Subject]:
    full = hardware.device == "cuda"
    return [
        Subject(
            f"{name} ({'random weights' if full else 'miniature'})",
            str(folder / size.architecture),
            size if full else MINIATURES[size.architecture],
        )
        for name, size in FULL_SIZE.items()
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
