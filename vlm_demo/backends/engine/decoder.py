"""The language model: one pass over rows from any number of sequences, reading or writing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vlm_demo.backends.engine.kernels import Kernels, Product, attend
from vlm_demo.backends.engine.keyvalues import CacheShape, KeyValues
from vlm_demo.backends.machine.pages import discard


@dataclass(frozen=True)
class Chunk:
    """The next tokens of one sequence."""

    cache: KeyValues
    embeddings: Tensor  # (rows, width)
    positions: Tensor  # (1, rows), or (axes, 1, rows) where a position has several parts
    additions: Tensor | None = None  # (first layers, rows, width), added after those layers
    scored: bool = True  # whether the token after the last row is wanted


class Decoder:
    """Takes the layers out of the model as it converts them, so that no weight is held twice."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        text, head = model.get_decoder(), model.lm_head
        size = text.layers[0].self_attn.head_dim
        heads = text.config.num_key_value_heads
        self.shape = CacheShape(len(text.layers), heads, size, model.dtype, model.device)
        self._table = text.embed_tokens.weight
        self._rotary = text.rotary_emb
        self._norm = _Norm(text.norm)
        self._layers = [_Layer(text.layers.pop(0), kernels) for _ in range(self.shape.layers)]
        if head.weight.data_ptr() == self._table.data_ptr():
            self._head = kernels.text_product(head.weight, head.bias, shared=True)
        else:
            self._head = _fused(kernels, head)
        model.lm_head = None

    def embed(self, token_ids: list[int]) -> Tensor:
        return self._table[torch.tensor(token_ids, device=self.shape.device)]

    def forward(self, chunks: Sequence[Chunk]) -> list[Tensor | None]:
        """Each scored chunk's logits. Writes past the end of each cache, without extending it."""
        hidden = torch.cat([chunk.embeddings for chunk in chunks])
        positions = torch.cat([chunk.positions for chunk in chunks], -1).to(hidden.device)
        rotation = _Rotation(*self._rotary(hidden, positions))
        spans: list[_Span] = []
        for chunk in chunks:
            spans.append(_Span(chunk, spans[-1].rows.stop if spans else 0))
        for index, layer in enumerate(self._layers):
            hidden = layer.forward(hidden, rotation, spans, index)
            for chunk, span in zip(chunks, spans, strict=True):
                if chunk.additions is not None and index < len(chunk.additions):
                    hidden[span.rows] += chunk.additions[index]
        ends = [s.rows.stop - 1 for chunk, s in zip(chunks, spans, strict=True) if chunk.scored]
        logits = iter(self._head(self._norm(hidden[ends])).float().cpu() if ends else ())
        return [next(logits) if chunk.scored else None for chunk in chunks]


class _Span:
    """One chunk's rows in a pass, with every layer's view of its cache made up front."""

    def __init__(self, chunk: Chunk, first_row: int) -> None:
        count, past = len(chunk.embeddings), len(chunk.cache)
        chunk.cache.reserve(past + count)
        block = chunk.cache.block[:, :, :, : past + count]
        self.rows = slice(first_row, first_row + count)
        self._new = block[:, :, :, past:].flatten(1, 2).transpose(1, 2).unbind()
        self._keys, self._values = block[:, :1].unbind(), block[:, 1:].unbind()
        self._mask = None
        if count > 1:
            self._mask = block.new_full((count, past + count), -torch.inf).triu_(past + 1)

    def attend(self, layer: int, queries: Tensor, keys_and_values: Tensor) -> Tensor:
        self._new[layer].copy_(keys_and_values[self.rows])
        return attend(queries[self.rows], self._keys[layer], self._values[layer], self._mask)


class _Rotation:
    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self._half = cos.shape[-1] // 2
        self._cos = cos[0, :, None]
        self._sin = torch.cat([-sin[0, :, None, : self._half], sin[0, :, None, self._half :]], -1)

    def apply(self, heads: Tensor) -> None:
        """In place, on (rows, heads, size)."""
        swapped = heads.roll(self._half, -1)
        heads.mul_(self._cos).addcmul_(swapped, self._sin)


class _Norm:
    def __init__(self, module: Any) -> None:
        self._weight, self._epsilon = module.weight, module.variance_epsilon

    def __call__(self, rows: Tensor) -> Tensor:
        return functional.rms_norm(rows, self._weight.shape, self._weight, self._epsilon)


class _Layer:
    def __init__(self, layer: Any, kernels: Kernels) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._head_size = attention.head_dim
        self._query_heads = attention.q_proj.out_features // self._head_size
        self._key_heads = attention.k_proj.out_features // self._head_size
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
        self, hidden: Tensor, rotation: _Rotation, spans: list[_Span], index: int
    ) -> Tensor:
        heads = self._into_heads(self._before_attention(hidden))
        heads = heads.view(len(hidden), -1, self._head_size)  # queries, then keys, then values
        queries, keys_and_values = heads.tensor_split([self._query_heads], 1)
        if self._head_norms:
            keys = keys_and_values[:, : self._key_heads]
            queries.copy_(self._head_norms[0](queries))
            keys.copy_(self._head_norms[1](keys))
        rotation.apply(heads[:, : -self._key_heads])
        mixed = [span.attend(index, queries, keys_and_values) for span in spans]
        hidden = self._out_of_heads(mixed[0] if len(mixed) == 1 else torch.cat(mixed)).add_(hidden)
        gate, up = self._gate_and_up(self._before_mlp(hidden)).chunk(2, -1)
        return self._down(self._activation(gate).mul_(up)).add_(hidden)


def _fused(kernels: Kernels, *parts: Any) -> Product:
    """One product that gives several projections of the same input, side by side."""
    weight = torch.cat([part.weight for part in parts])
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    for part in parts:
        discard(part.weight)
    return kernels.text_product(weight, bias)
