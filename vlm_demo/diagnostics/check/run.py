"""Chooses the models, and runs each on plain transformers and then on each engine."""

import importlib.util
import os
import platform
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import transformers

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.checkpoints.lineup import Lineup
from vlm_demo.backends.checkpoints.loading import release_memory
from vlm_demo.backends.local import probe
from vlm_demo.backends.local.comparison import Mismatch, Yardstick
from vlm_demo.backends.local.load_planning import LoadPlanner
from vlm_demo.backends.local.machine.hardware import FLASH, GB, Hardware, flash_attention_obstacle
from vlm_demo.backends.local.machine.placement import size_text
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.backends.progress import Progress
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import VlmDemoError, first_line
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.check.speed import Ask, Speed, memory_held, time_side
from vlm_demo.diagnostics.check.trials import Cases, Trials, tokens_of
from vlm_demo.diagnostics.plain import PlainModel, plain_inputs
from vlm_demo.diagnostics.stand_ins import FULL_SIZE, MINIATURES, Size, write_stand_in

PLAIN = "plain transformers"
WITHOUT_CUDNN = "plain, cuDNN attention off"

_MOST_PARAMETERS = 8.3e9  # of a full-size stand-in
_YARDSTICK_BYTES = 13 * GB  # beside the weights, for three pages in float32
_FEW_LAYERS, _FEW_LAYERS_BYTES = 4, 15 * GB
_KEPT_SHARE = 0.02  # of a model's memory, that may stay after it is unloaded
_CUDA_WORKSPACE_BYTES = 128_000_000  # cuBLAS keeps some for each thread that has used it


@dataclass(frozen=True)
class Check:
    model: str
    name: str
    passed: bool
    detail: str


@dataclass
class CheckResults:
    """These are the fields of the command's JSON."""

    device: str
    dtype: str
    versions: dict[str, str]
    checks: list[Check] = field(default_factory=list)
    speed: list[Speed] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(frozen=True)
class Observer:
    status: Callable[[str], None]
    checked: Callable[[Check], None]
    crashed: Callable[[Exception], None]


@dataclass(frozen=True)
class Subject:
    title: str
    source: str  # as for --model
    stand_in: Size | None = None  # to be written there


def run_checks(settings: Settings, observer: Observer) -> CheckResults:
    started_at = time.monotonic()
    # The yardstick is unquantised, and so is what is held to it.
    settings = settings.model_copy(update={"quantize": "none"})
    catalog = Catalog.load(settings.catalog)
    planner = LoadPlanner(catalog, settings)
    hardware, dtype = planner.usual.hardware, planner.usual.dtype.value
    # Ahead of the checks, so that a wrong name is bad input and not a faulty machine.
    for name in settings.model:
        downloads.pull(Lineup(catalog, settings).resolve(name), observer.status, catalog)
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    results = CheckResults(hardware.title, dtype, versions)
    # Or the CPU would pass in the name of a broken GPU. One that is hidden is not in question.
    if hardware.notes and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        detail = " ".join([*hardware.notes, "To leave it out, give --device."])
        results.checks.append(Check("this machine", "CUDA", False, detail))
        observer.checked(results.checks[-1])
    installed = importlib.util.find_spec("flash_attn")
    if (
        obstacle := flash_attention_obstacle(hardware, dtype)
        if installed
        else "it is not installed"
    ):
        results.notes.append(f"flash-attn was not checked: {obstacle}.")
    with tempfile.TemporaryDirectory(prefix="vlm-demo-check-") as folder:
        settings = settings.model_copy(update={"data_dir": Path(folder)})  # so it probes anew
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


