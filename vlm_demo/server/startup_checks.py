"""The port and the data folder. Both fail now, not after the seconds that importing torch takes."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.media.disk import cause_of


def check_address(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise VlmDemoError(f"Port {port} is in use: choose another with --port.") from error
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error


@contextmanager
def claim_data_folder(folder: Path) -> Iterator[None]:
    """Two servers would delete each other's files. The system frees the lock after a kill."""
    lock = FileLock(folder / "server.lock")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "uploads").mkdir(mode=0o700, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise VlmDemoError(
            f"The data folder {folder} is in use by another vlm-demo server:"
            " stop that one, or choose another folder with --data-dir."
        ) from error
    except OSError as error:
        raise InputError(f"{folder} cannot be the data folder: {cause_of(error)}.") from error
    try:
        yield
    finally:
        lock.release()
