"""Readies a vision tower: it pauses between layers, and gets the device's quickest kernels."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vlm_demo.backends.checkpoints.loading import layers_in
from vlm_demo.backends.families.base import Family, Features
from vlm_demo.backends.local.conversions import Conversions
from vlm_demo.backends.local.engine.kernels import (
    Int8Linear,
    Kernels,
    PackedLinear,
    attend_in_blocks,
)
from vlm_demo.backends.local.engine.rounding import rounded_weight
from vlm_demo.backends.local.machine.devices import discard

_BLOCKED = "vlm_demo_blocked"
_LEAST_BLOCKED = 256  # patches; with fewer, a call for each head costs more than it saves
_WEIGHTS = "tower.safetensors"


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


def prepare_tower(
    model: Any, family: Family, kernels: Kernels, conversions: Conversions | None = None
) -> None:
    """Without `conversions`, nothing is rounded."""
    tower = model.get_encoder(modality="image")
    for layer in layers_in(tower):
        layer.register_forward_pre_hook(_pause)
        layer.register_forward_pre_hook(_contiguous)
    if family.tiled and model.device.type == "cpu":
        tower.forward = partial(_tile_by_tile, tower.forward)
    if kernels.int8_vision and conversions:
        # Beside packed bfloat16, a square product would gain more error than speed.
        linears = [
            (parent, name, linear)
            for parent, name, linear in _linears(tower)
            if not kernels.packed_vision or linear.in_features != linear.out_features
        ]
        _round(linears, conversions, kernels.int8_vision)
    if kernels.packed_vision:
        for parent, name, linear in list(_linears(tower)):
            _replace(parent, name, partial(PackedLinear, linear.weight, linear.bias))
    if kernels.blocked_vision_attention:
        AttentionInterface.register(_BLOCKED, _blocked_attention)
        AttentionMaskInterface.register(_BLOCKED, sdpa_mask)  # or masks would be dropped
        tower.config._attn_implementation = _BLOCKED


def _pause(*_: object) -> None:
    reading = getcurrent()
    if isinstance(reading, Encoding) and reading.parent is not None:
        reading.parent.switch(None)


def _contiguous(_layer: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Patches leave their convolution transposed, and every sum would stay so, and slow."""
    return tuple(each.contiguous() if torch.is_tensor(each) else each for each in given)


def _tile_by_tile(forward: Callable[..., Any], *tiles: Tensor, **options: Any) -> Any:
    """One tile fits the CPU's cache. Its twins, such as blank margins and padding, are not read."""
    options |= dict(zip(["pixel_values"], tiles, strict=False))
    batched = {name: each.split(1) for name, each in options.items() if torch.is_tensor(each)}
    read: list[tuple[tuple[Tensor, ...], Any]] = []
    for tile in zip(*batched.values(), strict=True):
        twins = (output for other, output in read if all(map(torch.equal, tile, other)))
        own = dict(zip(batched, tile, strict=True))
        read.append((tile, next(twins, None) or forward(**options | own)))
    return _joined([output for _, output in read])


def _joined(outputs: Sequence[Any]) -> Any:
    if torch.is_tensor(first := outputs[0]):
        return torch.cat(list(outputs))
    if first is None:  # a layer's output that is not wanted
        return None
    if isinstance(first, tuple):
        return tuple(map(_joined, zip(*outputs, strict=True)))
    return type(first)(**{name: _joined([each[name] for each in outputs]) for name in first})


def _linears(tower: Any) -> Iterator[tuple[Any, str, nn.Linear]]:
    """Each with its parent, and its name there."""
    for parent in (module for layer in layers_in(tower) for module in layer.modules()):
        children = parent.named_children()
        yield from ((parent, name, child) for name, child in children if type(child) is nn.Linear)


def _replace(parent: Any, name: str, build: Callable[[bool], nn.Module]) -> None:
    """`build` is told whether to take over the GELU that follows."""
    linear = getattr(parent, name)
    then_gelu = name == "fc1" and type(getattr(parent, "activation_fn", None)) is GELUTanh
    setattr(parent, name, build(then_gelu))
    discard(linear.weight)
    if then_gelu:
        parent.activation_fn = nn.Identity()


def _round(
    linears: list[tuple[Any, str, nn.Linear]], conversions: Conversions, working: torch.dtype
) -> None:
    def write(folder: Path) -> None:
        parts = {}
        for n, (*_, linear) in enumerate(conversions.counted(linears, "picture encoder")):
            parts[f"values{n}"], parts[f"scales{n}"] = rounded_weight(linear.weight)
            discard(linear.weight)
        try:
            save_file(parts, folder / _WEIGHTS)
        except SafetensorError as error:  # or the probe would remember a full disk as our fault
            raise OSError(error) from error

    part = f"tower-{len(linears)}"  # CPUs that share a data folder may round different layers
    parts = conversions.load(part, write, lambda folder: load_file(folder / _WEIGHTS))
    for n, (parent, name, linear) in enumerate(linears):
        weight = parts[f"values{n}"], parts[f"scales{n}"]
        _replace(parent, name, partial(Int8Linear, *weight, linear.bias, working))


def _blocked_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or query.shape != key.shape or key.shape[2] < _LEAST_BLOCKED:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    tiles = [attend_in_blocks(q, k, v, scale) for q, k, v in zip(query, key, value, strict=True)]
    return torch.stack(tiles), None
