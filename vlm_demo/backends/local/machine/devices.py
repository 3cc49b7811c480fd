"""Asks torch and the system for the facts that `hardware.py` decides on, and sets devices up."""

import ctypes
import importlib
import importlib.util
import mmap
import os
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn import functional

from vlm_demo.backends.local.machine.hardware import (
    FLASH,
    SDPA,
    Choice,
    Gpu,
    Hardware,
    Machine,
    choose_hardware,
    flash_attention_obstacle,
    free_cpu_memory,
    sdpa_because,
    usable_bfloat16,
)
from vlm_demo.core import cgroups
from vlm_demo.core.errors import InputError, first_line

_UNGROUPED = "vlm_demo_ungrouped"


def detect_hardware(device: str) -> Hardware:
    quota = cgroups.cpu_quota()
    if quota is not None and quota < torch.get_num_threads():
        # torch counts the host's cores, and threads beyond the quota stall one another.
        torch.set_num_threads(quota)
    _private_bytes_at_start()
    gpus, problem = ((), "") if device in ("cpu", "mps") else _find_gpus(device)
    has_mps = torch.backends.mps.is_available()
    mps_bfloat16 = has_mps and torch.backends.mps.is_macos_or_newer(14, 0)
    return choose_hardware(Machine(gpus, problem, has_mps, mps_bfloat16, _cpu_bfloat16()), device)


def choose_attention(hardware: Hardware, dtype: str) -> Choice:
    if importlib.util.find_spec("flash_attn") is None:
        return Choice(SDPA)
    if obstacle := flash_attention_obstacle(hardware, dtype):
        return sdpa_because(obstacle)
    try:
        importlib.import_module("flash_attn")
    except Exception as error:  # a build for another torch or CUDA can raise anything
        return sdpa_because(f"it cannot be imported ({first_line(error)})")
    return Choice(FLASH)


def require_bitsandbytes(quantize: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(
            f"--quantize {quantize} on CUDA needs bitsandbytes; install vlm-demo[bitsandbytes]."
        )


def measure_capacity(hardware: Hardware) -> dict[str, int]:
    """For each device, the bytes that would be free if this process held no model."""
    if hardware.device == "cuda":
        return {
            f"cuda:{i}": torch.cuda.mem_get_info(i)[0] + torch.cuda.memory_reserved(i)
            for i in (gpu.index for gpu in hardware.gpus)
        }
    if hardware.device == "mps":
        shared_with_system = psutil.virtual_memory().available + torch.mps.driver_allocated_memory()
        # macOS compresses and swaps other programs to make way, so "available" is too modest.
        limit = torch.mps.recommended_max_memory()
        return {"mps": min(limit, max(shared_with_system, limit * 3 // 4))}
    return {"cpu": free_cpu_memory() + max(0, _private_bytes() - _private_bytes_at_start())}


def _private_bytes() -> int:
    """Leaves out mapped files, which the system already counts as available."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


@cache
def _private_bytes_at_start() -> int:
    return _private_bytes()


def _cpu_bfloat16() -> bool:
    return bool(cpu_bfloat16_features()) and torch.backends.mkldnn.is_available()  # its kernels


def cpu_bfloat16_features() -> set[str]:
    return usable_bfloat16(name for name, has in torch.cpu.get_capabilities().items() if has)


def _find_gpus(device: str) -> tuple[tuple[Gpu, ...], str]:
    # torch reports a failed start, such as an old driver's, only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                return _working_gpus(device)
        except Exception as error:
            return (), first_line(error)
    complaints = [str(w.message) for w in caught if "cuda" in str(w.message).lower()]
    if complaints:
        return (), first_line(Warning(complaints[0].partition(" (Triggered internally")[0]))
    return (), _why_cuda_is_off() if _has_nvidia_card() else ""


def _working_gpus(device: str) -> tuple[tuple[Gpu, ...], str]:
    count, wanted = torch.cuda.device_count(), device.partition(":")[2]
    # Trying a GPU takes some of its memory, so leave alone those that were not asked for.
    indexes = [int(wanted)] if wanted and int(wanted) < count else range(count)
    gpus, problem = [], ""
    for index in indexes:
        try:
            card = torch.cuda.get_device_properties(index)
            torch.ones(1, device=f"cuda:{index}").item()  # fails if the build lacks its kernels
        except Exception as error:
            problem = f"cuda:{index} failed with {first_line(error)}"
        else:
            gpus.append(Gpu(index, card.name, card.total_memory, (card.major, card.minor)))
    return tuple(gpus), problem


def _has_nvidia_card() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or shutil.which("nvidia-smi") is not None


def _why_cuda_is_off() -> str:
    if not torch.backends.cuda.is_built():
        return "this build of torch is for CPUs only; install a CUDA build from pytorch.org"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it"
    try:
        torch.cuda.init()
    except Exception as error:
        return first_line(error)
    return "torch finds no device; check the driver with nvidia-smi"


def prepare_devices(devices: Iterable[str], dtype: torch.dtype) -> None:
    """Call it on the model's own thread, before loading. The switches hold for the process."""
    # Preferred on an H100, cuDNN makes and keeps a plan for each length, so one for every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if dtype == torch.float32:
        torch.backends.cudnn.allow_tf32 = False  # on by default, with half the precision
    for device in devices:
        # A thread's first products allocate workspaces for good. Later, these could come out of
        # the one block that holds all the weights, which could then never be handed back.
        square = torch.ones(16, 16, dtype=dtype, device=device)
        functional.linear(square @ square, square, square[0])


def lacks_grouped_attention(hardware: Hardware, dtype: str) -> bool:
    """Before torch 2.14, only the flash kernel lets heads share keys in linear memory."""
    return hardware.device == "cuda" and bool(
        flash_attention_obstacle(hardware, dtype)
        or not torch.backends.cuda.is_flash_attention_available()  # as on Windows
    )


def ungroup_attention(model: Any) -> None:
    """Give each head its own copy of the keys, which the memory-efficient kernel takes."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_UNGROUPED, _ungrouped_attention)
    AttentionMaskInterface.register(_UNGROUPED, sdpa_mask)  # or masks would be dropped
    model.get_decoder().config._attn_implementation = _UNGROUPED


@contextmanager
def portable_attention(model: Any) -> Iterator[None]:
    """For a while, attention that takes any dtype, in memory that is linear in the prompt."""
    configs = [each.config for each in model.modules() if hasattr(each, "config_class")]
    before = [(config, config._attn_implementation) for config in configs]  # outermost first
    for config, attention in before:
        config._attn_implementation = SDPA if attention == FLASH else attention
    if model.device.type == "cuda" and model.get_decoder().config._attn_implementation == SDPA:
        ungroup_attention(model)
    try:
        yield
    finally:
        for config, attention in before:
            config._attn_implementation = attention


def _ungrouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

    key, value = (repeat_kv(each, query.shape[1] // key.shape[1]) for each in (key, value))
    without_groups: Any = SimpleNamespace(is_causal=module.is_causal)
    return sdpa_attention_forward(without_groups, query, key, value, *mask, **options)


def discard(tensor: Tensor) -> None:
    """Give back the memory of a weight that a converted copy replaces. Its values are then lost.

    Dropping the tensor is not enough: a checkpoint's file is mapped as a whole, and every page
    that has been read stays resident for as long as any other weight is in use.
    """
    if sys.platform != "linux" or not (tensor.is_cpu and tensor.is_contiguous()):
        return
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    pages = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE
    if pages > 0:
        size = ctypes.c_size_t(pages * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
