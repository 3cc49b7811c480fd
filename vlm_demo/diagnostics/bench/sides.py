"""What plain transformers and the fast engine are timed doing.

Each runs in a process of its own and imports its libraries there, so its peak memory is its own.
"""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
from PIL import Image

from vlm_demo.backends.contract import Backend, PromptTurn, Request, Scaled, Stream
from vlm_demo.backends.progress import Progress
from vlm_demo.core.errors import ModelError
from vlm_demo.core.events import Done, Token, Usage
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions, Detail, Sampling
from vlm_demo.diagnostics.bench.limits import Counts, count_work
from vlm_demo.diagnostics.bench.workload import (
    BATCH_QUESTIONS,
    QUESTIONS,
    USERS,
    WARM_UP_TOKENS,
    Script,
    Workload,
)
from vlm_demo.tasks.streams import Action

if TYPE_CHECKING:
    from vlm_demo.runtime import Runtime

Report = Callable[[str], None]
COMPARED_ANSWERS, _COMPARED_TOKENS = 8, 32


class Timed(NamedTuple):
    """One answer, or several that were written together."""

    prompt_tokens: int
    first_s: float
    last_s: float
    later_tokens: int  # all but each answer's first

    @property
    def rate(self) -> float:
        return self.later_tokens / (self.last_s - self.first_s)


@dataclass(kw_only=True)
class Side:
    samples: defaultdict[str, list] = field(default_factory=partial(defaultdict, list))  # by name
    dtype: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def add(self, **measures: float | None) -> None:
        for name, value in measures.items():
            # Memory is a peak, so after the first run it would hold the four users too.
            if value is not None and not (name == "memory" and self.samples[name]):
                self.samples[name].append(value)

    def add_answer(self, answer: Timed) -> None:
        self.add(first=answer.first_s, rate=answer.rate, prompt=answer.prompt_tokens)

    def add_keeping_nothing(self, answer: Timed, memory: int | None) -> None:
        """`generate` reads the page again for each question, and serves users in turn."""
        self.add_answer(answer)
        self.add(upload=answer.first_s, follow_up=answer.first_s, together=answer.rate)
        self.add(memory=memory)


@dataclass
class PlainSide(Side):
    folder: Path
    preprocessing: dict[Detail, tuple[Scaled, dict[str, Any]]]  # a page's shape, and the options
    scripts: list[Script] = field(default_factory=list)
    counts: Counts | None = None


def measure_plain(work: Workload, dtype: str, report: Report) -> PlainSide:
    os.environ.pop("GOMP_SPINCOUNT", None)  # our command's setting, and not torch's own
    from vlm_demo.diagnostics.plain import PlainModel

    with closing(PlainModel(work.settings, dtype, Progress(work.model, report))) as model:
        report("warming up")
        model.answer(page := open_page(work.page("warm-up")), QUESTIONS[:1], "low", WARM_UP_TOKENS)
        details: tuple[Detail, ...] = ("low", work.detail)
        shapes = {detail: model.preprocessing(page, detail) for detail in details}
        side = PlainSide(model.folder, shapes, dtype=dtype)
        for run in range(1, work.runs + 1):
            report(f"run {run} of {work.runs}")
            page = open_page(path := work.page(f"new-{run}"))
            answer = model.answer(page, QUESTIONS[:1], work.detail, work.max_tokens)
            side.scripts.append(Script(path, answer.token_ids, answer.text, answer.prompt_tokens))
            first_s, *later = answer.token_times_s
            timed = Timed(answer.prompt_tokens, first_s, later[-1], len(later))
            side.add_keeping_nothing(timed, peak_memory(os.getpid()))
            batch = partial(_batch_rate, tokens=work.max_tokens)
            side.add(batch=model.apply(batch, page, QUESTIONS[0], work.detail))
        side.counts = model.apply(count_work, page, QUESTIONS[0], work.detail)
    return side


def _batch_rate(model: Any, inputs: Any, tokens: int) -> float:
    """Only the writing is timed, so the prompts go in without their pixels."""
    batch = {name: inputs[name].repeat(USERS, 1) for name in ("input_ids", "attention_mask")}
    times: list[float] = []  # the first is the prompt's
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=list)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(**batch, **lengths, do_sample=False, use_cache=True, streamer=clock)
    return USERS * (tokens - 1) / (times[-1] - times[1])


def measure_ours(work: Workload, scripts: Sequence[Script], report: Report) -> Side:
    from vlm_demo.diagnostics.parity import require_fast_engine
    from vlm_demo.runtime import Runtime

    with Runtime(work.settings.model_copy(update={"engine": "fast"})) as runtime:
        report("warming up")
        brief = replace(work, detail="low", max_tokens=WARM_UP_TOKENS)
        _User.with_page(runtime, brief, "warm-up").ask(QUESTIONS[:1])
        status = require_fast_engine(runtime.pool.status(work.model))
        side = Side(dtype=status.precision, notes=status.notes)
        for run, script in enumerate(scripts, 1):
            report(f"run {run} of {len(scripts)}")
            _run_ours(runtime, work, script, side, run)
        report("comparing answers alone and together")
        side.add(differing=_count_differing(runtime, work))
    return side


