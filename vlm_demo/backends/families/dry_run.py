"""Runs a processor on pictures that have a size and no pixels, to learn what it makes of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from vlm_demo.backends.contract import Size


def dry_run(
    process: Callable[[list[Any]], Any], views: Sequence[tuple[Size, int]]
) -> tuple[Any, list[Size]]:
    """What `process` makes of so many frames of each size, and each size that it scaled to."""
    try:
        with _Watcher() as watcher:
            empty = [
                torch.empty(count, 3, height, width, dtype=torch.uint8, device="meta")
                for (width, height), count in views
            ]
            return process(empty), watcher.sizes
    except Exception:  # a few processors look at the pixels, which takes ten times as long
        with _Watcher() as watcher:
            blank = [[Image.new("RGB", size)] * count for size, count in views]
            return process(blank), watcher.sizes


def largest(sizes: Sequence[Size], unscaled: Size) -> Size:
    """The others are thumbnails."""
    return max(sizes, key=math.prod, default=unscaled)


class _Watcher(TorchFunctionMode):
    """Sees the calls to torch of this thread alone."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[Size] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cpu and args[0].is_meta and args[0].is_floating_point():
            # LLaVA's processors turn their pixels into an array only to read its shape.
            return torch.zeros(()).expand(args[0].shape)
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.interpolate:
            self.sizes.append((result.shape[-1], result.shape[-2]))
        return result
