"""The fast engine, timed by the clock at the chat task's stream. For a process of its own."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from vlm_demo.backends.contract import Backend, Prepared, PromptTurn, Request, Spec, Stream
from vlm_demo.backends.router import ModelRouter
from vlm_demo.core.errors import ModelError
from vlm_demo.core.events import Done, Token, Usage
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions, Detail, Sampling
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.bench.processes import Report, peak_memory
from vlm_demo.diagnostics.bench.workload import (
    BATCH_QUESTIONS,
    QUESTIONS,
    WARM_UP_TOKENS,
    Script,
    Workload,
)
from vlm_demo.diagnostics.parity import require_fast_engine
from vlm_demo.prompt.files import Files
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.streams import Action


class Services(Protocol):
    files: Files
    chat: ChatTask

    @property
    def pool(self) -> ModelRouter: ...

    def close(self) -> None: ...


OpenServices = Callable[[Settings], Services]  # must pickle


@dataclass
class OurTimes:
    dtype: str = ""
    first_token_s: list[float] = field(default_factory=list)
    after_upload_s: list[float] = field(default_factory=list)
    follow_up_s: list[float] = field(default_factory=list)
    tokens_per_s: list[float] = field(default_factory=list)
    together_tokens_per_s: list[float] = field(default_factory=list)
    conversation_s: list[float] = field(default_factory=list)
    conversation_prompts: list[list[int]] = field(default_factory=list)
    peak_bytes: int = 0
    notes: tuple[str, ...] = ()


def measure(
    workload: Workload,
    open_services: OpenServices,
    scripts: Sequence[Script],
    whole_conversation: bool,
    report: Report,
) -> OurTimes:
    times = OurTimes()
    with _session(workload, open_services, "none", times, report) as session:
        for run, script in enumerate(scripts, 1):
            stage = f"run {run} of {len(scripts)}"
            report(f"{stage}, a new page and a follow-up")
            page = session.attach(script.page)
            answers = session.converse(page, script, whole_conversation)
            times.first_token_s.append(answers[0].first_token_s)
            times.tokens_per_s.append(answers[0].tokens_per_s)
            times.follow_up_s.append(answers[1].first_token_s)
            if whole_conversation:
                times.conversation_s.append(answers[-1].token_times[-1] - answers[0].asked_at)
                times.conversation_prompts.append([a.usage.prompt_tokens for a in answers])
            report(f"{stage}, four answers at once")
            times.together_tokens_per_s.append(session.answer_together(page, script))
            report(f"{stage}, a page read at upload")
            uploaded = session.attach(workload.page(f"uploaded-{run}"))
            times.after_upload_s.append(session.ask_after_upload(uploaded, script))
    return times


def measure_int8(
    workload: Workload, open_services: OpenServices, script: Script, report: Report
) -> OurTimes:
    """Only the writing is timed, so one page does for all the runs."""
    times = OurTimes()
    with _session(workload, open_services, "int8", times, report) as session:
        page = session.attach(script.page)
        for run in range(1, workload.runs + 1):
            report(f"run {run} of {workload.runs}")
            answer = session.ask(page, QUESTIONS[:1], forced_tokens=script.token_ids)
            _check_prompt(answer, script.prompt_tokens[0])
            times.tokens_per_s.append(answer.tokens_per_s)
    return times


@contextmanager
def _session(
    workload: Workload, open_services: OpenServices, quantize: str, times: OurTimes, report: Report
) -> Iterator["_Session"]:
    """Warms the model up beforehand, and notes what was in use afterwards."""
    settings = workload.settings.model_copy(update={"engine": "fast", "quantize": quantize})
    with closing(open_services(settings)) as services:
        report("warming up")
        brief = _Session(services, workload.model, "low", WARM_UP_TOKENS)
        brief.ask(brief.attach(workload.page("warm-up")), QUESTIONS[:1])
        status = require_fast_engine(services.pool.status(workload.model))
        if status.quantize != quantize:
            raise ModelError(
                f"{workload.model} did not load in {quantize}. {' '.join(status.notes)}"
            )
        yield _Session(services, workload.model, workload.detail, workload.max_tokens)
    times.dtype, times.notes, times.peak_bytes = status.dtype, status.notes, peak_memory()


@dataclass(frozen=True)
class _Answer:
    asked_at: float
    token_times: list[float]
    usage: Usage

    @property
    def first_token_s(self) -> float:
        return self.token_times[0] - self.asked_at

    @property
    def tokens_per_s(self) -> float:
        return (len(self.token_times) - 1) / (self.token_times[-1] - self.token_times[0])


@dataclass(frozen=True)
class _Session:
    services: Services
    model: str
    detail: Detail
    max_tokens: int

    def attach(self, page: Path) -> Attachment:
        return self.services.files.attach(page, page.name)

    def ask(self, page: Attachment, turns: Sequence[str], **changes: Any) -> _Answer:
        """`changes` are made to the request on its way from the chat task to the backend."""
        messages = [Message("assistant" if n % 2 else "user", t) for n, t in enumerate(turns)]
        messages[0] = replace(messages[0], attachments=(page,))
        chat = self.services.chat
        amended = replace(chat, backend_for=lambda name: _Amended(chat.backend_for(name), changes))
        options = ChatOptions(Sampling(self.max_tokens), self.detail)
        token_times, usage = [], Usage(0, 0)
        asked_at = time.perf_counter()
        for event in amended.answer(self.model, messages, options, {}, Action()):
            if isinstance(event, Token):
                token_times.append(time.perf_counter())
            elif isinstance(event, Done):
                usage = event.usage
        if (forced := changes.get("forced_tokens")) and len(token_times) != len(forced):
            raise _unfair(f"the engine wrote {len(token_times)} tokens instead of {len(forced)}")
        return _Answer(asked_at, token_times, usage)

    def converse(self, page: Attachment, script: Script, whole: bool) -> list[_Answer]:
        """Unless the whole conversation is wanted, it ends with the follow-up's first token."""
        answer = script.token_ids
        forced = [answer] * len(QUESTIONS) if whole else [answer, answer[:1]]
        answers = [
            self.ask(page, script.turns(n), forced_tokens=f) for n, f in enumerate(forced, 1)
        ]
        for asked, expected in zip(answers, script.prompt_tokens, strict=False):
            _check_prompt(asked, expected)
        without_page = Request((PromptTurn("user", QUESTIONS[:1]),), self.detail)
        text_tokens = self.services.pool.backend(self.model).prepare(without_page).prompt_tokens
        if answers[0].usage.cached_tokens > text_tokens:
            raise _unfair("part of a new page came from the cache")
        return answers

    def answer_together(self, page: Attachment, script: Script) -> float:
        """One user's questions, which share a prefix: all the tokens, over all the time."""
        ask = partial(self.ask, page, forced_tokens=script.token_ids)
        with ThreadPoolExecutor(len(BATCH_QUESTIONS)) as askers:
            answers = list(askers.map(ask, ([question] for question in BATCH_QUESTIONS)))
        seconds = max(a.token_times[-1] for a in answers) - min(a.asked_at for a in answers)
        return sum(len(a.token_times) for a in answers) / seconds

    def ask_after_upload(self, page: Attachment, script: Script) -> float:
        self.ask(page, ["?"], background=True)  # the question is not known yet
        answer = self.ask(page, QUESTIONS[:1], forced_tokens=script.token_ids[:1])
        _check_prompt(answer, script.prompt_tokens[0])
        return answer.first_token_s


@dataclass(frozen=True)
class _Amended:
    backend: Backend
    changes: dict[str, Any]

    @property
    def spec(self) -> Spec:
        return self.backend.spec

    def prepare(self, request: Request) -> Prepared:
        return self.backend.prepare(request)

    def stream(self, request: Request) -> Stream:
        return self.backend.stream(replace(request, **self.changes))


def _check_prompt(answer: _Answer, expected: int) -> None:
    if (found := answer.usage.prompt_tokens) != expected:
        raise _unfair(f"our prompt has {found:,} tokens and plain transformers' has {expected:,}")


def _unfair(cause: str) -> ModelError:
    return ModelError(f"The benchmark would not compare like with like: {cause}.")
