"""A LoRA that runs beside its layer, in float32, so that no rounding of the weights can lose it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Factors = tuple[Tensor, Tensor]  # (rank, inputs) and (outputs, rank)


class LowRank(nn.Module):
    """Makes a layer's output into `gain * output + up @ down @ rows + bias`."""

    def __init__(self, factors: Factors, gain: Tensor | None, bias: Tensor | None) -> None:
        super().__init__()
        self.down, self.up = (nn.Buffer(factor) for factor in factors)
        self.gain = None if gain is None else nn.Buffer(gain)
        self.bias = None if bias is None else nn.Buffer(bias)

    def forward(self, rows: Tensor, output: Tensor) -> Tensor:
        narrow = functional.linear(rows.to(self.down), self.down)
        scaled = output if self.gain is None else output * self.gain
        return (functional.linear(narrow, self.up, self.bias) + scaled).to(output.dtype)


class Unmerged(nn.Module):
    def __init__(self, base: nn.Module, lora: LowRank) -> None:
        super().__init__()
        self.base: Any = base
        self.lora = lora

    @property
    def weight(self) -> Tensor:
        """transformers asks layers for their dtype and device through this."""
        return self.base.weight

    def forward(self, rows: Tensor) -> Tensor:
        return self.lora(rows, self.base(rows))


def base_of(layer: nn.Module) -> Any:
    return layer.base if isinstance(layer, Unmerged) else layer


def factors_of(wrapped: Any) -> Factors:
    """Of one of peft's linear layers, as they are now."""
    down, up = wrapped.lora_A["default"].weight, wrapped.lora_B["default"].weight
    return down.clone(), up * wrapped.scaling["default"]


def beside(layer: Any, merged: Any, start: Factors) -> Unmerged:
    """Computes what `merged`, peft's float32 copy of the layer, does.

    `start` is the LoRA before training, which PiSSA and OLoRA take out of the weights.
    """
    down, up = factors_of(merged)
    if start[1].any():
        down, up = torch.cat([down, start[0]]), torch.cat([up, -start[1]], 1)
    gain = None
    if "default" in merged.lora_magnitude_vector:  # DoRA sets the length of each row
        lengths = torch.addmm(layer.weight.float(), up, down).norm(dim=1)
        gain = merged.lora_magnitude_vector["default"].weight / lengths
        up = up * gain[:, None]
    bias = None
    if layer.bias is not None:
        bias = merged.bias - (layer.bias if gain is None else layer.bias * gain)
    return Unmerged(layer, LowRank((down, up), gain, bias))
