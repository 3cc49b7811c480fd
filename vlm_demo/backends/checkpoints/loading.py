"""Turns a downloaded checkpoint into a model on its device, and gives the memory back."""

import gc
import logging
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    LlamaConfig,
    modeling_utils,
)
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from vlm_demo.backends import IMPORTING
from vlm_demo.backends.checkpoints import layout, seeded
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import FLASH, SDPA, Choice, sdpa_because
from vlm_demo.backends.local.machine.placement import Placement
from vlm_demo.backends.original_llava import mapping as original_llava
from vlm_demo.backends.progress import POLL_S, Abandoned, Progress
from vlm_demo.core.errors import ModelError, UnusableModelError, VlmDemoError, first_line
from vlm_demo.core.memory import return_freed_memory

# from_pretrained patches torch and transformers for the whole process while it runs.
_ONE_AT_A_TIME = threading.Lock()
_META_KERNELS = "torch._meta_registrations"  # which a command starts without
_BITSANDBYTES_SHARE = 0.9  # of `max_memory`, which is all that its quantisers will fill
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|alloc_failed"
    r"|failed to allocate memory|bad[_ ]alloc"  # onnxruntime
    r"|invalid buffer size"  # MPS, for one tensor that is too large
    # On a MIG slice and in some containers, torch fails to gather the facts for its message.
    r"|nvml_success == (r internal assert|.*cudacachingallocator)",
    re.IGNORECASE,
)
# Rounding a vision tower changes what the model reads, so only the language layers are rounded.
_KEPT = r".*(visual|vision|projector|connector|aligner|merger|resampler)\w*"


@dataclass(frozen=True)
class LoadPlan:
    placement: Placement
    dtype: str
    attention: Choice
    trust_remote_code: bool = False
    quantize: str = "none"
    adapter: Snapshot | None = None
    merge: bool = True  # whether the adapter may go into the weights: not if they are rounded later


@dataclass(frozen=True)
class Loaded:
    model: Any
    device: str
    attention: Choice
    notes: tuple[str, ...] = ()


def load_model(folder: Path, plan: LoadPlan, progress: Progress) -> Loaded:
    name = progress.name
    progress.report(f"Loading {name}")
    with _explaining(name, plan), _sole_loader(progress):
        if plan.placement.device.startswith("cuda"):
            devices.prepare_devices(plan.placement.weights, getattr(torch, plan.dtype))
        model, report, attention = _read(folder, name, plan)
    notes = _checked_tensors(name, report)
    if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()) and _is_spread(plan):
        raise _does_not_fit(name, plan)
    if plan.dtype == "float16":
        _clamp_vision_layers(model)
    if plan.adapter:
        with _explaining(f"The adapter of {name}", plan):
            with IMPORTING:
                from vlm_demo.backends.checkpoints.merging import apply_adapter

            with _sole_loader(progress):
                notes += apply_adapter(model, plan.adapter, progress, plan.merge)
    return Loaded(model, plan.placement.device, attention, notes)


def release_memory() -> None:
    """Hand what is no longer referenced back to the device or the system."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    return_freed_memory()


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    by_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return by_type or bool(_OUT_OF_MEMORY.search(str(error)))


def _clamp_vision_layers(model: Any) -> None:
    """Qwen2.5-VL-3B's last one overflows float16, and the norm after it makes that NaN."""
    most = torch.finfo(torch.float16).max

    def clamp(_layer: Any, _arguments: Any, output: Any) -> Any:
        return output.clamp(-most, most) if torch.is_tensor(output) else output

    for layer in layers_in(model.get_encoder(modality="image")):
        layer.register_forward_hook(clamp)


def layers_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    stacks = [each for each in module.modules() if isinstance(each, torch.nn.ModuleList)]
    return [layer for stack in stacks for layer in stack]


def _read(folder: Path, name: str, plan: LoadPlan) -> tuple[Any, dict[str, Any], Choice]:
    """The model, transformers' report on its tensors, and the best attention that it has."""
    config_folder = layout.config_folder(folder, plan.adapter.folder if plan.adapter else None)
    read: Callable[..., Any] = partial(AutoModelForImageTextToText.from_pretrained, folder)
    if layout.is_original(layout.read_json(config_folder / layout.CONFIG)):
        read = partial(original_llava.from_pretrained, folder, name, plan.adapter)
    elif layout.weight_files(folder) == [layout.SEEDED]:
        read = partial(seeded.from_pretrained, folder)
    attention = plan.attention
    while True:
        try:
            model, report = read(
                dtype=getattr(torch, plan.dtype),
                attn_implementation=attention.value,
                trust_remote_code=plan.trust_remote_code,
                use_kernels=False,  # they are code fetched from the Hub
                local_files_only=True,
                ignore_mismatched_sizes=True,  # so that they are reported, and refused by name
                output_loading_info=True,
                **device_arguments(folder, plan),
                **quantize_arguments(plan.quantize, plan.dtype),
            )
            return model, report, attention
        except NotImplementedError:  # perhaps an operation that only Python knows the shapes of
            if _META_KERNELS in sys.modules:
                raise
            import_module(_META_KERNELS)
        except (ImportError, ValueError) as error:
            if attention.value == FLASH:
                attention = sdpa_because(f"transformers cannot use it ({first_line(error)})")
            elif attention.value == SDPA and "scaled_dot_product_attention" in str(error):
                attention = Choice("eager")
            else:
                raise


