"""Times any side by the clock, from the question to each token, and watches its memory."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import psutil
import torch

from vlm_demo.backends.contract import Request
from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.diagnostics.check.trials import Cases

Ask = Callable[[Request], Iterator[object]]  # queues at once, and gives an item for each token

TARGETS = {"one_user": 2.5, "eight_users": 12.0}  # of the fast engine over plain, on CUDA

_SAMPLE_S = 0.02


@dataclass(frozen=True)
class Speed:
    model: str
    engine: str
    prompt_tokens: int  # of the one user's page
    first_token_s: float
    tokens_per_s: float
    eight_users_tokens_per_s: float | None
    peak_memory_bytes: int
    ratios: dict[str, float] | None = None  # to plain transformers, by the names in TARGETS

    def against(self, plain: "Speed") -> "Speed":
        ratios = {"one_user": self.tokens_per_s / plain.tokens_per_s}
        if self.eight_users_tokens_per_s and plain.eight_users_tokens_per_s:
            ratios["eight_users"] = self.eight_users_tokens_per_s / plain.eight_users_tokens_per_s
        return replace(self, ratios=ratios)


def time_side(
    model: str, side: str, ask: Ask, workload: Cases, hardware: Hardware, with_users: bool
) -> Speed:
    with _watching_peak(hardware) as peak:
        list(ask(workload.warm_up))
        asked_at = time.perf_counter()
        times = [time.perf_counter() - asked_at for _ in ask(workload.timed_page)]
        rate, total = (len(times) - 1) / (times[-1] - times[0]), None
        if with_users:  # all the time from their questions to the last token, reading included
            asked_at = time.perf_counter()
            answers = [ask(request) for request in workload.timed_users]
            total = sum(1 for each in answers for _ in each) / (time.perf_counter() - asked_at)
        return Speed(model, side, workload.timed_prompt_tokens, times[0], rate, total, peak())


def memory_held(hardware: Hardware) -> int:
    """On CUDA, what other programs cannot have. Elsewhere, the bytes of every live tensor."""
    gc.collect()
    if hardware.gpus:
        return sum(torch.cuda.memory_reserved(gpu.index) for gpu in hardware.gpus)
    return sum(found.nbytes for found in gc.get_objects() if issubclass(type(found), torch.Tensor))


@contextmanager
def _watching_peak(hardware: Hardware) -> Iterator[Callable[[], int]]:
    """Gives the peak so far: of tensors on CUDA, and of the whole process elsewhere."""
    if hardware.gpus:
        for gpu in hardware.gpus:
            torch.cuda.reset_peak_memory_stats(gpu.index)
        yield lambda: sum(torch.cuda.max_memory_allocated(gpu.index) for gpu in hardware.gpus)
        return
    process, ended = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not ended.wait(_SAMPLE_S):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, name="peak memory", daemon=True).start()
    try:
        yield lambda: max(samples)
    finally:
        ended.set()
