"""The processes that run PDF jobs: started when needed, replaced after a crash or a hang."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vlm_demo.core.cgroups import usable_cores
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.media.disk import cause_of
from vlm_demo.media.pdf.protocol import Failure, Job, receive, send

_MOST_WORKERS = min(4, 2 * usable_cores())
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
_START_SECONDS = 60
_PACKAGE_FOLDER = Path(__file__).absolute().parents[2]


class WorkerPool:
    def __init__(self, job_seconds: float) -> None:
        self._job_seconds = job_seconds
        self._changed = threading.Condition()
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._files_in_work: list[Path] = []

    def run(self, job: Job) -> Any:
        """The job's result, or a Failure."""
        with self._turn(job.source.version.path):
            worker = self._take_worker()
            try:
                return worker.run(job)
            finally:
                self._give_back(worker)

    def close(self) -> None:
        with self._changed:
            for worker in self._workers:
                worker.kill()
            for worker in self._idle:
                worker.release()
            self._workers.clear()
            self._idle.clear()

    @contextmanager
    def _turn(self, path: Path) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._has_room_for(path))
            self._files_in_work.append(path)
        try:
            yield
        finally:
            with self._changed:
                self._files_in_work.remove(path)
                self._changed.notify_all()

    def _has_room_for(self, path: Path) -> bool:
        """One file never gets every worker, so its slow pages cannot hold up other people's."""
        busy = self._files_in_work
        return len(busy) < _MOST_WORKERS and busy.count(path) < _MOST_WORKERS // 2

    def _take_worker(self) -> "_Worker":
        with self._changed:
            while self._idle:
                worker = self._idle.pop()  # the latest is likeliest to have the file open
                if worker.is_alive():
                    return worker
                self._give_back(worker)
            worker = _Worker(self._job_seconds)
            self._workers.add(worker)
            return worker

    def _give_back(self, worker: "_Worker") -> None:
        with self._changed:
            if worker.is_alive():
                self._idle.append(worker)
            else:
                self._workers.discard(worker)
                worker.release()


class _Worker:
    def __init__(self, job_seconds: float) -> None:
        self._job_seconds = job_seconds
        self._process = _start_process(job_seconds)
        assert self._process.stdin and self._process.stdout
        self._jobs, self._replies = self._process.stdin, self._process.stdout
        self._ready = False
        self._killed = False

    def run(self, job: Job) -> Any:
        if not self._ready:  # starting has its own clock, so that it is not charged to a page
            greeting = self._exchange(None, _START_SECONDS)
            if isinstance(greeting, Failure):
                self.kill()
                raise _cannot_start(greeting.cause or greeting.kind)
            self._ready = True
        return self._exchange(job, self._job_seconds)

    def is_alive(self) -> bool:
        return not self._killed and self._process.poll() is None

    def kill(self) -> None:
        self._killed = True
        self._process.kill()

    def release(self) -> None:
        self._process.wait()
        self._replies.close()
        with suppress(OSError):  # closing flushes into a pipe that nobody reads
            self._jobs.close()

    def _exchange(self, job: Job | None, seconds: float) -> Any:
        overdue = threading.Event()

        def give_up() -> None:
            overdue.set()
            self.kill()

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        try:
            if job is not None:
                send(self._jobs, job)
            return receive(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.kill()
            return Failure("timeout" if overdue.is_set() else "crash")
        except BaseException:
            self.kill()  # or the next caller would be given this job's reply
            raise
        finally:
            timer.cancel()
            timer.join()


def _start_process(job_seconds: float) -> subprocess.Popen[bytes]:
    """A fresh interpreter: multiprocessing would import the app's main module, and so torch."""
    search_path = [*map(str, sys.path), str(_PACKAGE_FOLDER.parent)]
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "vlm_demo.media.pdf.worker", str(job_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(search_path)},
        )
    except OSError as error:
        raise _cannot_start(cause_of(error)) from error


def _cannot_start(cause: str) -> VlmDemoError:
    return VlmDemoError(
        f"The PDF reader could not start ({cause}); check the free memory and that pymupdf imports."
    )
