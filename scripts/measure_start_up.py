"""Times `ask` on a small picture and `serve` up to its first page, with their peak memory.

    python scripts/measure_start_up.py [CHECKOUT...] [--runs 3] [--only ask|serve] [-- FLAGS...]

The checkouts take turns, each with a data folder of its own. A first run, which downloads, probes
and compiles bytecode, is not counted. FLAGS go to both commands. For Linux.
"""

import argparse
import hashlib
import http.client
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

Figures = tuple[float, float]  # seconds, and peak resident MB


def main() -> None:
    own, _, flags = "\0".join(sys.argv[1:]).partition("\0--\0")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[Path(__file__).parents[1]])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=("ask", "serve"))
    parser.add_argument("--keep", type=Path, help="keep the data folders here, to warm up once")
    options = parser.parse_args(own.split("\0") if own else [])
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (ask, serve):
            if options.only in (None, measure.__name__):
                sides = [Side(each, options.keep or Path(scratch)) for each in options.checkouts]
                compare(measure, sides, options.runs, flags.split("\0") if flags else [])


class Side:
    def __init__(self, checkout: Path, scratch: Path) -> None:
        self.checkout = checkout.resolve()
        self.data = scratch.resolve() / hashlib.sha256(bytes(self.checkout)).hexdigest()[:8]
        self.data.mkdir(parents=True, exist_ok=True)
        self.log = self.data / "log.txt"

    def start(self, *arguments: str) -> subprocess.Popen:
        env = os.environ | {"PYTHONPATH": str(self.checkout), "VLM_DEMO_DATA_DIR": str(self.data)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-m", "vlm_demo", *arguments]
        with self.log.open("w") as log:
            return subprocess.Popen(command, cwd=self.checkout, env=env, stdout=log, stderr=log)


def compare(measure, sides: list[Side], runs: int, flags: list[str]) -> None:
    for side in sides:
        if not (warm := side.data / f"{measure.__name__}.warm").exists():
            measure(side, flags)
            warm.touch()
    rounds = [[measure(side, flags) for side in sides] for _ in range(runs)]
    for side, figures in zip(sides, zip(*rounds, strict=True), strict=False):
        seconds, megabytes = zip(*figures, strict=True)
        print(
            f"{measure.__name__:5} {statistics.median(seconds):5.2f} s"
            f" ({min(seconds):.2f} to {max(seconds):.2f}) {max(megabytes):5.0f} MB  {side.checkout}"
        )


def ask(side: Side, flags: list[str]) -> Figures:
    """Until the process has ended."""
    picture = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(picture).ellipse((100, 60, 220, 180), "red")
    picture.save(path := side.data / "circle.png")
    began = time.perf_counter()
    process = side.start("ask", str(path), "-q", "What colour is the circle?", *flags)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(side.log.read_text())
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def serve(side: Side, flags: list[str]) -> Figures:
    """Until the page has been fetched whole."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    began = time.perf_counter()
    process = side.start("serve", "--port", str(port), *flags)
    try:
        while not has_page(port):
            if process.poll() is not None:
                sys.exit(side.log.read_text())
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        status = Path(f"/proc/{process.pid}/status").read_text()
        return seconds, int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    finally:
        process.terminate()
        process.wait()


def has_page(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", "/")
        response = connection.getresponse()
        return response.status == 200 and b"chat-input" in response.read()
    except OSError:
        return False
    finally:
        connection.close()


if __name__ == "__main__":
    main()
