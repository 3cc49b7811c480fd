"""Every choice of kernel. Each private operator is tried once, and has a public stand-in."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vlm_demo.backends.checkpoints.loading import layers_in
from vlm_demo.backends.families.base import Features
from vlm_demo.backends.local.machine.devices import discard

Product = Callable[[Tensor], Tensor]  # (..., inputs) -> (..., outputs)

_INT8_DIRECT_ROWS = 12  # with more, it is quicker to widen the weights and multiply as usual
_INT8_ALIGNMENT = 32  # the int8 kernel reads whole vectors, and does not check for a remainder
_FOLDED_ROWS = 16  # with more, repeating the mask costs more than it saves
_BLOCK_VALUES = 1 << 21  # of scores or widened weights at a time, to stay in the CPU's cache

# oneDNN compiles a kernel of about 0.5 MB for each shape of product, and prompts come in every
# length. It would keep 1,024, and torch as many again for each model's thread, even once the model
# is unloaded. A step uses a handful. Both read these at their first product.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "32")

_BLOCKED = "vlm_demo_blocked"


@dataclass(frozen=True)
class Kernels:
    packed_text: bool = False  # oneDNN's own weight layout, which it would otherwise make each call
    packed_vision: bool = False
    blocked_vision_attention: bool = False
    int8: bool = False
    direct_int8: bool = False

    def text_product(self, weight: Tensor, bias: Tensor | None, shared: bool = False) -> Product:
        """`shared` weights stay in use elsewhere, so packing them would keep two copies."""
        if self.int8:
            return Int8Linear(weight, bias, self.direct_int8)
        if self.packed_text and not shared:
            return PackedLinear(weight, bias).forward
        return lambda rows: functional.linear(rows, weight, bias)


def choose_kernels(device: str, dtype: torch.dtype, native_bfloat16: bool, int8: bool) -> Kernels:
    if device != "cpu":
        return Kernels()
    fast_bfloat16 = native_bfloat16 and dtype == torch.bfloat16
    packs = (fast_bfloat16 or dtype == torch.float32) and _works(PackedLinear, dtype)
    return Kernels(
        packed_text=packs,
        # In float32 these two are slower than torch's own on the many rows of a picture.
        packed_vision=packs and fast_bfloat16,
        blocked_vision_attention=fast_bfloat16,
        int8=int8,
        direct_int8=int8 and _works(partial(Int8Linear, direct=True), dtype),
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


class Int8Linear:
    """Rounds only the weights, with a scale for each output. Rows never affect one another."""

    def __init__(self, weight: Tensor, bias: Tensor | None, direct: bool) -> None:
        self._block = max(1, _BLOCK_VALUES // weight.shape[1])
        self._values = torch.empty_like(weight, dtype=torch.int8)
        self._scales = (weight.abs().amax(1).float() / 127).clamp(min=1e-20).bfloat16()
        for source, values, scales in self._blocks(weight, self._values, self._scales):
            values.copy_((source.float() / scales[:, None]).round_().clamp_(-127, 127))
        self._bias = bias
        self._direct = direct and weight.shape[1] % _INT8_ALIGNMENT == 0

    def __call__(self, rows: Tensor) -> Tensor:
        if self._direct and len(rows) <= _INT8_DIRECT_ROWS:
            # The kernel is vectorised only for bfloat16, which it widens without special hardware.
            narrow = rows.bfloat16().contiguous()
            result = torch._weight_int8pack_mm(narrow, self._values, self._scales).to(rows.dtype)
        else:
            parts = [
                functional.linear(rows, values.to(rows.dtype)).mul_(scales)
                for values, scales in self._blocks(self._values, self._scales)
            ]
            result = torch.cat(parts, -1)
        return result if self._bias is None else result.add_(self._bias)

    def _blocks(self, *tensors: Tensor) -> Any:
        return zip(*(tensor.split(self._block) for tensor in tensors), strict=True)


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

    SDPA does not use the CPU's bfloat16 instructions, but a matrix product does.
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


class Encoding(greenlet):
    """One view on its way through the tower. It pauses before each layer, on the same thread."""

    def __init__(self, encode: Callable[[], Features]) -> None:
        super().__init__(encode)

    def advance(self) -> Features | None:
        """Run to the next pause; the last call gives the features."""
        return self.switch()

    def abandon(self) -> None:
        """Unwind it now: the collector cannot free what a paused call refers to."""
        self.throw()


def prepare_tower(model: Any, kernels: Kernels) -> None:
    tower = model.get_encoder(modality="image")
    for layer in layers_in(tower):
        layer.register_forward_pre_hook(_pause)
        if kernels.packed_vision:
            _pack(layer)
    if kernels.blocked_vision_attention:
        AttentionInterface.register(_BLOCKED, _blocked_attention)
        AttentionMaskInterface.register(_BLOCKED, sdpa_mask)  # or masks would be dropped
        tower.config._attn_implementation = _BLOCKED


def _pause(*_: object) -> None:
    reading = getcurrent()
    if isinstance(reading, Encoding) and reading.parent is not None:
        reading.parent.switch(None)


def _pack(module: Any) -> None:
    takes_gelu = type(getattr(module, "activation_fn", None)) is GELUTanh
    for name, child in list(module.named_children()):
        if type(child) is not nn.Linear:
            _pack(child)
            continue
        then_gelu = takes_gelu and name == "fc1"
        setattr(module, name, PackedLinear(child.weight, child.bias, then_gelu))
        discard(child.weight)
        if then_gelu:
            module.activation_fn = nn.Identity()


def _blocked_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or query.shape != key.shape:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    tiles = [attend_in_blocks(q, k, v, scale) for q, k, v in zip(query, key, value, strict=True)]
    return torch.stack(tiles), None
