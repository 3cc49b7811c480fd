"""The keys and values of one run of tokens, in one block of memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

# A token's id or, for a placeholder, the key of its picture. The first comes with its owner.
Mark = int | bytes | tuple[str, int | bytes]

_GROWTH_TOKENS = 256


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads * self.head_size * self.dtype.itemsize

    def empty(self, tokens: int) -> torch.Tensor:
        size = (self.layers, 2, self.heads, tokens, self.head_size)
        return torch.empty(size, dtype=self.dtype, device=self.device)


class KeyValues:
    def __init__(self, shape: CacheShape, capacity: int = 0) -> None:
        self.shape = shape
        self.marks: list[Mark] = []  # of the tokens that it holds
        self.block = shape.empty(capacity)

    def __len__(self) -> int:
        return len(self.marks)

    @property
    def nbytes(self) -> int:
        return self.block.nbytes

    def head(self, tokens: int, capacity: int) -> "KeyValues":
        """A copy of the first tokens."""
        copy = KeyValues(self.shape, capacity)
        copy.block[:, :, :, :tokens] = self.block[:, :, :, :tokens]
        copy.marks = self.marks[:tokens]
        return copy

    def reserve(self, tokens: int) -> None:
        if tokens > self.block.shape[3]:
            self.block = self.head(len(self), capacity_for(tokens)).block


def capacity_for(tokens: int) -> int:
    """Always with some to spare, so that an answer seldom has to move its cache."""
    return math.ceil(tokens / _GROWTH_TOKENS + 0.5) * _GROWTH_TOKENS


def shared_length(one: Sequence[Mark], other: Sequence[Mark]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