@dataclass
class Examination:
    """Of one model, with one copy loaded at a time."""

    subject: Subject
    settings: Settings
    hardware: Hardware
    wants_flash: bool
    results: CheckResults
    observer: Observer
    _workload: Cases = field(init=False)
    _yardstick: Yardstick = field(init=False)
    _plain_speed: Speed | None = None

    def run(self) -> None:
        if not self._check(f"{PLAIN}: scores", self._measure_plain):
            return
        chosen = self.settings.engine
        for engine in ("reference", "fast") if chosen == "auto" else (chosen,):
            self._try_engine(engine, self.settings.probe)

    def _check(self, name: str, attempt: Callable[[], str]) -> bool:
        """Whatever goes wrong fails this check alone."""
        self._report(name)
        try:
            passed, detail = True, attempt()
        except Exception as error:
            self.observer.crashed(error)
            kind = "" if isinstance(error, VlmDemoError) else f"{type(error).__name__}: "
            passed, detail = False, kind + first_line(error)
        self.results.checks.append(Check(self.subject.title, name, passed, self._titled(detail)))
        self.observer.checked(self.results.checks[-1])
        return passed

    def _measure_plain(self) -> str:
        subject, dtype = self.subject, self.results.dtype
        release_memory()  # the traceback of a failed check may have held the last model
        if subject.stand_in:
            write_stand_in(subject.stand_in, Path(subject.source))
        progress = Progress(subject.source, self._report)
        with closing(PlainModel(self.settings, dtype, progress, sdpa=True)) as plain:
            self._workload = Cases(plain.family, self.hardware.is_gpu)
            # torch allows cuDNN attention unless told otherwise, and prefers it on an H100.
            for side in (PLAIN, WITHOUT_CUDNN) if self.hardware.gpus else (PLAIN,):
                ask = partial(plain.tokens, cudnn=side == PLAIN)
                self._check(f"{side}: timing", partial(self._time, side, ask))
            self._report(f"{PLAIN}: scores")
            self._yardstick = plain.yardstick(self._workload.compared, inputs_for=plain_inputs)
        return f"rounding moves them by {self._yardstick.noise:.2g} in {dtype}"

    def _try_engine(self, engine: str, probed: bool) -> None:
        source = self.subject.source
        settings = self.settings.model_copy(update={"engine": engine, "probe": probed})
        with closing(ModelPool(Catalog.load(settings.catalog), settings)) as pool:
            backend = pool.backend(source)  # its processor stays when the weights go
            release_memory()
            before = memory_held(self.hardware)
            name = f"{engine}: load" + ("" if probed else " with no probe")
            loaded = self._check(name, partial(self._load, pool, engine))
            status = pool.status(source)
            if loaded and status.engine == engine:
                trials = Trials(backend, self._workload, self._yardstick, status)
                # First, so that the peak is not that of the other checks' caches.
                timing = partial(self._time, engine, lambda r: tokens_of(backend.stream(r)))
                checks: dict[str, Callable[[], str]] = {"timing": timing, **trials.by_name()}
                if self.wants_flash:
                    checks["flash-attn"] = partial(trials.attention, FLASH)
                checks["memory returned"] = partial(self._unload, pool, before)
                for name, attempt in checks.items():
                    self._check(f"{engine}: {name}", attempt)
        if probed and status.engine != engine and probe.FAILED in " ".join(status.notes):
            self._try_engine(engine, probed=False)  # to show which checks it fails

    def _load(self, pool: ModelPool, engine: str) -> str:
        list(pool.load(self.subject.source))
        status = pool.status(self.subject.source)
        notes = " ".join(status.notes)
        # A model that the fast engine does not support says nothing against this machine.
        excused = self.settings.engine == "auto" and not self.subject.stand_in
        if probe.FAILED in notes or (status.engine != engine and not excused):
            raise Mismatch(notes)
        return f"on {status.device}, with {status.attention} attention. {notes}".rstrip(". ")

    def _unload(self, pool: ModelPool, before: int) -> str:
        taken = memory_held(self.hardware) - before
        pool.close()
        kept = max(0, memory_held(self.hardware) - before)
        detail = f"{size_text(kept)} of {size_text(taken)} still held"
        if kept > _KEPT_SHARE * taken + _CUDA_WORKSPACE_BYTES * len(self.hardware.gpus):
            raise Mismatch(detail)
        return detail

    def _time(self, side: str, ask: Ask) -> str:
        with_users = side != WITHOUT_CUDNN
        speed = time_side(self.subject.title, side, ask, self._workload, self.hardware, with_users)
        if side == PLAIN:
            self._plain_speed = speed
        elif self._plain_speed:
            speed = speed.against(self._plain_speed)
        self.results.speed.append(speed)
        return f"{speed.tokens_per_s:.1f} tokens/s"

    def _report(self, text: str) -> None:
        self.observer.status(f"{self.subject.title}: {self._titled(text)}")

    def _titled(self, text: str) -> str:
        return text.replace(self.subject.source, self.subject.title)
