"""Plain transformers at its best. Each public function is meant for a process of its own."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from vlm_demo.backends.contract import Scaled
from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.backends.progress import Progress
from vlm_demo.diagnostics.bench.processes import Report, peak_memory
from vlm_demo.diagnostics.bench.workload import QUESTIONS, WARM_UP_TOKENS, Script, Workload

if TYPE_CHECKING:
    from vlm_demo.diagnostics.plain import PlainModel

_TRIAL_TOKENS = 8  # on a low-detail page: reading and writing in about the full run's proportion
_TRIALS, _TRIAL_LIMIT_S = 3, 10  # one hiccup must not leave it with the slower dtype


@dataclass(frozen=True)
class PlainTimes:
    dtype: str
    threads: int
    scripts: list[Script]
    first_token_s: list[float]
    follow_up_s: list[float]
    tokens_per_s: list[float]
    peak_bytes: int
    folder: Path
    preprocessing: tuple[Scaled, dict[str, Any]]


def try_dtypes(workload: Workload, report: Report) -> tuple[Hardware, dict[str, float]]:
    """Seconds for a short answer in each dtype; no trial if the dtype was given."""
    from vlm_demo.backends.local.machine.devices import detect_hardware

    hardware = detect_hardware(workload.settings.device)
    if workload.settings.dtype != "auto":
        return hardware, {}
    page, seconds = _open(workload.page("warm-up")), {}
    for dtype in ("bfloat16", "float16" if hardware.is_gpu else "float32"):
        with closing(_warm_model(workload, dtype, report)) as model:
            report(f"trying {dtype}")
            trials: list[float] = []
            while len(trials) < _TRIALS and sum(trials) < _TRIAL_LIMIT_S:
                trial = model.answer(page, QUESTIONS[:1], "low", _TRIAL_TOKENS)
                trials.append(trial.token_times_s[-1])
        seconds[dtype] = min(trials)
    return hardware, seconds


def measure(workload: Workload, dtype: str, report: Report) -> PlainTimes:
    scripts, first_token_s, follow_up_s, rates = [], [], [], []
    with closing(_warm_model(workload, dtype, report)) as model:
        for run in range(1, workload.runs + 1):
            path = workload.page(f"new-{run}")
            page = _open(path)
            report(f"run {run} of {workload.runs}, a new page")
            first = model.answer(page, QUESTIONS[:1], workload.detail, workload.max_tokens)
            report(f"run {run} of {workload.runs}, a follow-up")
            turns = [QUESTIONS[0], first.text, QUESTIONS[1]]
            second = model.answer(page, turns, workload.detail, 1)
            counts = (first.prompt_tokens, second.prompt_tokens)
            scripts.append(Script(path, first.token_ids, first.text, counts))
            times = first.token_times_s
            first_token_s.append(times[0])
            rates.append((len(times) - 1) / (times[-1] - times[0]))
            follow_up_s.append(second.token_times_s[0])
        return PlainTimes(
            dtype=dtype,
            threads=model.threads,
            scripts=scripts,
            first_token_s=first_token_s,
            follow_up_s=follow_up_s,
            tokens_per_s=rates,
            peak_bytes=peak_memory(),
            folder=model.folder,
            preprocessing=model.preprocessing(page, workload.detail),
        )


def _warm_model(workload: Workload, dtype: str, report: Report) -> "PlainModel":
    from vlm_demo.diagnostics.plain import PlainModel

    model = PlainModel(workload.settings, dtype, Progress(workload.model, report))
    report("warming up")
    model.answer(_open(workload.page("warm-up")), QUESTIONS[:1], "low", WARM_UP_TOKENS)
    return model


def _open(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")
