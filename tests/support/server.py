"""The real server in a process of its own."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port(preferred=0):
    try:
        with socket.create_server(("127.0.0.1", preferred)) as listener:
            return listener.getsockname()[1]
    except OSError:
        if not preferred:
            raise
        return free_port()


def fetch(url):
    with _DIRECT.open(url, timeout=30) as response:
        return response.read()


@contextmanager
def serving(folder, *flags, command=(sys.executable, ROOT / "app.py"), env=None):
    """Yields the address and the process, once the page is up."""
    port, log = free_port(), folder / "server.log"
    arguments = [*command, "--port", port, "--data-dir", folder / ".data", *flags]
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, arguments)),
            cwd=folder,
            env={**os.environ, **(env or {})},
            stdout=output,
            stderr=output,
        )
    try:
        while "vlm-demo is at" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()
