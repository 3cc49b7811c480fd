"""What each side is timed doing: plain transformers, the fast engine and OpenVINO.

Each runs in a process of its own and imports its libraries there, so its peak memory is its own.
"""

import hashlib
import json
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from PIL import Image

from vlm_demo.backends.contract import Backend, PromptTurn, Request, Scaled, Stream
from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.backends.progress import Progress
from vlm_demo.core.errors import ModelError
from vlm_demo.core.events import Done, Token, Usage
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.diagnostics.bench.workload import BATCH_QUESTIONS, QUESTIONS, Script, Workload
from vlm_demo.tasks.streams import Action

if TYPE_CHECKING:
    from vlm_demo.diagnostics.plain import PlainModel
    from vlm_demo.runtime import Runtime

Report = Callable[[str], None]
_WARM_UP_TOKENS = 4
_TRIAL_TOKENS = 8  # on a low-detail page: reading and writing in about the full run's proportion
_TRIALS, _TRIAL_LIMIT_S = 3, 10  # one hiccup must not leave it with the slower dtype


@dataclass(kw_only=True)
class BenchSide:
    dtype: str = ""
    samples: defaultdict[str, list] = field(default_factory=partial(defaultdict, list))  # by name
    peak_bytes: int = 0
    notes: tuple[str, ...] = ()

    def add(self, **measures: object) -> None:
        for name, value in measures.items():
            self.samples[name].append(value)


@dataclass
class PlainSide(BenchSide):
    scripts: list[Script]
    threads: int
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


def measure_plain(workload: Workload, dtype: str, report: Report) -> PlainSide:
    with closing(_warm_model(workload, dtype, report)) as model:
        preprocessing = model.preprocessing(_open(workload.page("warm-up")), workload.detail)
        side = PlainSide([], model.threads, model.folder, preprocessing, dtype=dtype)
        for run in range(1, workload.runs + 1):
            page = _open(path := workload.page(f"new-{run}"))
            report(f"run {run} of {workload.runs}, a new page")
            first = model.answer(page, QUESTIONS[:1], workload.detail, workload.max_tokens)
            report(f"run {run} of {workload.runs}, a follow-up")
            turns = [QUESTIONS[0], first.text, QUESTIONS[1]]
            second = model.answer(page, turns, workload.detail, 1)
            counts, times = (first.prompt_tokens, second.prompt_tokens), first.token_times_s
            side.scripts.append(Script(path, first.token_ids, first.text, counts))
            side.add(first=times[0], rate=_rate(times), follow_up=second.token_times_s[0])
        side.peak_bytes = peak_memory()
    return side


def _warm_model(workload: Workload, dtype: str, report: Report) -> "PlainModel":
    from vlm_demo.diagnostics.plain import PlainModel

    model = PlainModel(workload.settings, dtype, Progress(workload.model, report))
    report("warming up")
    model.answer(_open(workload.page("warm-up")), QUESTIONS[:1], "low", _WARM_UP_TOKENS)
    return model


def measure_ours(
    workload: Workload, scripts: Sequence[Script], whole_conversation: bool, report: Report
) -> BenchSide:
    """Unless the whole conversation is wanted, it ends with the follow-up's first token."""
    with _session(workload, "none", report) as (session, side):
        for run, script in enumerate(scripts, 1):
            stage, ids = f"run {run} of {len(scripts)}", script.token_ids
            report(f"{stage}, a new page and a follow-up")
            page = session.attach(script.page)
            forced = [ids] * len(QUESTIONS) if whole_conversation else [ids, ids[:1]]
            answers = [session.follow(page, script, n, each) for n, each in enumerate(forced, 1)]
            first, second, *_ = answers
            session.check_uncached(first)
            side.add(first=first.first_s, rate=_rate(first.times), follow_up=second.first_s)
            prompts = [answer.usage.prompt_tokens for answer in answers]
            side.add(conversation=answers[-1].times[-1] - first.asked_at, prompts=prompts)
            report(f"{stage}, four answers at once")
            side.add(together=session.rate_together(page, ids))
            report(f"{stage}, a page read at upload")
            page = session.attach(workload.page(f"uploaded-{run}"))
            session.ask(page, ["?"], background=True)  # the question is not known yet
            side.add(after_upload=session.follow(page, script, 1, ids[:1]).first_s)
    return side


def measure_int8(workload: Workload, script: Script, report: Report) -> BenchSide:
    """Only the writing is timed, so one page does for all the runs."""
    with _session(workload, "int8", report) as (session, side):
        page = session.attach(script.page)
        for run in range(1, workload.runs + 1):
            report(f"run {run} of {workload.runs}")
            side.add(rate=_rate(session.follow(page, script, 1, script.token_ids).times))
    return side


@contextmanager
def _session(
    work: Workload, quantize: str, report: Report
) -> Iterator[tuple["_Session", BenchSide]]:
    from vlm_demo.diagnostics.parity import require_fast_engine
    from vlm_demo.runtime import Runtime

    settings = work.settings.model_copy(update={"engine": "fast", "quantize": quantize})
    with Runtime(settings) as runtime:
        report("warming up")
        brief = _Session(runtime, replace(work, detail="low", max_tokens=_WARM_UP_TOKENS))
        brief.ask(brief.attach(work.page("warm-up")), QUESTIONS[:1])
        status = require_fast_engine(runtime.pool.status(work.model))
        if status.quantize != quantize:
            raise ModelError(f"{work.model} did not load in {quantize}. {' '.join(status.notes)}")
        yield _Session(runtime, work), (side := BenchSide(dtype=status.dtype, notes=status.notes))
    side.peak_bytes = peak_memory()


