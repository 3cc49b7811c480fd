"""How much of the device's memory is in use."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from vlm_demo.backends.local.machine.hardware import Hardware

_SAMPLE_S = 0.02


def held(hardware: Hardware) -> int:
    """On CUDA, what other programs cannot have. Elsewhere, the bytes of every live tensor."""
    gc.collect()
    if hardware.gpus:
        return sum(torch.cuda.memory_reserved(gpu.index) for gpu in hardware.gpus)
    return sum(found.nbytes for found in gc.get_objects() if issubclass(type(found), torch.Tensor))


@contextmanager
def watching_peak(hardware: Hardware) -> Iterator[Callable[[], int]]:
    """Gives the peak so far: of tensors on CUDA, and of the whole process elsewhere."""
    if hardware.gpus:
        for gpu in hardware.gpus:
            torch.cuda.reset_peak_memory_stats(gpu.index)
        yield lambda: sum(torch.cuda.max_memory_allocated(gpu.index) for gpu in hardware.gpus)
        return
    process, ended = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not ended.wait(_SAMPLE_S):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, name="peak memory", daemon=True).start()
    try:
        yield lambda: max(samples)
    finally:
        ended.set()
