"""The language model: one pass over rows from any number of sequences, reading or writing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlm_demo.backends.checkpoints.unmerged import Unmerged, base_of
from vlm_demo.backends.local.caches import shared_length
from vlm_demo.backends.local.engine.kernels import Kernels, Product, attend
from vlm_demo.backends.local.engine.key_values import CacheShape, KeyValues
from vlm_demo.backends.local.machine.devices import discard

_LEAST_SHARED_TOKENS = 64
_PROJECTIONS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each (rows, 1, head size)


class Attending(Protocol):
    rows: int

    def attend(self, layer: int, queries: Tensor, keys_and_values: Tensor) -> Tensor:
        """Store the rows' (rows, 2 × key heads, size), and give (rows, heads × size)."""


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


@dataclass(frozen=True, eq=False)
class Chunk:
    """The next tokens of one sequence."""

    cache: KeyValues
    embeddings: Tensor  # (rows, width)
    positions: Tensor  # (1, rows), or (axes, 1, rows) where a position has several parts
    additions: Tensor | None = None  # (first layers, rows, width), added after those layers
    scored: bool = True  # whether the token after the last row is wanted

    @property
    def is_step(self) -> bool:
        return self.scored and len(self.embeddings) == 1


class Decoder(ABC):
    """Takes the layers out of the model as it converts them, so that no weight is held twice."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        text = model.get_decoder()
        size = text.layers[0].self_attn.head_dim
        heads = text.config.num_key_value_heads
        self.shape = CacheShape(len(text.layers), heads, size, dtype, model.device)
        self._table = text.embed_tokens.weight
        self._rotary = text.rotary_emb

    def embed(self, token_ids: list[int]) -> Tensor:
        return self._table[torch.tensor(token_ids, device=self.shape.device)].to(self.shape.dtype)

    def inputs(self, chunks: Sequence[Chunk]) -> tuple[Tensor, Rotation]:
        hidden = torch.cat([chunk.embeddings for chunk in chunks])
        positions = torch.cat([chunk.positions for chunk in chunks], -1).to(hidden.device)
        cos, sin = (each[0, :, None] for each in self._rotary(hidden, positions))
        first, second = sin.chunk(2, -1)
        return hidden, (cos, torch.cat([-first, second], -1))

    @abstractmethod
    def forward(self, chunks: Sequence[Chunk]) -> list[Tensor | None]:
        """Each scored chunk's logits. Writes past the end of each cache, without extending it."""