@dataclass(frozen=True)
class _Answer:
    asked_at: float
    times: list[float]  # of its tokens
    usage: Usage

    @property
    def first_s(self) -> float:
        return self.times[0] - self.asked_at


class _Amending(Action):
    """Changes each request on its way from the chat task to the backend."""

    def __init__(self, changes: dict[str, Any]) -> None:
        super().__init__()
        self._changes = changes

    def start(self, backend: Backend, request: Request) -> Stream:
        return super().start(backend, replace(request, **self._changes))


@dataclass(frozen=True)
class _Session:
    """The fast engine, timed by the clock at the chat task's stream."""

    runtime: "Runtime"
    work: Workload

    def attach(self, page: Path) -> Attachment:
        return self.runtime.files.attach(page, page.name)

    def ask(self, page: Attachment, turns: Sequence[str], **changes: Any) -> _Answer:
        messages = [Message("assistant" if n % 2 else "user", t) for n, t in enumerate(turns)]
        messages[0] = replace(messages[0], attachments=(page,))
        options = ChatOptions(Sampling(self.work.max_tokens), self.work.detail)
        times, usage, action, asked_at = [], Usage(0, 0), _Amending(changes), time.perf_counter()
        for event in self.runtime.chat.answer(self.work.model, messages, options, {}, action):
            if isinstance(event, Token):
                times.append(time.perf_counter())
            elif isinstance(event, Done):
                usage = event.usage
        if (forced := changes.get("forced_tokens")) and len(times) != len(forced):
            raise _unfair(f"the engine wrote {len(times)} tokens instead of {len(forced)}")
        return _Answer(asked_at, times, usage)

    def follow(self, page: Attachment, script: Script, number: int, ids: Sequence[int]) -> _Answer:
        """Writes these tokens in answer to the script's question of that number."""
        answer = self.ask(page, script.turns(number), forced_tokens=ids)
        ours, counted = answer.usage.prompt_tokens, script.prompt_tokens
        if number <= len(counted) and ours != (its := counted[number - 1]):
            raise _unfair(f"our prompt has {ours:,} tokens and plain transformers' has {its:,}")
        return answer

    def check_uncached(self, answer: _Answer) -> None:
        without_page = Request((PromptTurn("user", QUESTIONS[:1]),), self.work.detail)
        text = self.runtime.pool.backend(self.work.model).prepare(without_page)
        if answer.usage.cached_tokens > text.prompt_tokens:
            raise _unfair("part of a new page came from the cache")

    def rate_together(self, page: Attachment, ids: Sequence[int]) -> float:
        """One user's questions, which share a prefix: all the tokens, over all the time."""
        ask = partial(self.ask, page, forced_tokens=ids)
        with ThreadPoolExecutor(len(BATCH_QUESTIONS)) as askers:
            answers = list(askers.map(ask, ([question] for question in BATCH_QUESTIONS)))
        seconds = max(a.times[-1] for a in answers) - min(a.asked_at for a in answers)
        return sum(len(a.times) for a in answers) / seconds


def measure_openvino(python: Path, workload: Workload, plain: PlainSide) -> dict[str, Any]:
    shape, options = plain.preprocessing

    def padded(page: Path) -> str:
        shape.draw(_open(page)).save(path := page.with_stem(f"{page.stem}-peer"))
        return str(path)

    # Exporting takes minutes, so it is kept for as long as the model's files stay the same.
    files = sorted((str(f), f.stat().st_mtime_ns) for f in plain.folder.iterdir() if f.is_file())
    exports = workload.settings.data_dir / "openvino"
    exports.mkdir(parents=True, exist_ok=True)
    job = {
        "model": str(plain.folder),
        "export": str(exports / hashlib.sha256(repr(files).encode()).hexdigest()[:16]),
        "options": options,
        "tokens": workload.max_tokens,
        "warm_up_page": padded(workload.page("warm-up")),
        "conversations": [
            {"page": padded(script.page), "turns": script.turns(len(QUESTIONS))}
            for script in plain.scripts
        ],
    }
    return call_openvino(python, job)


def call_openvino(python: Path, job: dict[str, Any]) -> dict[str, Any]:
    """In the interpreter of an environment that has it. An empty job only tries that."""
    # Isolated, so that neither our packages nor the script's neighbours are imported.
    command: list[str | Path] = [python, "-I", Path(__file__).with_name("openvino_peer.py")]
    run = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
    lines = run.stdout.splitlines()
    if run.returncode == 0 and lines and lines[-1].startswith("{"):
        return json.loads(lines[-1])
    last = (run.stderr.strip().splitlines() or ["it gave no result"])[-1]
    raise ModelError(last.rstrip(".")[:300]) from RuntimeError(run.stderr)


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "linux":  # where getrusage starts from the parent's peak
        [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(kibibytes) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _rate(times: Sequence[float]) -> float:
    return (len(times) - 1) / (times[-1] - times[0])


def _open(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


def _unfair(cause: str) -> ModelError:
    return ModelError(f"The benchmark would not compare like with like: {cause}.")
