"""Every choice of torch kernel. Each private operator is tried once, and has a public stand-in."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlm_demo.backends.local.engine.rounding import ZERO, rounded_rows, rounded_weight
from vlm_demo.backends.local.machine.devices import cpu_bfloat16_features
from vlm_demo.backends.local.machine.hardware import Hardware

Product = Callable[[Tensor], Tensor]  # (..., inputs) -> (..., outputs)

_FOLDED_ROWS = 16  # with more, repeating the mask costs more than it saves
_BLOCK_VALUES = 1 << 21  # of scores at a time, to stay in the CPU's cache

# oneDNN compiles a kernel of about 0.5 MB for each shape of product, and prompts come in every
# length. It would keep 1,024, and torch as many again for each model's thread, even once the model
# is unloaded. A step uses a handful. Both read these at their first product.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "32")


@dataclass(frozen=True)
class Kernels:
    packed_text: bool = False  # oneDNN's own weight layout, which it would otherwise make each call
    packed_vision: bool = False
    blocked_vision_attention: bool = False
    int8_vision: bool = False

    def text_product(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> Product:
        """`shared` weights stay in use elsewhere, so packing them would keep two copies."""
        if self.packed_text and not shared:
            return PackedLinear(weight, bias).forward
        return lambda rows: functional.linear(rows, weight, bias)


def choose_kernels(hardware: Hardware, dtype: torch.dtype, may_round: bool = False) -> Kernels:
    if hardware.is_gpu:
        return Kernels()
    fast_bfloat16 = hardware.native_bfloat16 and dtype == torch.bfloat16
    packs = (fast_bfloat16 or dtype == torch.float32) and _works(PackedLinear, dtype)
    # Beside native bfloat16, rounding the rows takes as long as their 8-bit product saves.
    # Without AVX, oneDNN may take a reference kernel, which is a thousand times slower.
    rounds = may_round and not fast_bfloat16 and "AVX" in torch.backends.cpu.get_cpu_capability()
    return Kernels(
        packed_text=packs,
        # In float32 these two are slower than torch's own on the many rows of a picture.
        packed_vision=packs and fast_bfloat16,
        blocked_vision_attention=fast_bfloat16 and "amx_bf16" not in cpu_bfloat16_features(),
        int8_vision=rounds and _works(lambda w, b: Int8Linear(*rounded_weight(w), b), dtype),
    )


def _works(build: Callable[[Tensor, Tensor], Product], dtype: torch.dtype) -> bool:
    values = torch.linspace(-1, 1, 64 * 64).view(64, 64).to(dtype)
    try:
        found = build(values, values[0])(values[:2])
        return torch.allclose(found, functional.linear(values[:2], values, values[0]), 0.05, 0.2)
    except (AttributeError, RuntimeError, TypeError):  # gone, not built, or its arguments changed
        return False


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, then_gelu: bool = False) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 256)
        self.bias = None if bias is None else bias.detach().clone()
        self._then: tuple[Any, ...] = ("gelu", [], "tanh") if then_gelu else ("none", [], "")
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, rows: Tensor) -> Tensor:
        return self._multiply(rows, self.weight, self.bias, *self._then)


class Int8Linear(nn.Module):
    """Takes a weight from `rounded_weight`."""

    def __init__(self, values: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        packed = torch.ops.onednn.qlinear_prepack(values, None)
        self._weight = packed, scales.clone(), torch.zeros(len(scales), dtype=torch.long)
        self._bias = torch.zeros(len(scales)) if bias is None else bias.detach().float().clone()

    def forward(self, rows: Tensor) -> Tensor:
        whole, scales = rounded_rows(rows.flatten(0, -2))
        sums = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, ZERO, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        output = torch.addcmul(self._bias, sums, scales, out=sums)
        return output.to(rows.dtype).unflatten(0, rows.shape[:-1])


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """(rows, heads, size) on (1, key heads, length, size), giving (rows, heads × size)."""
    rows, _, size = queries.shape
    key_heads = keys.shape[1]
    grouped = queries.view(rows, key_heads, -1, size)
    group = grouped.shape[2]
    if rows <= _FOLDED_ROWS:
        # Heads that share keys become rows of one head, so the cache is read only once.
        folded = grouped.transpose(0, 1).reshape(1, key_heads, -1, size)
        mask = None if mask is None else mask.repeat_interleave(group, 0)
        mixed = functional.scaled_dot_product_attention(folded, keys, values, mask)
        return mixed.view(key_heads, rows, group, size).transpose(0, 1).reshape(rows, -1)
    # With key heads as the batch: CUDA's lean kernel takes a mask, but not `enable_gqa`.
    keys, values = (t.transpose(0, 1).expand(-1, group, -1, -1) for t in (keys, values))
    mixed = functional.scaled_dot_product_attention(grouped.permute(1, 2, 0, 3), keys, values, mask)
    return mixed.permute(2, 0, 1, 3).reshape(rows, -1)


def attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Unmasked attention on (heads, length, size), giving (length, heads, size).

    Without AMX, SDPA does not use the CPU's bfloat16 instructions, but a matrix product does.
    """
    heads, length, _ = queries.shape
    group = max(2, _BLOCK_VALUES // length**2)
    rows = max(64, _BLOCK_VALUES // (group * length))
    # Or each product would copy its own operands, the keys by a slow transposition.
    queries, keys, values = (queries * scale).contiguous(), keys.contiguous(), values.contiguous()
    mixed = queries.new_empty(length, heads, values.shape[-1])
    for head in range(0, heads, group):
        some = slice(head, head + group)
        for row in range(0, length, rows):
            scores = torch.bmm(queries[some, row : row + rows], keys[some].mT)
            block = torch.bmm(scores.softmax(-1), values[some])
            mixed[row : row + rows, some] = block.transpose(0, 1)
    return mixed