def _run_ours(runtime: "Runtime", work: Workload, script: Script, side: Side, run: int) -> None:
    first = _User(runtime, work, "first", runtime.files.attach(script.page, script.page.name))
    answer = first.follow(script)
    text = runtime.pool.backend(work.model).prepare(
        Request((PromptTurn("user", QUESTIONS[:1]),), work.detail)
    )
    if answer.usage.cached_tokens > text.prompt_tokens:
        raise _unfair("part of a new page came from the cache")
    side.add_answer(_timed(answer))
    side.add(follow_up=_timed(first.ask(script.follow_up, script.token_ids[:1])).first_s)
    side.add(memory=peak_memory(os.getpid()))
    others = [_User.with_page(runtime, work, f"user-{run}-{n}") for n in range(1, USERS)]
    for user in others:
        user.ask(["?"], background=True)  # as at upload, when the question is not known yet
    side.add(upload=_timed(others[0].follow(script, 1)).first_s)
    for user in (first, *others[1:]):  # so that no question is read while others are answered
        user.follow(script, 1)
    with ThreadPoolExecutor(USERS) as threads:
        rate = _timed(*threads.map(lambda user: user.follow(script), (first, *others))).rate
    side.add(together=rate, batch=rate)


def _count_differing(runtime: "Runtime", work: Workload) -> int:
    """Greedy answers that change in company. Each has another owner, so nothing is cached."""
    brief = replace(work, detail="low", max_tokens=min(work.max_tokens, _COMPARED_TOKENS))

    def answer(company: str, number: int) -> list[int]:
        page, question = divmod(number, len(BATCH_QUESTIONS))
        user = _User.with_page(runtime, brief, f"compared-{page}")
        return replace(user, name=f"{company}-{number}").ask([BATCH_QUESTIONS[question]]).token_ids

    alone = [answer("alone", number) for number in range(COMPARED_ANSWERS)]
    with ThreadPoolExecutor(COMPARED_ANSWERS) as threads:
        together = threads.map(partial(answer, "together"), range(COMPARED_ANSWERS))
        return sum(one != other for one, other in zip(alone, together, strict=True))


@dataclass
class _Answer:
    asked_at: float
    times: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    usage: Usage = field(default_factory=partial(Usage, 0, 0))


def _timed(*answers: _Answer) -> Timed:
    times = sorted(at - answers[0].asked_at for answer in answers for at in answer.times)
    return Timed(answers[0].usage.prompt_tokens, times[0], times[-1], len(times) - len(answers))


class _Amending(Action):
    """Changes each request on its way from the chat task to the backend."""

    def __init__(self, owner: str, **changes: Any) -> None:
        super().__init__(owner)
        self._changes = changes

    def start(self, backend: Backend, request: Request) -> Stream:
        return super().start(backend, replace(request, **self._changes))


@dataclass(frozen=True)
class _User:
    """An owner with one page, timed by the clock at the chat task's stream."""

    runtime: "Runtime"
    work: Workload
    name: str
    page: Attachment

    @classmethod
    def with_page(cls, runtime: "Runtime", work: Workload, name: str) -> "_User":
        return cls(runtime, work, name, runtime.files.attach(work.page(name), f"{name}.png"))

    def ask(
        self, turns: Sequence[str], forced: tuple[int, ...] = (), background: bool = False
    ) -> _Answer:
        messages = [Message("assistant" if n % 2 else "user", t) for n, t in enumerate(turns)]
        messages[0] = replace(messages[0], attachments=(self.page,))
        options = ChatOptions(Sampling(self.work.max_tokens), self.work.detail)
        action = _Amending(self.name, forced_tokens=forced, background=background)
        answer = _Answer(time.perf_counter())
        for event in self.runtime.chat.answer(self.work.model, messages, options, {}, action):
            if isinstance(event, Token):
                answer.times.append(time.perf_counter())
                answer.token_ids.append(event.id)
            elif isinstance(event, Done):
                answer.usage = event.usage
                break  # checking the answer against the page would take OCR, and is not timed
        if forced and len(answer.times) != len(forced):
            raise _unfair(f"the engine wrote {len(answer.times)} tokens instead of {len(forced)}")
        return answer

    def follow(self, script: Script, tokens: int | None = None) -> _Answer:
        """Writes the script's answer, or its first tokens."""
        answer = self.ask(QUESTIONS[:1], script.token_ids[:tokens])
        if (ours := answer.usage.prompt_tokens) != (its := script.prompt_tokens):
            raise _unfair(f"our prompt has {ours:,} tokens and plain transformers' has {its:,}")
        return answer


def peak_memory(pid: int) -> int | None:
    """The most bytes that a process has had resident. macOS tells only the process itself."""
    if sys.platform == "linux":  # where getrusage starts from the parent's peak
        [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return int(kibibytes) * 1024
    if sys.platform == "win32":
        return psutil.Process(pid).memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if pid == os.getpid() else None


def open_page(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


def _unfair(cause: str) -> ModelError:
    return ModelError(f"The benchmark would not compare like with like: {cause}.")
