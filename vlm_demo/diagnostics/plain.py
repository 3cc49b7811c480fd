"""Plain transformers: a processor and `model.generate`, with nothing kept between calls."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TextIteratorStreamer

from vlm_demo.backends.checkpoints import downloads, loading
from vlm_demo.backends.checkpoints.checkpoint import Checkpoint, open_checkpoint
from vlm_demo.backends.checkpoints.lineup import Lineup
from vlm_demo.backends.checkpoints.processor_files import find_processor
from vlm_demo.backends.contract import Picture, PromptTurn, Request, Scaled
from vlm_demo.backends.families.base import Family
from vlm_demo.backends.local.comparison import Mismatch, Yardstick
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import SDPA, Choice
from vlm_demo.backends.local.machine.placement import Placement
from vlm_demo.backends.progress import Progress
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.options import Detail
from vlm_demo.core.settings import Settings

Result = TypeVar("Result")
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class PlainAnswer:
    prompt_tokens: int
    token_ids: tuple[int, ...]
    text: str
    token_times_s: tuple[float, ...]  # since the question was asked, as the reader saw them


class PlainModel:
    """Uses torch on one lasting thread only, since a second one slows decoding badly."""

    def __init__(
        self, settings: Settings, dtype: str, progress: Progress, sdpa: bool = False
    ) -> None:
        """`sdpa` keeps it from using flash-attn."""
        self._thread = ThreadPoolExecutor(1, "plain model")
        load = self._thread.submit(_load, settings, dtype, progress, sdpa)
        checkpoint, self._model = load.result()
        self.family = checkpoint.family
        self.folder = checkpoint.snapshot.folder

    def preprocessing(self, image: Image.Image, detail: Detail) -> tuple[Scaled, dict[str, Any]]:
        """The padding and the processor's arguments that amount to this detail."""
        request = Request((PromptTurn("user", (Picture(image),)),), detail)
        [view] = self._thread.submit(self.family.prompt, request).result().views
        options = view.layout.options
        return view.layout.given, {"size": options["size"]} if "size" in options else {}

    def answer(
        self, image: Image.Image, turns: Sequence[str], detail: Detail, tokens: int
    ) -> PlainAnswer:
        """Exactly so many greedy tokens. `turns` alternate, from a question about the picture."""
        process = self._processing(image, turns, detail)
        asked_at = time.perf_counter()
        chunks, work = self._start(process, tokens, torch.backends.cuda.cudnn_sdp_enabled())
        times = tuple(time.perf_counter() - asked_at for _ in chunks)
        ids = work.result()
        text = self.family.processor.tokenizer.decode(ids[-tokens:], skip_special_tokens=True)
        return PlainAnswer(len(ids) - tokens, tuple(ids[-tokens:]), text.strip(), times)

    def apply(
        self, work: Callable[[Any, Any], Result], image: Image.Image, question: str, detail: Detail
    ) -> Result:
        """Calls `work` on the model's thread, with the model and the processor's inputs."""
        process = self._processing(image, [question], detail)

        def run() -> Result:
            self.family.reset(self._model)
            with torch.inference_mode():
                return work(self._model, process())

        return self._thread.submit(run).result()

    def tokens(self, request: Request, cudnn: bool) -> Iterator[object]:
        """Queues at once. Gives an item for each greedy token, as many as the request forces."""
        process = partial(plain_inputs, self._model, self.family, request)
        return self._start(process, len(request.forced_tokens), cudnn)[0]

    def yardstick(self, requests: Sequence[Request], **options: Any) -> Yardstick:
        measure = partial(Yardstick.measure, self._model, self.family, requests, **options)
        return self._thread.submit(measure).result()

    def close(self) -> None:
        self._thread.shutdown()
        del self._model
        loading.release_memory()

    def _processing(
        self, image: Image.Image, turns: Sequence[str], detail: Detail
    ) -> Callable[[], Any]:
        shape, options = self.preprocessing(image, detail)
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[n % 2], "content": [{"type": "text", "text": text}]}
            for n, text in enumerate(turns)
        ]
        messages[0]["content"].insert(0, {"type": "image", "image": shape.draw(image)})

        def process() -> Any:
            return self.family.processor.apply_chat_template(
                messages,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=options,
            ).to(device=self._model.device, dtype=self._model.dtype)

        return process

    def _start(
        self, process: Callable[[], Any], tokens: int, cudnn: bool
    ) -> tuple[Iterator[object], Future[list[int]]]:
        streamer = TextIteratorStreamer(self.family.processor.tokenizer, skip_prompt=True)
        kernels = [*_KERNELS, SDPBackend.CUDNN_ATTENTION] if cudnn else _KERNELS

        def generate() -> list[int]:
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            with torch.inference_mode(), sdpa_kernel(kernels):
                output = self._model.generate(
                    **process(), **lengths, do_sample=False, use_cache=True, streamer=streamer
                )
            return output[0].tolist()

        def chunks() -> Iterator[object]:
            yield from islice(streamer, tokens)  # one for each token, often an empty one
            work.result()

        work = self._thread.submit(generate)
        work.add_done_callback(lambda done: done.exception() and streamer.end())
        return chunks(), work


def plain_inputs(model: Any, family: Family, request: Request) -> Any:
    """The processor's own tokens and pixels, for our prompt's text and our pictures' padding."""
    prompt, processor = family.prompt(request), family.processor
    if not family.tuned:
        return family.model_inputs(model, prompt, ())  # which are the processor's own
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
    inputs = processor(
        text=[prompt.text], add_special_tokens=not opened, return_tensors="pt", **given
    )
    if (found := inputs["input_ids"][0].tolist()) != prompt.token_ids:
        raise Mismatch(
            f"the processor's {len(found):,} tokens are not our {len(prompt.token_ids):,}"
        )
    return inputs.to(device=model.device, dtype=model.dtype)


def _load(settings: Settings, dtype: str, progress: Progress, sdpa: bool) -> tuple[Checkpoint, Any]:
    entry, snapshot = Lineup(Catalog.load(settings.catalog), settings).fetch(progress.name)
    hardware = devices.detect_hardware(settings.device)
    files = find_processor(entry, snapshot)
    checkpoint = open_checkpoint(entry.name, snapshot, files, settings)
    downloads.fetch_weights(snapshot, progress)
    capacity = devices.measure_capacity(hardware)
    device = max(capacity, key=lambda device: capacity[device])
    plan = loading.LoadPlan(
        Placement({device: capacity[device]}, 0),
        dtype,
        Choice(SDPA) if sdpa else devices.choose_attention(hardware, dtype),
        settings.trust_remote_code,
        adapter=snapshot.adapter,
    )
    return checkpoint, loading.load_model(snapshot.folder, plan, progress).model
