"""What torch will find on this machine, where the system can tell without importing it."""

import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from vlm_demo.backends.local.machine.hardware import Hardware, usable_bfloat16
from vlm_demo.core.settings import on_zero_gpu

_GPU_DEVICES = ("nvidia*", "nvgpu", "nvhost-gpu", "kfd", "dxg")  # with Jetson's, AMD's and WSL's


def plain_cpu(device: str, root: Path = Path("/")) -> Hardware | None:
    """None if there may be more to say: of a GPU, of flash-attn, or of a device that is missing."""
    if sys.platform != "linux" or on_zero_gpu() or find_spec("flash_attn"):
        return None
    has_gpu = any(any((root / "dev").glob(pattern)) for pattern in _GPU_DEVICES)
    if device == "cpu" or (device == "auto" and not has_gpu):
        with suppress(OSError):
            flags = (root / "proc/cpuinfo").read_text().split()
            return Hardware("cpu", bool(usable_bfloat16(flags)))
    return None
