"""Rows through the model a few at a time, and back in their order."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import cache

from PIL import Image

from vlm_demo.backends.contract import Part, Picture, PromptTurn, Request
from vlm_demo.core.errors import BusyError, InputError, ModelError, VlmDemoError, first_line
from vlm_demo.core.events import Status, Text
from vlm_demo.tasks.batch.asking import Asking, Result
from vlm_demo.tasks.batch.datasets import Locate
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.reason.task import ReasonTask
from vlm_demo.tasks.streams import Action

_IN_FLIGHT = {"reference": 2, "fast": 4, "server": 8}
_HEARTBEAT_S = 0.25
_BUSY_RETRY_S = 0.5
_LONGEST_BUSY_S = 120
_MOST_FAILURES_IN_A_ROW = 5
_log = logging.getLogger(__name__)


class Runner:
    """One run. A bad row becomes a result with an `error`; a bad model or server raises."""

    def __init__(
        self, task: ReasonTask, options: BatchOptions, locate: Locate, action: Action
    ) -> None:
        # Held for the run, so that an adapter saved again meanwhile changes none of its answers.
        chat = replace(task.chat, backend_for=cache(task.chat.backend_for))
        self._task, self._options, self._locate = replace(task, chat=chat), options, locate
        self._action = action
        self._status = "Starting"

    def results(self, rows: Iterable[Row], at_once: int | None = None) -> Iterator[Status | Result]:
        """Yields a few times a second. Ends early if cancelled, with no gap among the results."""
        chat, options = self._task.chat, self._options
        chat.check(options.addition or "-", options.chat)
        yield Status(f"Preparing {options.model}")
        specs = [chat.backend_for(model).spec for model in options.models]
        at_once = at_once or _IN_FLIGHT[specs[0].engine]
        jobs: queue.SimpleQueue[tuple[Row, Future[Result]] | None] = queue.SimpleQueue()
        with self._action.part() as run:
            for _ in range(at_once):
                threading.Thread(
                    target=self._work, args=(jobs, run), name="vlm-demo-batch", daemon=True
                ).start()
            try:
                # Twice as many wait as run, so that one long answer leaves no thread idle.
                yield from self._in_order(iter(rows), jobs, 2 * at_once, run)
            finally:
                for _ in range(at_once):
                    jobs.put(None)

    def _in_order(
        self, rows: Iterator[Row], jobs: queue.SimpleQueue, window: int, run: Action
    ) -> Iterator[Status | Result]:
        pending: deque[Future[Result]] = deque()
        failures = 0
        while True:
            while len(pending) < window and (row := next(rows, None)):
                pending.append(Future())
                jobs.put((row, pending[-1]))
            if not pending:
                return
            is_done = wait([pending[0]], _HEARTBEAT_S).done
            if run.cancelled:
                return
            if not is_done:
                yield Status(self._status)
                continue
            result = pending.popleft().result()
            yield result
            # Rows that are asked again were far apart, and must not keep the rest from their turn.
            is_failure = isinstance(result.error, ModelError) and not result.source.is_retry
            failures = failures + 1 if is_failure else 0
            if failures == _MOST_FAILURES_IN_A_ROW:
                raise ModelError(f"{failures} rows failed one after another. {result.error}")

    def _work(self, jobs: queue.SimpleQueue, run: Action) -> None:
        while (job := jobs.get()) and not run.cancelled:
            row, future = job
            try:
                future.set_result(self._settle(row, run))
            except Exception as error:
                future.set_exception(error)

    def _settle(self, row: Row, run: Action) -> Result:
        """A row is blamed only if the model answers something else, and fails on it twice."""
        tries_left, give_up_at = 2, time.monotonic() + _LONGEST_BUSY_S
        while True:
            asking, error = self._attempt(row, run)
            if error is None or run.cancelled:
                return asking.result
            if isinstance(error, BusyError):
                if time.monotonic() > give_up_at:
                    raise error
                self._status = "Waiting for the model's queue"
                time.sleep(_BUSY_RETRY_S)
                continue
            is_input = isinstance(error, InputError) and not isinstance(error, ModelError)
            if asking.is_with_model or not is_input:
                self._try_model(run, with_picture=bool(row.files))
            tries_left -= 1
            if is_input or not tries_left:
                return asking.failed(error)

    def _attempt(self, row: Row, run: Action) -> tuple[Asking, VlmDemoError | None]:
        with run.part() as part:
            asking = Asking(self._task, row, self._locate, self._options, part, self._report)
            try:
                asking.ask()
            except VlmDemoError as error:
                return asking, error
            except Exception as error:
                _log.exception("A row failed")
                return asking, VlmDemoError(f"Something went wrong: {first_line(error)}.")
        return asking, None

    def _try_model(self, run: Action, with_picture: bool) -> None:
        """Raises unless each model starts to answer a trivial question with the run's options."""
        picture: list[Part] = [Picture(Image.new("RGB", (64, 64), "white"))] * with_picture
        turns = (PromptTurn("user", (*picture, "What colour is snow?")),)
        for model in self._options.models:
            backend = self._task.chat.backend_for(model)
            request = Request(turns, "low", self._options.chat_for("").sampling)
            with run.part() as part, suppress(BusyError):
                next((e for e in part.start(backend, request) if isinstance(e, Text)), None)

    def _report(self, status: str) -> None:
        self._status = status


class Pace:
    """Counts rows, and tells the time left from those that this run has made."""

    def __init__(self, total: int, done: int = 0) -> None:
        self.total, self.done, self.made = total, done, 0
        self._started = self._latest = time.monotonic()

    def note(self, event: Status | Result) -> None:
        if isinstance(event, Result):
            self.done += 1
            self.made += 1
            self._latest = time.monotonic()
        elif not self.made and event.text.startswith(("Loading", "Downloading")):
            self._started = time.monotonic()  # that happens only once

    @property
    def count(self) -> str:
        return f"{self.done:,} of {self.total:,} row{'s' * (self.total != 1)}"

    @property
    def time_left(self) -> str:
        if not self.made or self.done == self.total:
            return ""
        seconds = (self._latest - self._started) / self.made * (self.total - self.done)
        if seconds < 90:
            return f"about {max(1, round(seconds))} s left"
        hours, minutes = divmod(round(seconds / 60), 60)
        return f"about {hours} h {minutes} min left" if hours else f"about {minutes} min left"
