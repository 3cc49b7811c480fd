"""One model on plain transformers and then on each engine, with one copy loaded at a time."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vlm_demo.backends.checkpoints.loading import release_memory
from vlm_demo.backends.contract import ModelStatus
from vlm_demo.backends.local.machine.hardware import FLASH, Hardware
from vlm_demo.backends.local.machine.placement import size_text
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.backends.progress import Progress
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import VlmDemoError, first_line
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.check import memory
from vlm_demo.diagnostics.check.results import Check, Fault, Results
from vlm_demo.diagnostics.check.speed import Ask, Stopwatch
from vlm_demo.diagnostics.check.trials import Trials, tokens_of
from vlm_demo.diagnostics.check.workload import Workload
from vlm_demo.diagnostics.check.yardstick import Plain, Yardstick
from vlm_demo.diagnostics.stand_ins import Size, write_stand_in

PLAIN = "plain transformers"
WITHOUT_CUDNN = "plain, cuDNN attention off"

_KEPT_SHARE = 0.02  # of a model's memory, that may stay after it is unloaded
_CUDA_WORKSPACE_BYTES = 128_000_000  # cuBLAS keeps some for each thread that has used it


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


@dataclass
class Examination:
    subject: Subject
    settings: Settings
    hardware: Hardware
    wants_flash: bool
    results: Results
    observer: Observer
    _measured: tuple[Stopwatch, Yardstick] | None = None

    def run(self) -> None:
        self._check(f"{PLAIN}: scores", self._measure_plain)
        chosen = self.settings.engine
        for engine in ("reference", "fast") if chosen == "auto" else (chosen,):
            if self._measured:
                self._try_engine(engine, *self._measured)

    def _check(self, name: str, attempt: Callable[[], str]) -> bool:
        """Whatever goes wrong fails this check alone."""
        self._report(name)
        try:
            passed, detail = True, attempt()
        except Exception as error:
            self.observer.crashed(error)
            kind = "" if isinstance(error, Fault | VlmDemoError) else f"{type(error).__name__}: "
            passed, detail = False, kind + first_line(error)
        check = Check(self.subject.title, name, passed, self._titled(detail))
        self.results.checks.append(check)
        self.observer.checked(check)
        return passed

    def _measure_plain(self) -> str:
        subject, dtype = self.subject, self.results.dtype
        release_memory()  # the traceback of a failed check may have held the last model
        if subject.stand_in:
            write_stand_in(subject.stand_in, Path(subject.source))
        with closing(Plain(self.settings, dtype, Progress(subject.source, self._report))) as plain:
            workload = Workload(plain.family.vocabulary.encode_plainly, self.hardware.is_gpu)
            prompt_tokens = plain.family.prepare(workload.timed_page).prompt_tokens
            watch = Stopwatch(subject.title, self.hardware, workload, prompt_tokens)
            # torch allows cuDNN attention unless told otherwise, and prefers it on an H100.
            on, off = (partial(plain.tokens, cudnn=cudnn) for cudnn in (True, False))
            self._check(f"{PLAIN}: timing", partial(self._time, watch, PLAIN, on))
            if self.hardware.gpus:
                timing = partial(self._time, watch, WITHOUT_CUDNN, off, users=False)
                self._check(f"{WITHOUT_CUDNN}: timing", timing)
            self._report(f"{PLAIN}: scores")
            yardstick = plain.yardstick(workload.compared, self.hardware)
        self._measured = watch, yardstick
        return f"rounding moves them by {yardstick.noise:.2g} in {dtype}"

    def _try_engine(self, engine: str, watch: Stopwatch, yardstick: Yardstick) -> None:
        source = self.subject.source
        settings = self.settings.model_copy(update={"engine": engine})
        with closing(ModelPool(Catalog.load(settings.catalog), settings)) as pool:
            loading = _Loading(pool, source, self.hardware)
            if not self._check(f"{engine}: load", partial(loading.load, engine, watch.workload)):
                return
            backend, status = pool.backend(source), pool.status(source)
            trials = Trials(backend, watch.workload, yardstick, status.device.split(",")[0])
            # First, so that the peak is not that of the other checks' caches.
            timing = partial(self._time, watch, engine, lambda r: tokens_of(backend.stream(r)))
            checks: dict[str, Callable[[], str]] = {"timing": timing, **trials.by_name()}
            if self.wants_flash:
                checks["flash-attn"] = partial(_flash_attention, status, trials)
            for name, attempt in {**checks, "memory returned": loading.unload}.items():
                self._check(f"{engine}: {name}", attempt)

    def _time(self, watch: Stopwatch, engine: str, ask: Ask, users: bool = True) -> str:
        speed = watch.time(engine, ask, users)
        self.results.speed.append(speed)
        return f"{speed.tokens_per_s:.1f} tokens/s"

    def _report(self, text: str) -> None:
        self.observer.status(f"{self.subject.title}: {self._titled(text)}")

    def _titled(self, text: str) -> str:
        return text.replace(self.subject.source, self.subject.title)


@dataclass
class _Loading:
    pool: ModelPool
    source: str
    hardware: Hardware
    before: int = 0

    def load(self, engine: str, workload: Workload) -> str:
        self.pool.backend(self.source).prepare(workload.picture)  # its processor stays, unloaded
        release_memory()
        self.before = memory.held(self.hardware)
        list(self.pool.load(self.source))
        status = self.pool.status(self.source)
        if status.engine != engine:
            raise Fault(f"fell back to the {status.engine} engine. {' '.join(status.notes)}")
        return f"on {status.device}, with {status.attention} attention"

    def unload(self) -> str:
        taken = memory.held(self.hardware) - self.before
        self.pool.close()
        kept = max(0, memory.held(self.hardware) - self.before)
        detail = f"{size_text(kept)} of {size_text(taken)} still held"
        if kept > _KEPT_SHARE * taken + _CUDA_WORKSPACE_BYTES * len(self.hardware.gpus):
            raise Fault(detail)
        return detail


def _flash_attention(status: ModelStatus, trials: Trials) -> str:
    if status.attention != FLASH:
        raise Fault(f"installed but not in use. {' '.join(status.notes)}")
    return f"in use; {trials.compare(trials.workload.batch[2])}"
