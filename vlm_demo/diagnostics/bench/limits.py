"""The best that a CPU could do: its measured rates, over the work that a model needs."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

_BUFFER_BYTES = 1 << 30  # far more than a CPU's caches hold
_SIDES = (512, 1024, 2048)  # of the square matrices: which is fastest depends on the caches
_TRIAL_S = 0.3
_CACHE_VALUE_BYTES = 2


@dataclass(frozen=True)
class Rates:
    bytes_per_s: float
    operations_per_s: dict[str, float]  # by dtype


@dataclass(frozen=True)
class Counts:
    operations: int  # up to the first token
    weight_bytes: int  # that a step reads, at 8 bits
    token_bytes: int  # of keys and values, at 16 bits


def best_possible(rates: Rates, counts: Counts, context: int, users: int) -> dict[str, float]:
    """By the names of the sides' samples. `context` is an answer's mean length, with its prompt."""

    def rate(users: int) -> float:
        step_bytes = counts.weight_bytes + users * context * counts.token_bytes
        return users * rates.bytes_per_s / step_bytes

    first = counts.operations / max(rates.operations_per_s.values())
    return {"first": first, "rate": rate(1), "together": rate(users), "batch": rate(users)}


def measure_rates() -> Rates:
    import torch

    buffer = torch.ones(_BUFFER_BYTES // 4).view(-1, 4096)
    reading_s = min(_fastest_s(buffer.sum), _fastest_s(partial(torch.mv, buffer, buffer[0])))
    products = {}
    for dtype in ("float32", "bfloat16", "int8"):
        multiply = torch._int_mm if dtype == "int8" else torch.mm
        best = 0.0
        for side in _SIDES:
            if best and 2 * side**3 / best > _TRIAL_S:  # a dtype that this CPU only emulates
                break
            left, right = (torch.randn(2, side, side) * 20).to(getattr(torch, dtype))
            best = max(best, 2 * side**3 / _fastest_s(partial(multiply, left, right.T)))
        products[dtype] = best
    return Rates(_BUFFER_BYTES / reading_s, products)


def _fastest_s(work: Callable[[], object]) -> float:
    seconds: list[float] = []
    while sum(seconds) < _TRIAL_S or len(seconds) < 2:
        started_at = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started_at)
    return min(seconds)


def count_work(model: Any, inputs: Any) -> Counts:
    """Follows one forward pass, whose linear layers and attention are counted instead of run."""
    import torch
    from torch.nn import functional

    operations = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if call is functional.linear:
                rows, weight = args[:2]
                operations.append(2 * rows.numel() * len(weight))
                return rows.new_zeros(*rows.shape[:-1], len(weight))
            if call is functional.scaled_dot_product_attention:
                queries, keys = args[:2]
                products = 1 if kwargs.get("is_causal") else 2  # a causal mask spares half
                operations.append(products * 2 * queries.numel() * keys.shape[-2])
                return torch.zeros_like(queries)
            return call(*args, **kwargs)

    with Counting():
        cache = model(**inputs, use_cache=True, logits_to_keep=1).past_key_values
    text = (*model.get_decoder().modules(), model.get_output_embeddings())
    weights = sum(each.weight.numel() for each in text if isinstance(each, torch.nn.Linear))
    values = sum(2 * math.prod(layer.keys[0, :, 0].shape) for layer in cache.layers)
    return Counts(sum(operations), weights, values * _CACHE_VALUE_BYTES)
