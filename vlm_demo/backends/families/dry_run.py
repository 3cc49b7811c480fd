"""Runs a processor on pictures that have a size and no pixels, to learn what it makes of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from vlm_demo.backends.contract import Size
from vlm_demo.media.geometry import fit_within


class DryRun(NamedTuple):
    outputs: Mapping[str, Any]
    sizes: list[Size]  # to which the processor scaled anything

    def scaled(self, given: Size, frames: int) -> Size:
        """The size in which the model gets the run's one view. Smaller ones are thumbnails."""
        values = (each for each in self.outputs.values() if torch.is_tensor(each))
        pixels = sum(each.numel() for each in values if each.is_floating_point()) // (3 * frames)
        if not self.sizes:  # it needed no scaling, or was scaled outside torch
            return fit_within(given, pixels or None)
        largest = max(self.sizes, key=math.prod)
        # Tiles that hold the picture as it is leave only its thumbnail to be scaled.
        is_thumbnail = math.prod(largest) < math.prod(given) <= pixels - math.prod(largest)
        return given if is_thumbnail and len(set(self.sizes)) == 1 else largest


def dry_run(process: Callable[[list[Any]], Any], views: Sequence[tuple[Size, int]]) -> DryRun:
    """`process` is given so many frames of each size."""
    try:
        with _Watcher() as watcher:
            empty = [
                torch.empty(count, 3, height, width, dtype=torch.uint8, device="meta")
                for (width, height), count in views
            ]
            return DryRun(process(empty), watcher.sizes)
    except Exception:  # a few processors look at the pixels, which takes longer
        with _Watcher() as watcher:
            # Frames differ all over, or a processor that drops what repeats would count too few.
            plain = [
                [Image.new("RGB", size, ("black", "white")[n % 2]) for n in range(count)]
                for size, count in views
            ]
            return DryRun(process(plain), watcher.sizes)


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
