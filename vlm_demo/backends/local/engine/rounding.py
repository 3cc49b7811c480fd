"""Products in 8 bits, on both sides.

A few of a layer's inputs are far larger than the rest, and one scale for a row would round the rest
away. So inputs and weights both go through the same small Hadamard matrix first. It is orthogonal,
so their product stays, and it spreads each outlier over its neighbours (as in QuaRot).
"""

import math
import random
from functools import cache

import torch
from torch import Tensor

LARGEST = 127
ZERO = 128  # of inputs, which CPUs multiply quickly only as unsigned bytes

_MIXED = 64  # neighbours; more would cost more than they gain
_VALUES_AT_ONCE = 1 << 22


@cache
def hadamard(inputs: int) -> Tensor:
    """For each run of neighbours, in a layer with so many inputs."""
    size, matrix, chance = math.gcd(inputs, _MIXED), torch.ones(1, 1), random.Random(0)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    # Without these, what the neighbours have in common would pile up in one of them.
    signs = torch.tensor([[chance.choice((-1.0, 1.0))] for _ in range(size)])
    return signs * matrix / math.sqrt(size)


def rounded_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes that count from `ZERO`, and each row's scale as a column."""
    mixed = _mixed(rows)
    scales = _scales(torch.maximum(mixed.amax(1, keepdim=True), -mixed.amin(1, keepdim=True)))
    shifted = torch.addcmul(torch.tensor(ZERO + 0.5), mixed, 1 / scales, out=mixed)
    return shifted.to(torch.uint8), scales


def rounded_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(outputs, inputs) and (outputs,), made in parts so that no float32 copy of it is held."""
    parts = weight.detach().split(max(1, _VALUES_AT_ONCE // weight.shape[1]))
    values, scales = map(torch.cat, zip(*map(_rounded_part, parts), strict=True))
    return values, scales.flatten()


def _rounded_part(weight: Tensor) -> tuple[Tensor, Tensor]:
    mixed = _mixed(weight)
    # Without VNNI, a CPU adds each pair of products in 16 bits, so each pair's sum must fit too.
    pairs = mixed[:, :-1:2] + mixed[:, 1::2]
    scales = _scales(torch.cat([mixed, pairs], 1).abs_().amax(1, keepdim=True))
    return mixed.div_(scales).round_().to(torch.int8), scales


def _mixed(rows: Tensor) -> Tensor:
    matrix = hadamard(rows.shape[1])
    return (rows.float().reshape(-1, len(matrix)) @ matrix).view(rows.shape)


def _scales(largest: Tensor) -> Tensor:
    return largest.clamp_(min=1e-20) / LARGEST
