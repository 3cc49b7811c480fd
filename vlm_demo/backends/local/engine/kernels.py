"""Every choice of torch kernel. Each private operator is tried once, and has a public stand-in."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlm_demo.backends.local.engine.rounding import ZERO, hadamard, rounded_rows, rounded_weight
from vlm_demo.backends.local.machine.devices import cpu_bfloat16_features
from vlm_demo.backends.local.machine.hardware import Hardware

Product = Callable[[Tensor], Tensor]  # (..., inputs) -> (..., outputs)
_Then = tuple[str, list[float], str]  # what oneDNN does to a product before it stores it

_NOTHING: _Then = "none", [], ""
_GELU: _Then = "gelu", [], "tanh"
_SIGMOID: _Then = "sigmoid", [], ""

_FOLDED_ROWS = 16  # with more, repeating the mask costs more than it saves
_BLOCK_VALUES = 1 << 21  # of scores at a time, to stay in the CPU's cache
_SHIFT = 70  # of attention's scores; e⁻⁸⁷ is the least that a float holds
_SIGMOID_IS_EXP = 2**-10  # up to here, closer than bfloat16 can tell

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
    int8_vision: torch.dtype | None = None  # in which its rows are rounded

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
    features = cpu_bfloat16_features() if fast_bfloat16 else set()
    amx = "amx_bf16" in features
    working = dtype if fast_bfloat16 else torch.float32
    # With AMX, rounding the rows takes as long as their 8-bit product saves.
    # Without AVX, oneDNN may take a reference kernel, which is a thousand times slower.
    rounds = may_round and not amx and "AVX" in torch.backends.cpu.get_cpu_capability()
    rounds = rounds and _works(lambda w, b: Int8Linear(*rounded_weight(w), b, working), dtype)
    return Kernels(
        packed_text=packs,
        # In float32 these two are slower than torch's own on the many rows of a picture.
        packed_vision=packs and fast_bfloat16,
        # Its sigmoid must see scores before they are rounded, which we know only of x86's kernel.
        blocked_vision_attention=packs and "avx512_bf16" in features and not amx,
        int8_vision=working if rounds else None,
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
        self._then = _GELU if then_gelu else _NOTHING
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, rows: Tensor) -> Tensor:
        return self._multiply(rows, self.weight, self.bias, *self._then)


class Int8Linear(nn.Module):
    """Takes a weight from `rounded_weight`.

    `then_gelu` is for rows that a norm has made alike. They share a scale, so that the product's
    own kernel can finish the work.
    """

    def __init__(
        self,
        values: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        working: torch.dtype,
        then_gelu: bool = False,
    ) -> None:
        super().__init__()
        packed = torch.ops.onednn.qlinear_prepack(values, None)
        self._weight = packed, scales.clone(), torch.zeros(len(scales), dtype=torch.long)
        self._bias = torch.zeros(len(scales)) if bias is None else bias.detach().float().clone()
        matrix = hadamard(values.shape[1])
        self._mix, self._run = PackedLinear(matrix.T.contiguous().to(working), None), len(matrix)
        self._working, self._then_gelu = working, then_gelu

    def forward(self, rows: Tensor) -> Tensor:
        mixed = self._mix(rows.to(self._working).reshape(-1, self._run))
        whole, scales = rounded_rows(mixed.view(-1, rows.shape[-1]), alike=self._then_gelu)
        if self._then_gelu:
            output = self._multiply(whole, scales.item(), self._bias, _GELU)
        else:
            sums = self._multiply(whole, 1.0, None, _NOTHING)
            output = torch.addcmul(self._bias.to(sums.dtype), sums, scales, out=sums)
        return output.to(rows.dtype).unflatten(0, rows.shape[:-1])

    def _multiply(self, whole: Tensor, scale: float, bias: Tensor | None, then: _Then) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            whole, scale, ZERO, *self._weight, bias, 1.0, 0, self._working, *then
        )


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
    A softmax would take as long as both products. The first product's kernel can apply a sigmoid
    instead, which far below zero is the exponential; a shift of the scores changes no softmax.
    """
    heads, length, _ = queries.shape
    rows = max(64, _BLOCK_VALUES // length)
    # Each query's scores now average zero, so its largest cannot be shifted out of range.
    keys = ((keys - keys.mean(1, keepdim=True)) * scale).contiguous()
    queries, values = queries.contiguous(), values.contiguous()
    shift, multiply = keys.new_full((length,), -_SHIFT), torch.ops.mkldnn._linear_pointwise.default
    mixed = queries.new_empty(length, heads, values.shape[-1])
    for head, row in product(range(heads), range(0, length, rows)):
        some = queries[head, row : row + rows]
        weights = multiply(some, keys[head], shift, *_SIGMOID)
        sums = weights.sum(1, keepdim=True)
        if sums.max() > _SIGMOID_IS_EXP:  # a score too high for the shift
            weights, sums = (some @ keys[head].T).softmax(1), torch.ones_like(sums)
        torch.div(weights @ values[head], sums, out=mixed[row : row + rows, head])
    return mixed
