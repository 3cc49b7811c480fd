"""Plain transformers' scores, and how far from them an engine may be.

The same weights run twice: in the dtype under test, and in float32. The gap between those two is
what rounding does to this model on this machine, and an engine may stray only a few times as far.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TextIteratorStreamer

from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.backends.progress import Progress
from vlm_demo.core.events import Token
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.check.results import Fault
from vlm_demo.diagnostics.check.workload import ALTERNATIVES
from vlm_demo.diagnostics.plain import PlainModel
from vlm_demo.diagnostics.tolerance import default_tolerance

# Engines add and round in another order, which gives noise of the same size but not the same noise.
NOISE_FACTOR = 3

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Expected:
    prompt_tokens: int
    logprobs: torch.Tensor  # (steps, vocabulary)

    def gap(self, ids: torch.Tensor, logprobs: torch.Tensor) -> float:
        """At the worst step, the root mean square over these tokens. Both are (steps, tokens)."""
        return float((logprobs - self.logprobs.gather(1, ids)).square().mean(1).sqrt().max())


@dataclass(frozen=True)
class Yardstick:
    expected: Sequence[tuple[Request, Expected]]  # in float32
    noise: float
    tolerance: float

    def gap(self, request: Request, tokens: Sequence[Token], prompt_tokens: int) -> float:
        """Raises `Fault` unless this is the answer to the request, within the tolerance."""
        expected = next(answer for asked, answer in self.expected if asked is request)
        if prompt_tokens != expected.prompt_tokens:
            raise Fault(f"{prompt_tokens:,} prompt tokens, not {expected.prompt_tokens:,}")
        if tuple(token.id for token in tokens) != request.forced_tokens:
            raise Fault("did not repeat the tokens that it was given")
        scored = [(token, *token.alternatives) for token in tokens]
        gap = expected.gap(
            torch.tensor([[token.id for token in step] for step in scored]),
            torch.tensor([[token.logprob for token in step] for step in scored]),
        )
        if not gap <= self.tolerance:
            raise Fault(self.describe(gap))
        return gap

    def describe(self, gap: float) -> str:
        return f"gap {gap:.2g}, tolerance {self.tolerance:.2g}"


class Plain(PlainModel):
    """Always uses SDPA, which is transformers' default and takes float32."""

    def __init__(self, settings: Settings, dtype: str, progress: Progress) -> None:
        super().__init__(settings, dtype, progress, sdpa=True)
        self._dtype = dtype

    def tokens(self, request: Request, cudnn: bool) -> Iterator[object]:
        """Queues at once. Gives an item for each greedy token, as many as the request forces."""
        count = len(request.forced_tokens)
        streamer = TextIteratorStreamer(self.family.processor.tokenizer, skip_prompt=True)
        run = partial(self._run, request, cudnn, min_new_tokens=count, streamer=streamer)
        work = self._thread.submit(run)
        work.add_done_callback(lambda done: done.exception() and streamer.end())

        def read() -> Iterator[object]:
            yield from islice(streamer, count)
            work.result()

        return read()

    def yardstick(self, requests: Sequence[Request], hardware: Hardware) -> Yardstick:
        """Leaves the model in float32, so this comes last."""
        return self._thread.submit(self._yardstick, requests, hardware).result()

    def _yardstick(self, requests: Sequence[Request], hardware: Hardware) -> Yardstick:
        dtype = self._dtype
        if devices.lacks_grouped_attention(hardware, dtype):
            devices.ungroup_attention(self._model)
        rounded = exact = [self._score(request) for request in requests]
        if dtype != "float32":
            _widen(self._model)
            exact = [self._score(request) for request in requests]
        best = [answer.logprobs.topk(ALTERNATIVES) for answer in rounded]
        gaps = [a.gap(top.indices, top.values) for a, top in zip(exact, best, strict=True)]
        # Or a device that multiplies wrongly would earn itself a tolerance that passes anything.
        noise, most = float(torch.tensor(gaps).max()), default_tolerance(dtype, "none")
        if not noise <= most:
            raise Fault(f"{dtype} is {noise:.2g} from float32, more than rounding explains")
        tolerance = min(most, NOISE_FACTOR * noise + default_tolerance("float32", "none"))
        return Yardstick(list(zip(requests, exact, strict=True)), noise, tolerance)

    def _score(self, request: Request) -> Expected:
        forced = iter(request.forced_tokens)
        output = self._run(
            request,
            cudnn=False,
            prefix_allowed_tokens_fn=lambda *_: [next(forced, 0)],  # MPS runs one step too many
            output_logits=True,
            return_dict_in_generate=True,
        )
        steps = len(request.forced_tokens)
        logprobs = torch.cat(output.logits[:steps]).float().log_softmax(-1).cpu()
        return Expected(output.sequences.shape[1] - steps, logprobs)

    def _run(self, request: Request, cudnn: bool, **options: Any) -> Any:
        inputs = plain_inputs(self.family, request)
        inputs = inputs.to(device=self._model.device, dtype=self._model.dtype)
        kernels = [*_KERNELS, SDPBackend.CUDNN_ATTENTION] if cudnn else _KERNELS
        with torch.no_grad(), sdpa_kernel(kernels):
            return self._model.generate(
                **inputs,
                **options,
                do_sample=False,
                use_cache=True,
                max_new_tokens=len(request.forced_tokens),
            )


def plain_inputs(family: Family, request: Request) -> Any:
    """The processor's own tokens and pixels, for our prompt's text and our pictures' padding."""
    prompt, processor = family.prompt(request), family.processor
    given: dict[str, Any] = {}
    for view in prompt.views:
        images = view.drawn()
        given.setdefault(f"{view.kind}s", []).append(images if view.kind == "video" else images[0])
        if view.kind == "image" and "size" in view.layout.options:
            given["size"] = view.layout.options["size"]
    if "videos" in given:
        metadata = [view.layout.timing.metadata() for view in prompt.views if view.layout.timing]
        given |= {"video_metadata": metadata, "do_sample_frames": False}
    bos = processor.tokenizer.bos_token
    opened = bool(bos) and prompt.text.startswith(bos)
    return processor(
        text=[prompt.text], add_special_tokens=not opened, return_tensors="pt", **given
    )


def _widen(model: Any) -> None:
    """Compute in float32. Each text layer is wide only while it runs, which saves 13 GB at 7B."""
    devices.ungroup_attention(model)  # or three pages would take tens of gigabytes on CUDA
    layers, narrow = model.get_decoder().layers, model.dtype
    in_layers = set(layers.parameters())
    for parameter in model.parameters():
        if parameter not in in_layers:
            parameter.data = parameter.data.float()

    def cast(dtype: torch.dtype, layer: Any, *_: object) -> None:
        layer.to(dtype)

    for layer in layers:
        layer.register_forward_pre_hook(partial(cast, torch.float32))
        layer.register_forward_hook(partial(cast, narrow))
