"""Times any side by the clock, from the question to each token as its reader gets it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vlm_demo.backends.contract import Request
from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.diagnostics.check.memory import watching_peak
from vlm_demo.diagnostics.check.results import Speed
from vlm_demo.diagnostics.check.workload import Workload

Ask = Callable[[Request], Iterator[object]]  # queues at once, and gives an item for each token

_WARM_UP_TOKENS = 2


@dataclass(frozen=True)
class Stopwatch:
    model: str
    hardware: Hardware
    workload: Workload
    prompt_tokens: int  # of the workload's timed page

    def time(self, engine: str, ask: Ask, with_users: bool = True) -> Speed:
        workload = self.workload
        with watching_peak(self.hardware) as peak:
            list(ask(workload.lengthened(workload.picture, _WARM_UP_TOKENS)))
            asked_at = time.perf_counter()
            times = [time.perf_counter() - asked_at for _ in ask(workload.timed_page)]
            rate = (len(times) - 1) / (times[-1] - times[0])
            total = self._all_users(ask) if with_users else None
            return Speed(self.model, engine, self.prompt_tokens, times[0], rate, total, peak())

    def _all_users(self, ask: Ask) -> float:
        """Counts all the time from their questions to the last token, reading included."""
        asked_at = time.perf_counter()
        answers = [ask(request) for request in self.workload.timed_users]
        return sum(1 for answer in answers for _ in answer) / (time.perf_counter() - asked_at)
