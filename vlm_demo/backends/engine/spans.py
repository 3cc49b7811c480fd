"""Which rows of a pass attend together, and to which keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm_demo.backends.engine.kernels import attend
from vlm_demo.backends.engine.keyvalues import KeyValues, shared_length

_LEAST_SHARED_TOKENS = 64


class Span:
    """New rows on one cache, with every layer's view of it made up front."""

    def __init__(self, cache: KeyValues, past: int, rows: int) -> None:
        cache.reserve(past + rows)
        self._block = block = cache.block[:, :, :, : past + rows]
        self.rows = rows
        self._new = block[:, :, :, past:].flatten(1, 2).transpose(1, 2).unbind()
        self._keys, self._values = block[:, :1].unbind(), block[:, 1:].unbind()
        self._mask: Tensor | None = None
        if rows > 1:
            self._mask = block.new_full((rows, past + rows), -torch.inf).triu_(past + 1)

    def attend(self, layer: int, queries: Tensor, keys_and_values: Tensor) -> Tensor:
        self._new[layer].copy_(keys_and_values)
        return attend(queries, self._keys[layer], self._values[layer], self._mask)

    def finish(self) -> None:
        """Called after the last layer."""


class SharedSpan(Span):
    """One new row each for sequences that start alike, which read the common part only once.

    The others' own tokens are copied into the spare room of the first one's cache, and a mask
    shows each row only its own.
    """

    def __init__(self, caches: Sequence[KeyValues]) -> None:
        host = caches[0]
        shared = [shared_length(host.marks, cache.marks) for cache in caches]
        past = len(host) + sum(map(len, caches)) - sum(shared)
        for cache in caches:
            cache.reserve(len(cache) + 1)
        super().__init__(host, past, len(caches))
        self._caches = caches
        self._mask = host.block.new_full((self.rows, past + self.rows), -torch.inf)
        start = len(host)
        for row, (cache, common) in enumerate(zip(caches, shared, strict=True)):
            own = slice(start, start + len(cache) - common)
            self._block[:, :, :, own] = cache.block[:, :, :, common : len(cache)]
            self._mask[row, :common] = self._mask[row, own] = self._mask[row, past + row] = 0
            start = own.stop

    def finish(self) -> None:
        new = self._block[:, :, :, -self.rows :].clone()
        for row, cache in enumerate(self._caches):
            cache.block[:, :, :, len(cache)] = new[:, :, :, row]


def worth_sharing(host: KeyValues, other: KeyValues) -> bool:
    """The other's own tokens are copied at every step, so they must be the smaller part."""
    shared = shared_length(host.marks, other.marks)
    return shared >= max(_LEAST_SHARED_TOKENS, 2 * (len(other) - shared))