class EagerDecoder(Decoder):
    """In torch, on any device, in the model's own dtype."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        super().__init__(model, model.dtype)
        text, head = model.get_decoder(), model.lm_head
        self._norm = _Norm(text.norm)
        self._layers = [_Layer(text.layers.pop(0), kernels) for _ in range(self.shape.layers)]
        self._head = _fused(kernels, head, tied=head.weight.data_ptr() == self._table.data_ptr())
        model.lm_head = None

    def forward(self, chunks: Sequence[Chunk]) -> list[Tensor | None]:
        groups = _grouped(chunks)
        spans = [_span(group) for group in groups]
        ordered = [chunk for group in groups for chunk in group]
        ends = list(accumulate(len(chunk.embeddings) for chunk in ordered))
        additions = [
            (slice(end - len(chunk.embeddings), end), chunk.additions)
            for chunk, end in zip(ordered, ends, strict=True)
            if chunk.additions is not None
        ]
        hidden = self.layers(*self.inputs(ordered), spans, additions)
        for span in spans:
            span.finish()
        last = {chunk: end - 1 for chunk, end in zip(ordered, ends, strict=True) if chunk.scored}
        logits = self.logits(hidden[list(last.values())]).float().cpu() if last else ()
        by_chunk = dict(zip(last, logits, strict=True))
        return [by_chunk.get(chunk) for chunk in chunks]

    def layers(
        self,
        hidden: Tensor,
        rotation: Rotation,
        spans: Sequence[Attending],
        additions: Sequence[tuple[slice, Tensor]] = (),
    ) -> Tensor:
        for index, layer in enumerate(self._layers):
            hidden = layer.forward(hidden, rotation, spans, index)
            for rows, by_layer in additions:
                if index < len(by_layer):
                    hidden[rows] += by_layer[index]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))


def missing_part(model: Any) -> str:
    """What keeps a decoder from being built at all. Whether it would be right is for the probe."""
    for layer in getattr(model.get_decoder(), "layers", [model]):
        parts = dict(layer.named_modules())
        for name in _PROJECTIONS:
            if name not in parts or type(base_of(parts[name])) is not nn.Linear:
                return f"{type(parts.get(name, layer)).__name__} layers"
    return ""


def _grouped(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    groups: list[list[Chunk]] = []
    for chunk in chunks:
        alike = (g for g in groups if g[0].is_step and worth_sharing(g[0].cache, chunk.cache))
        if chunk.is_step and (group := next(alike, None)):
            group.append(chunk)
        else:
            groups.append([chunk])
    return groups


def _span(group: list[Chunk]) -> Span:
    if len(group) > 1:
        return SharedSpan([chunk.cache for chunk in group])
    return Span(group[0].cache, len(group[0].cache), len(group[0].embeddings))


class _Norm:
    def __init__(self, module: Any) -> None:
        self._weight, self._epsilon = module.weight, module.variance_epsilon

    def __call__(self, rows: Tensor) -> Tensor:
        return functional.rms_norm(rows, self._weight.shape, self._weight, self._epsilon)


class _Layer:
    def __init__(self, layer: Any, kernels: Kernels) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._head_size = attention.head_dim
        self._query_heads = len(attention.q_proj.weight) // self._head_size
        self._key_heads = len(attention.k_proj.weight) // self._head_size
        self._before_attention = _Norm(layer.input_layernorm)
        self._before_mlp = _Norm(layer.post_attention_layernorm)
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            self._head_norms = _Norm(attention.q_norm), _Norm(attention.k_norm)
        self._into_heads = _fused(kernels, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out_of_heads = _fused(kernels, attention.o_proj)
        self._gate_and_up = _fused(kernels, mlp.gate_proj, mlp.up_proj)
        self._down = _fused(kernels, mlp.down_proj)
        self._activation = mlp.act_fn.forward

    def forward(
        self, hidden: Tensor, rotation: Rotation, spans: Sequence[Attending], index: int
    ) -> Tensor:
        heads = self._into_heads(self._before_attention(hidden))
        heads = heads.view(len(hidden), -1, self._head_size)  # queries, then keys, then values
        queries, keys_and_values = heads.tensor_split([self._query_heads], 1)
        if self._head_norms:
            keys = keys_and_values[:, : self._key_heads]
            queries.copy_(self._head_norms[0](queries))
            keys.copy_(self._head_norms[1](keys))
        turned, (cos, sin) = heads[:, : -self._key_heads], rotation
        swapped = turned.roll(self._head_size // 2, -1)
        turned.mul_(cos).addcmul_(swapped, sin)
        sizes = [span.rows for span in spans]
        parts = zip(spans, queries.split(sizes), keys_and_values.split(sizes), strict=True)
        mixed = [span.attend(index, own_queries, new) for span, own_queries, new in parts]
        hidden = self._out_of_heads(mixed[0] if len(mixed) == 1 else torch.cat(mixed)).add_(hidden)
        gate, up = self._gate_and_up(self._before_mlp(hidden)).chunk(2, -1)
        return self._down(self._activation(gate).mul_(up)).add_(hidden)


def _fused(kernels: Kernels, *parts: Any, tied: bool = False) -> Product:
    """One product that gives several projections of the same input, side by side."""
    bases = [base_of(part) for part in parts]
    weight = bases[0].weight if tied else torch.cat([base.weight for base in bases])
    bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
    for base in () if tied else bases:
        discard(base.weight)
    product = kernels.text_product(weight, bias, shared=tied)
    ends = accumulate(len(base.weight) for base in bases)
    loras = [
        (part.lora, slice(end - len(part.weight), end))
        for part, end in zip(parts, ends, strict=True)
        if isinstance(part, Unmerged)
    ]

    def with_loras(rows: Tensor) -> Tensor:
        output = product(rows)
        for lora, own in loras:
            output[:, own] = lora.forward(rows, output[:, own])
        return output

    return with_loras if loras else product
