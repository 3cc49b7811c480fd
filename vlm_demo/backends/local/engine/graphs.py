"""Decoding through CUDA graphs, which launch a whole step's kernels in one call.

A graph repeats its kernels on the very same memory, so a step must have fixed shapes and addresses.
The running sequences' caches are mirrored side by side in one buffer, the batch and the length are
rounded up to a few sizes, and a mask hides the padding. Each size is captured when first needed.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from vlm_demo.backends.local.engine.decoder import Chunk, EagerDecoder
from vlm_demo.core.errors import first_line

Bucket = tuple[int, int]  # rows, length
Replay = Callable[..., Tensor]

_SHORTEST = 256
_log = logging.getLogger(__name__)
_capturing = threading.Lock()  # torch allows one capture at a time in a process


class Graphs:
    """Stands in for the decoder, and leaves it the prompts and any batch that does not fit."""

    def __init__(self, decoder: EagerDecoder, buffer_bytes: int) -> None:
        self._decoder = decoder
        self._buffer = decoder.shape.empty(buffer_bytes // decoder.shape.token_bytes).flatten()
        self._replays: dict[Bucket, Replay | None] = {}  # None where the capture failed
        self._mirrored: list[tuple[Bucket, weakref.ref, int]] = []  # each row's cache and length
        self._stream = torch.cuda.Stream(decoder.shape.device)
        self._pool = torch.cuda.graph_pool_handle()  # they never overlap, so they share scratch

    def forward(self, chunks: Sequence[Chunk]) -> list[Tensor | None]:
        steps = [chunk for chunk in chunks if chunk.is_step and chunk.additions is None]
        logits: dict[Chunk, Tensor | None] = {}
        if steps and (rows := self._step(steps)) is not None:
            logits.update(zip(steps, rows, strict=True))
        if rest := [chunk for chunk in chunks if chunk not in logits]:
            logits.update(zip(rest, self._decoder.forward(rest), strict=True))
        return [logits[chunk] for chunk in chunks]

    def _step(self, steps: list[Chunk]) -> Tensor | None:
        lengths = [len(step.cache) for step in steps]
        rows, length = bucket = _rounded(len(steps)), _rounded(max(_SHORTEST, max(lengths) + 1))
        shape = self._decoder.shape
        size = rows * length * shape.token_bytes // shape.dtype.itemsize
        if size > len(self._buffer) or self._replays.get(bucket, True) is None:
            return None
        mirror = self._buffer[:size].view(rows, shape.layers, 2, shape.heads, length, -1)
        self._refresh(mirror, bucket, steps)
        padding = rows - len(steps)
        # The rotation is made out here, since some rotary embeddings read a value on the host.
        hidden, rotation = self._decoder.inputs(steps + steps[:1] * padding)
        inputs = hidden, *rotation, torch.tensor(lengths + [0] * padding, device=shape.device)
        if bucket not in self._replays:
            self._replays[bucket] = self._capture(mirror, inputs)
        if (replay := self._replays[bucket]) is None:
            return None
        logits = replay(*inputs)
        for row, (step, end) in enumerate(zip(steps, lengths, strict=True)):
            step.cache.reserve(end + 1)
            step.cache.block[:, :, :, end] = mirror[row, :, :, :, end]
            self._mirrored.append((bucket, weakref.ref(step.cache), end + 1))
        return logits[: len(steps)].float().cpu()

    def _refresh(self, mirror: Tensor, bucket: Bucket, steps: list[Chunk]) -> None:
        """Copy in each cache that the last step did not leave in its row."""
        mirrored, self._mirrored = self._mirrored, []
        for row, step in enumerate(steps):
            end = len(step.cache)
            if mirrored[row : row + 1] != [(bucket, weakref.ref(step.cache), end)]:
                mirror[row, :, :, :, :end] = step.cache.block[:, :, :, :end]
                mirror[row, :, :, :, end:] = 0  # no mask stops a NaN that was left here

    def _capture(self, mirror: Tensor, inputs: Sequence[Tensor]) -> Replay | None:
        hidden, cos, sin, lengths = buffers = [each.clone() for each in inputs]
        decoder, graph = self._decoder, torch.cuda.CUDAGraph()

        def step() -> Tensor:
            span = _PaddedSpan(mirror, lengths)
            return decoder.logits(decoder.layers(hidden, (cos, sin), [span]))

        try:
            with _capturing, torch.cuda.device(decoder.shape.device):
                self._stream.wait_stream(torch.cuda.current_stream())
                # This also restores the stream after a failed capture, which `graph` does not.
                with torch.cuda.stream(self._stream):
                    step()  # first uses load kernels and allocate workspaces, which no graph may
                    # "thread_local" lets other models' threads go on using the GPU.
                    with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                        logits = step()
        except RuntimeError as error:
            _log.warning("Decoding without a CUDA graph, which is slower: %s", first_line(error))
            return None

        def replay(*given: Tensor) -> Tensor:
            for buffer, values in zip(buffers, given, strict=True):
                buffer.copy_(values)
            graph.replay()
            return logits

        return replay


class _PaddedSpan:
    """One new row for each sequence in the mirror. All that changes between steps is in tensors."""

    def __init__(self, mirror: Tensor, lengths: Tensor) -> None:
        self._mirror = mirror  # (rows, layers, 2, key heads, length, size)
        self.rows, length = len(mirror), mirror.shape[4]
        self._ends = lengths.view(-1, 1, 1, 1, 1)
        unused = torch.arange(length, device=mirror.device) > lengths.view(-1, 1, 1, 1)
        self._mask = mirror.new_zeros(unused.shape).masked_fill_(unused, -torch.inf)

    def attend(self, layer: int, queries: Tensor, keys_and_values: Tensor) -> Tensor:
        block = self._mirror[:, layer]
        new = keys_and_values.unflatten(1, (2, -1, 1))
        block.scatter_(3, self._ends.expand_as(new), new)
        # Heads that share keys become rows of one head, so the cache is read only once.
        folded = queries.unflatten(1, (block.shape[2], -1))
        keys, values = block.unbind(1)
        mixed = functional.scaled_dot_product_attention(folded, keys, values, self._mask)
        return mixed.reshape(self.rows, -1)


def _rounded(count: int) -> int:
    """Up to the next of 1, 2, 3, 4, 6, 8, 12, 16…, so that at most a third is padding."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power
