"""The checkpoint's own vision tower, with faster layers, run a layer at a time."""

from collections.abc import Callable
from typing import Any

import torch
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vlm_demo.backends.checkpoints.loading import layers_in
from vlm_demo.backends.families.base import Features
from vlm_demo.backends.local.engine.kernels import Kernels, PackedLinear, attend_in_blocks
from vlm_demo.backends.local.machine.devices import discard

_BLOCKED = "vlm_demo_blocked"


class Reading(greenlet):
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
    if isinstance(reading, Reading) and reading.parent is not None:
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
