"""A server in its own process, and what it holds when it is at rest."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from scripts.load.orders import MODELS, TOKENS
from tests.support.api import wait_until
from tests.support.miniatures import miniature
from tests.support.server import ROOT, serving
from vlm_demo.backends.local.machine.hardware import GB
from vlm_demo.backends.local.machine.placement import Footprint

CACHE_MB = 8
_MOST_PDF_READERS = 4
_PIPES_TO_A_READER = 2
# Where a thread of AnyIO's pool or of asyncio's waits for work. Both pools have a fixed limit.
_SPARE = (["run", "get", "wait"], ["_bootstrap_inner", "run", "_worker"])


@dataclass(frozen=True)
class Holdings:
    """Pools grow with the busiest moment, so their idle members are counted apart."""

    threads: Counter[str]
    descriptors: int
    children: int
    spare_threads: int
    pdf_readers: int
    memory_mb: float

    @property
    def counts(self) -> dict[str, int]:
        return {
            "threads": self.threads.total(),
            "file descriptors": self.descriptors,
            "child processes": self.children,
        }


class Server:
    def __init__(self, folder: Path, url: str, process: subprocess.Popen) -> None:
        self.name = folder.name
        self.url = url
        self._folder = folder
        self._process = process
        self._watched = psutil.Process(process.pid)

    @property
    def log(self) -> str:
        return (self._folder / "server.log").read_text()

    def threads(self) -> list[dict]:
        listing = self._folder / "threads.json"
        listing.unlink(missing_ok=True)
        self._process.send_signal(signal.SIGUSR1)
        wait_until(listing.exists, 60)
        return json.loads(listing.read_text())

    def holdings(self) -> Holdings:
        known = {thread["id"]: thread for thread in self.threads()}
        found = [known.get(t.id, {"name": "native", "stack": []}) for t in self._watched.threads()]
        working = [thread["name"] for thread in found if thread["stack"][-3:] not in _SPARE]
        children = self._watched.children(recursive=True)
        readers = min(sum(map(_reads_pdfs, children)), _MOST_PDF_READERS)
        return Holdings(
            threads=Counter(working),
            descriptors=self._watched.num_fds() - _PIPES_TO_A_READER * readers,
            children=len(children) - readers,
            spare_threads=len(found) - len(working),
            pdf_readers=readers,
            memory_mb=self._watched.memory_info().rss / 1e6,
        )

    def at_rest(self, seconds: float = 60) -> tuple[Holdings, bool]:
        """Waits for a second of little work and no change. False if none came."""
        deadline, before = time.monotonic() + seconds, self.holdings()
        while time.monotonic() < deadline:
            self._watched.cpu_percent()
            time.sleep(1)
            is_quiet, now = self._watched.cpu_percent() < 10, self.holdings()
            if is_quiet and now.counts == before.counts:
                return now, True
            before = now
        return before, False

    def terminate(self, seconds: float) -> tuple[int | None, int]:
        """The exit status, or None if it took too long, and how many children outlived it."""
        children = self._watched.children(recursive=True)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        status = self._process.returncode
        self._process.kill()
        orphans = [child for child in psutil.wait_procs(children, 1)[1] if _command(child)]
        for orphan in orphans:
            orphan.kill()
        return status, len(orphans)


def _command(process: psutil.Process) -> list[str]:
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def _reads_pdfs(process: psutil.Process) -> bool:
    return "vlm_demo.media.pdf.workers" in " ".join(_command(process))


def login(user: int) -> tuple[str, str]:
    return f"user{user}", f"password-{user}"


def room_for_all_but_one_gb() -> float:
    sizes = [(miniature(name) / "model.safetensors").stat().st_size for name in MODELS]
    each = Footprint.estimate(max(sizes) / 4, "float32").total + CACHE_MB * 1e6
    return (len(MODELS) - 1) * each / GB


@contextmanager
def start(folder: Path, users: int, **settings: object) -> Iterator[Server]:
    folder.mkdir(parents=True)
    catalog = folder / "models.toml"
    catalog.write_text("".join(f"[models.{m}]\nsource = '{miniature(m)}'\n" for m in MODELS))
    settings |= {
        "catalog": catalog,
        "model": ",".join(MODELS),
        "auth": "\n".join(":".join(login(user)) for user in range(users)),
        "device": "cpu",
        "dtype": "float32",
        "engine": "fast",
        "detail": "low",
        "max_tokens": TOKENS,
        "embedder": "none",
        "reranker": "none",
        "reader": "none",
        "save": 1,
        "debug": 1,
    }
    env = {f"VLM_DEMO_{name.upper()}": str(value) for name, value in settings.items()}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = (sys.executable, "-m", "scripts.load.watched", "serve")
    with serving(folder, command=command, env=env) as (url, process):
        yield Server(folder, url, process)
