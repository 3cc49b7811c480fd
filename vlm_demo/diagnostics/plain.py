"""The benchmark's yardstick: a processor and `model.generate`, with nothing kept between calls."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from transformers import TextIteratorStreamer

from vlm_demo.backends.checkpoints import downloads, loading
from vlm_demo.backends.checkpoints.checkpoint import Checkpoint, open_checkpoint
from vlm_demo.backends.checkpoints.lineup import Lineup
from vlm_demo.backends.checkpoints.processor_files import find_processor
from vlm_demo.backends.contract import Picture, PromptTurn, Request, Scaled
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import SDPA, Choice
from vlm_demo.backends.local.machine.placement import Placement
from vlm_demo.backends.progress import Progress
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.options import Detail
from vlm_demo.core.settings import Settings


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
        self.threads = self._thread.submit(torch.get_num_threads).result()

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
        shape, options = self.preprocessing(image, detail)
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[n % 2], "content": [{"type": "text", "text": text}]}
            for n, text in enumerate(turns)
        ]
        messages[0]["content"].insert(0, {"type": "image", "image": shape.draw(image)})
        tokenizer = self.family.processor.tokenizer
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
        asked_at = time.perf_counter()
        work = self._thread.submit(self._generate, messages, options, tokens, streamer)
        # It gives one chunk for each token, often an empty one, and one more at the end.
        times = [time.perf_counter() - asked_at for _ in streamer][:-1]
        prompt_tokens, ids = work.result()
        text = tokenizer.decode(ids, skip_special_tokens=True).strip()
        return PlainAnswer(prompt_tokens, tuple(ids), text, tuple(times))

    def close(self) -> None:
        self._thread.shutdown()
        del self._model
        loading.release_memory()

    def _generate(
        self, messages: list[Any], options: dict[str, Any], tokens: int, streamer: Any
    ) -> tuple[int, list[int]]:
        try:
            inputs = self.family.processor.apply_chat_template(
                messages,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=options,
            ).to(device=self._model.device, dtype=self._model.dtype)
            with torch.inference_mode():
                output = self._model.generate(
                    **inputs,
                    do_sample=False,
                    use_cache=True,
                    min_new_tokens=tokens,
                    max_new_tokens=tokens,
                    streamer=streamer,
                )
        except BaseException:
            streamer.end()  # or the reader would wait for ever
            raise
        prompt_tokens = inputs["input_ids"].shape[1]
        return prompt_tokens, output[0, prompt_tokens:].tolist()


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
