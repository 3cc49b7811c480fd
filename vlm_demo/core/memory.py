"""Handing freed memory back to the system."""

import ctypes
import sys
from contextlib import suppress


def return_freed_memory() -> None:
    if sys.platform == "linux":
        with suppress(AttributeError):  # only glibc has it, and only glibc hoards
            ctypes.CDLL(None).malloc_trim(0)