def device_arguments(folder: Path, plan: LoadPlan) -> dict[str, Any]:
    """transformers keeps margins of its own, for which the placement has already allowed."""
    if not _is_spread(plan):
        return {"device_map": {"": plan.placement.device}}
    limits = {int(name.removeprefix("cuda:")): n for name, n in plan.placement.weights.items()}
    # On the first GPU it leaves room to fetch the largest layer from disk, where none may go.
    config = layout.read_json(folder / layout.CONFIG)
    text = LlamaConfig().to_dict() | config | config.get("text_config", {})  # LLaVA omits defaults
    head = text["vocab_size"] * text["hidden_size"] * getattr(torch, plan.dtype).itemsize
    limits[min(limits)] += head
    used = 1 if plan.quantize == "none" else _BITSANDBYTES_SHARE
    return {"device_map": "sequential", "max_memory": {i: int(n / used) for i, n in limits.items()}}


def _is_spread(plan: LoadPlan) -> bool:
    return len(plan.placement.weights) > 1


@contextmanager
def _sole_loader(progress: Progress) -> Iterator[None]:
    while not _ONE_AT_A_TIME.acquire(timeout=POLL_S):
        progress.check()
    hook = set_tqdm_hook(_progress_hook(progress))
    dtype_switch = modeling_utils.local_torch_dtype
    modeling_utils.local_torch_dtype = _ThreadDtype
    # transformers would load an adapter that lies beside the weights, unasked and unchecked.
    find_adapter = modeling_utils.maybe_load_adapters
    modeling_utils.maybe_load_adapters = lambda folder, *_, **__: (None, folder, {})
    try:
        yield
    finally:
        modeling_utils.maybe_load_adapters = find_adapter
        modeling_utils.local_torch_dtype = dtype_switch
        set_tqdm_hook(hook)
        _ONE_AT_A_TIME.release()


class _ThreadDtype(TorchFunctionMode):
    """Builds layers in a dtype on this thread alone.

    transformers would change torch's default dtype, and so round the pictures and positions
    of whichever other model is answering at that moment.
    """

    _FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)

    def __init__(self, dtype: torch.dtype, *_: object) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_constant = func is torch.tensor and args and type(args[0]) is float  # Gemma's scale
        if (func in self._FACTORIES or is_constant) and kwargs.get("dtype") is None:
            kwargs = {**kwargs, "dtype": self._dtype}
        return func(*args, **kwargs)


def _progress_hook(progress: Progress) -> Callable[..., Any]:
    """Turns transformers' progress bar into status reports, and a place to stop."""

    def counted(items: list[Any]) -> Iterator[Any]:
        for done, item in enumerate(items):
            progress.check()
            progress.report(f"Loading {progress.name}: {done / len(items):.0%}")
            yield item

    def hook(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and kwargs.get("desc") == "Loading weights":
            return counted(list(args[0]))
        return EmptyTqdm(*args, **kwargs)

    return hook


def _checked_tensors(name: str, report: dict[str, Any]) -> tuple[str, ...]:
    """transformers fills in faulty ones at random, and the model then talks nonsense."""
    faults = {
        "missing from its weights": sorted(report["missing_keys"]),
        "not of the shape in its config": sorted(key for key, *_ in report["mismatched_keys"]),
    }
    for fault, keys in faults.items():
        if keys:
            count = "1 tensor is" if len(keys) == 1 else f"{len(keys)} tensors are"
            raise UnusableModelError(
                f"{name} cannot run: {count} {fault}, such as {keys[0]};"
                " use a whole checkpoint saved by transformers."
            )
    if keys := sorted(report["unexpected_keys"]):
        return (f"{name} leaves {len(keys)} of its saved tensors unused, such as {keys[0]}.",)
    return ()


@contextmanager
def _explaining(name: str, plan: LoadPlan) -> Iterator[None]:
    try:
        yield
    except (VlmDemoError, Abandoned):
        raise
    except ImportError as error:
        cause = f"needs a package: {first_line(error)}; install it and retry"
        raise ModelError(f"{name} {cause}.") from error
    except Exception as error:
        if is_out_of_memory(error) or (_is_spread(plan) and "offload" in str(error)):
            raise _does_not_fit(name, plan) from error
        # torch would advise loading it in a way that runs whatever code the file holds.
        unsafe = isinstance(error, pickle.UnpicklingError)
        cause = "a weights file is not plain tensors" if unsafe else first_line(error)
        raise ModelError(
            f"{name} could not be loaded ({cause}); its files may be damaged, so fetch them again."
        ) from error


def _does_not_fit(name: str, plan: LoadPlan) -> ModelError:
    return ModelError(
        f"{name} ran out of memory while loading on {plan.placement.device}; close other"
        " programs or choose a smaller model."
    )


def quantize_arguments(quantize: str, dtype: str) -> dict[str, Any]:
    """For `from_pretrained` on CUDA, through bitsandbytes. On a CPU the engine does it itself."""
    if quantize == "none":
        return {}
    # In bfloat16 it warns about a cast at every int8 product.
    logging.getLogger("bitsandbytes.autograd").setLevel(logging.ERROR)
    config = BitsAndBytesConfig(
        load_in_8bit=quantize == "int8",
        load_in_4bit=quantize == "int4",
        llm_int8_skip_modules=["lm_head", _KEPT],
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=getattr(torch, dtype),
    )
    return {"quantization_config": config}
