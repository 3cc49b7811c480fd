"""One sequence's keys and values, as both decoders lay them out in memory."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlm_demo.backends.local.caches import Prefix

_GROWTH_TOKENS = 256
_CACHE_LINE = 64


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

    def empty(self, tokens: int, *batch: int) -> torch.Tensor:
        size = (self.layers, 2, *batch, self.heads, tokens, self.head_size)
        if self.device.type != "cpu":
            return torch.empty(size, dtype=self.dtype, device=self.device)
        # numpy asks for huge pages and torch does not, so its memory fills several times sooner.
        memory = np.empty(math.prod(size) * self.dtype.itemsize + _CACHE_LINE, np.uint8)
        aligned = torch.from_numpy(memory)[-memory.ctypes.data % _CACHE_LINE :]
        return aligned[: len(memory) - _CACHE_LINE].view(self.dtype).view(size)


class KeyValues(Prefix):
    """In one block of memory, with room for more tokens than it holds."""

    def __init__(self, shape: CacheShape, capacity: int = 0) -> None:
        self.shape = shape
        self.marks = []
        self.block = shape.empty(capacity)
        self.batch: Tensor | None = None  # a larger block that this one is part of

    @property
    def nbytes(self) -> int:
        return self.block.nbytes

    @property
    def token_bytes(self) -> int:
        return self.shape.token_bytes

    def head(self, tokens: int, room: int = 0) -> "KeyValues":
        copy = KeyValues(self.shape, capacity_for(room) if room else tokens)
        copy.block[:, :, :, :tokens] = self.block[:, :, :, :tokens]
        copy.marks = self.marks[:tokens]
        return copy

    def reserve(self, tokens: int) -> None:
        if tokens > self.block.shape[3]:
            self.move_to(self.shape.empty(capacity_for(tokens)))

    def move_to(self, block: Tensor, batch: Tensor | None = None) -> None:
        block[:, :, :, : len(self)] = self.block[:, :, :, : len(self)]
        self.block, self.batch = block, batch

    def alone(self) -> "KeyValues":
        """For keeping, where it must not hold its batch's memory."""
        return self if self.batch is None else self.head(len(self), len(self))


def capacity_for(tokens: int) -> int:
    """Always with some to spare, so that an answer seldom has to move its cache."""
    return math.ceil(tokens / _GROWTH_TOKENS + 0.5) * _GROWTH_TOKENS
