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


def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and each row's scale as a column."""
    matrix = hadamard(rows.shape[1])
    mixed = (rows.float().reshape(-1, len(matrix)) @ matrix).view(rows.shape)
    largest = torch.maximum(mixed.amax(1, keepdim=True), -mixed.amin(1, keepdim=True))
    scales = largest.clamp_(min=1e-20) / LARGEST
    return mixed.mul_(1 / scales).round_().to(torch.int8), scales


def rounded_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(outputs, inputs) and (outputs,), made in parts so that no float32 copy of it is held."""
    parts = weight.detach().split(max(1, _VALUES_AT_ONCE // weight.shape[1]))
    values, scales = map(torch.cat, zip(*map(rounded, parts), strict=True))
    return values, scales.flatten()
