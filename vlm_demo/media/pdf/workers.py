"""The processes that run PDF jobs: started when needed, replaced after a crash or a hang.

Jobs and replies are pickled over a worker's standard streams.
"""

import faulthandler
import gc
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from vlm_demo.core.cgroups import usable_cores
from vlm_demo.core.errors import VlmDemoError, first_line
from vlm_demo.media.disk import FileVersion, cause_of

Problem = Literal["locked", "xfa", "large", "damaged", "timeout", "crash"]

# One file gets at most half of the workers, so its slow pages cannot hold up other people's.
_JOBS_A_FILE = min(2, usable_cores())
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
_START_SECONDS = 60
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # a page makes several for each glyph, and no cycles


class UnreadableError(Exception):
    def __init__(self, problem: Problem, cause: str = "") -> None:
        super().__init__(problem, cause)
        self.problem, self.cause = problem, cause


@dataclass(frozen=True)
class PdfSource:
    version: FileVersion
    password: str = field(repr=False)
    most_bytes: int  # for the files inside a portfolio, unpacked


@dataclass(frozen=True, eq=False)
class PdfJob:
    source: PdfSource
    function: str  # as "package.module:name"
    page: int | None  # what the function is given; None for the whole document
    arguments: dict[str, Any]


class WorkerPool:
    def __init__(self, job_seconds: float) -> None:
        self._workers = [_Worker(job_seconds) for _ in range(2 * _JOBS_A_FILE)]
        # The latest is likeliest to be started, and to have the file open.
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._jobs: list[PdfJob] = []
        self._changed = threading.Condition()

    def run(self, job: PdfJob) -> Any:
        """Raises `UnreadableError`."""
        with self._turn(job):
            worker = self._idle.get()
            try:
                return worker.run(job)
            finally:
                self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    @contextmanager
    def _turn(self, job: PdfJob) -> Iterator[None]:
        """In order of arrival, so that indexing a file does not keep its previews waiting."""

        def is_next() -> bool:
            same_file = [each for each in self._jobs if each.source.version == job.source.version]
            return job in same_file[:_JOBS_A_FILE]

        try:
            with self._changed:
                self._jobs.append(job)
                self._changed.wait_for(is_next)
            yield
        finally:
            with self._changed:
                self._jobs.remove(job)
                self._changed.notify_all()


class _Worker:
    def __init__(self, job_seconds: float) -> None:
        self._job_seconds = job_seconds
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, job: PdfJob) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start()
        return self._exchange(job, self._job_seconds)

    def stop(self) -> None:
        if self._process:
            with suppress(OSError), self._process:  # leaving it closes the pipes, and waits
                self._process.kill()

    def _start(self) -> None:
        """A fresh interpreter: multiprocessing would import the app's main module, and so torch."""
        self.stop()
        program = f"from {__name__} import serve; serve({self._job_seconds})"
        search_path = [*map(str, sys.path), str(Path(__file__).absolute().parents[3])]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(search_path)},
            )
            self._exchange(None, _START_SECONDS)  # its greeting: no page is charged for the start
        except (OSError, UnreadableError) as error:
            self.stop()
            cause = cause_of(error) if isinstance(error, OSError) else error.cause or error.problem
            raise VlmDemoError(
                f"The PDF reader could not start ({cause});"
                " check the free memory and that pymupdf imports."
            ) from error

    def _exchange(self, job: PdfJob | None, seconds: float) -> Any:
        """This needs no timer, since a worker ends itself when its time is up."""
        assert self._process and self._process.stdin and self._process.stdout
        deadline = time.monotonic() + seconds
        try:
            if job:
                pickle.dump(job, self._process.stdin)
                self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except BaseException as error:
            self.stop()  # or the next caller could be given this job's reply
            if not isinstance(error, EOFError | OSError | ValueError | pickle.UnpicklingError):
                raise
            reply = UnreadableError("timeout" if time.monotonic() >= deadline else "crash")
        if isinstance(reply, UnreadableError):
            raise reply
        return reply


def serve(job_seconds: float) -> None:
    """A worker's main loop. It ends when its standard input does, as when the app dies."""
    # The pipe is for replies alone, and MuPDF prints its complaints to standard output.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # This watchdog works even while MuPDF holds the interpreter lock.
    faulthandler.dump_traceback_later(_START_SECONDS, exit=True)
    reply: object = "ready"
    try:
        from vlm_demo.media.pdf import jobs, text  # noqa: F401 (no page is charged for loading it)
    except Exception as error:
        reply = UnreadableError("crash", first_line(error))
    with suppress(EOFError):
        while True:
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(reply, replies)
            replies.flush()
            job = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(job_seconds, exit=True)
            reply = jobs.run(job)
