"""What this machine offers, and which of it to use. `devices.py` gathers the facts."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import psutil

from vlm_demo.core import cgroups
from vlm_demo.core.errors import InputError
from vlm_demo.core.settings import DtypeName, EngineName, QuantizeName

GB = 1_000_000_000


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    total_bytes: int
    capability: tuple[int, int]

    @property
    def is_ampere_or_later(self) -> bool:
        """Native bfloat16 and flash-attn both start with this generation."""
        return self.capability >= (8, 0)


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()  # those on which CUDA works
    cuda_problem: str = ""  # why a GPU that is present cannot be used
    has_mps: bool = False
    mps_bfloat16: bool = False
    cpu_bfloat16: bool = False


@dataclass(frozen=True)
class Hardware:
    device: Literal["cuda", "mps", "cpu"]
    native_bfloat16: bool
    gpus: tuple[Gpu, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def title(self) -> str:
        if self.device != "cuda":
            return "Apple GPU (MPS)" if self.device == "mps" else "CPU"
        cards = Counter(f"{gpu.name} ({gpu.total_bytes / GB:.0f} GB)" for gpu in self.gpus)
        return " + ".join(card if n == 1 else f"{n} × {card}" for card, n in cards.items())


@dataclass(frozen=True)
class Choice:
    """A dtype, engine or attention implementation, with what the user should know about it."""

    value: str
    notes: tuple[str, ...] = ()


SDPA = "sdpa"
FLASH = "flash_attention_2"


def choose_hardware(machine: Machine, device: str) -> Hardware:
    """CUDA, then MPS, then the CPU. A device that was asked for is never swapped for another."""
    if device.startswith("cuda") or (device == "auto" and machine.gpus):
        return _cuda(machine, device)
    if device == "mps" and not machine.has_mps:
        raise InputError("Device mps needs a Mac with Apple silicon; use --device auto or cpu.")
    use_mps = machine.has_mps and device != "cpu"
    notes: tuple[str, ...] = ()
    if machine.cuda_problem and device == "auto":
        notes = (f"A GPU is present but CUDA cannot use it: {machine.cuda_problem}.",)
    if use_mps:
        return Hardware("mps", machine.mps_bfloat16, notes=notes)
    return Hardware("cpu", machine.cpu_bfloat16, notes=notes)


def _cuda(machine: Machine, device: str) -> Hardware:
    index = device.partition(":")[2]
    gpus = tuple(gpu for gpu in machine.gpus if not index or gpu.index == int(index))
    if not gpus:
        usable = ", ".join(f"cuda:{gpu.index}" for gpu in machine.gpus)
        cause = machine.cuda_problem or ("no such GPU was found" if usable else "no GPU was found")
        raise InputError(
            f"Device {device} is not available: {cause}. Use --device {usable or 'auto or cpu'}."
        )
    left_out = machine.cuda_problem and not index
    notes = (f"A GPU is left unused: {machine.cuda_problem}.",) if left_out else ()
    return Hardware("cuda", all(gpu.is_ampere_or_later for gpu in gpus), gpus, notes)


def usable_bfloat16(features: Iterable[str]) -> set[str]:
    """The CPU's bfloat16 instructions, less those that oneDNN has been told to leave alone."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or "DEFAULT"
    allowed = {"bf16"}  # Arm's
    if re.search("DEFAULT|ALL|AMX", limit, re.IGNORECASE):
        allowed |= {"amx_bf16", "avx512_bf16"}
    elif re.search("BF16|FP16|AVX10", limit, re.IGNORECASE):
        allowed |= {"avx512_bf16"}
    return allowed.intersection(features)


def choose_dtype(hardware: Hardware, wanted: DtypeName) -> Choice:
    fallback = "float16" if hardware.is_gpu else "float32"
    best = "bfloat16" if hardware.native_bfloat16 else fallback
    if wanted == "auto":
        return Choice(best)
    if wanted in ("float32", best) or (wanted == "float16" and hardware.is_gpu):
        return Choice(wanted)
    return Choice(wanted, (f"{wanted} is slow on this {hardware.title}; {best} suits it better.",))


def choose_engine(hardware: Hardware, wanted: EngineName, quantize: QuantizeName) -> Choice:
    """The plan for any model. Refuses a quantisation that the device and engine cannot give."""
    if quantize in ("auto", "none"):
        return Choice("reference" if wanted == "reference" else "fast")
    if hardware.device == "cuda":
        note = "Using the reference engine: the fast one does not support bitsandbytes layers."
        return Choice("reference", () if wanted == "reference" else (note,))
    if hardware.device == "mps":
        raise InputError(f"--quantize {quantize} does not work on an Apple GPU; leave it out.")
    if quantize == "int4":
        raise InputError("--quantize int4 needs a CUDA GPU; on a CPU, use --quantize int8.")
    if wanted == "reference":
        raise InputError(
            "--quantize int8 on a CPU needs the fast engine; leave out --engine reference."
        )
    return Choice("fast")


def fall_back(name: str, reason: str, hardware: Hardware, quantize: QuantizeName) -> Choice:
    """`reason` says of the fast engine why it cannot serve: "does not support…"."""
    if quantize == "int8" and not hardware.is_gpu:
        raise InputError(
            f"{name} cannot use --quantize {quantize}: on a CPU that needs the fast engine, which"
            f" {reason}; leave it out."
        )
    return Choice("reference", (f"Using the reference engine: the fast one {reason}.",))


def flash_attention_obstacle(hardware: Hardware, dtype: str) -> str:
    """Why flash-attn cannot run here even if it imports; empty if it can."""
    if hardware.device != "cuda":
        return "it needs a CUDA GPU"
    if not all(gpu.is_ampere_or_later for gpu in hardware.gpus):
        return "it needs an Ampere or later GPU"
    return "it does not take float32" if dtype == "float32" else ""


def sdpa_because(obstacle: str) -> Choice:
    return Choice(SDPA, (f"Using SDPA attention: flash-attn is installed, but {obstacle}.",))


def free_cpu_memory() -> int:
    """Bytes that the system has to spare, and that a container's limit leaves us."""
    free, in_container = psutil.virtual_memory().available, cgroups.free_memory()
    return free if in_container is None else min(free, in_container)
