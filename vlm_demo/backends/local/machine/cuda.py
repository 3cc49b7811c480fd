"""What torch and transformers need to be told before a model runs well on CUDA."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vlm_demo.backends.local.machine.hardware import Hardware, flash_attention_obstacle

_UNGROUPED = "vlm_demo_ungrouped"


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
    AttentionInterface.register(_UNGROUPED, _ungrouped_attention)
    AttentionMaskInterface.register(_UNGROUPED, sdpa_mask)  # or masks would be dropped
    model.get_decoder().config._attn_implementation = _UNGROUPED


def _ungrouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
) -> tuple[Tensor, None]:
    key, value = (repeat_kv(each, query.shape[1] // key.shape[1]) for each in (key, value))
    without_groups: Any = SimpleNamespace(is_causal=module.is_causal)
    return sdpa_attention_forward(without_groups, query, key, value, *mask, **options)
