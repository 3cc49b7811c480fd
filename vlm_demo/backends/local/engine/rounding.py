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


def rounded_rows(mixed: Tensor, alike: bool = False) -> tuple[Tensor, Tensor]:
    """Bytes that count from `ZERO`, and each row's scale as a column, or one for rows `alike`.

    Spoils `mixed`, which has been through `hadamard`.
    """
    # Without their signs, floats are in the order of their bits, which torch compares far sooner.
    bits = torch.int16 if mixed.itemsize == 2 else torch.int32
    largest = (mixed.view(bits) & torch.iinfo(bits).max).amax(() if alike else 1, keepdim=True)
    # One short of the range, since bfloat16 may round a quotient up.
    scales = largest.view(mixed.dtype).clamp_(min=1e-20) / (LARGEST - 1)
    signed = mixed.div_(scales).round_().to(torch.int8)  # which is quicker than unsigned
    return signed.view(torch.uint8).add_(ZERO), scales


def rounded_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(outputs, inputs) and (outputs,), made in parts so that no float32 copy of it is held."""
    parts = weight.detach().split(max(1, _VALUES_AT_ONCE // weight.shape[1]))
    values, scales = map(torch.cat, zip(*map(_rounded_part, parts), strict=True))
    return values, scales.flatten()


def _rounded_part(weight: Tensor) -> tuple[Tensor, Tensor]:
    matrix = hadamard(weight.shape[1])
    mixed = (weight.float().reshape(-1, len(matrix)) @ matrix).view(weight.shape)
    # Without VNNI, a CPU adds each pair of products in 16 bits, so each pair's sum must fit too.
    pairs = mixed[:, :-1:2] + mixed[:, 1::2]
    scales = torch.cat([mixed, pairs], 1).abs_().amax(1, keepdim=True).clamp_(min=1e-20) / LARGEST
    return mixed.div_(scales).round_().to(torch.int8), scales
