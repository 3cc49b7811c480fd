"""Runs the miniatures directly, and through plain transformers for comparison."""

import json
import queue
import threading
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, GotOcr2Processor
from transformers.video_utils import VideoMetadata

from tests.support.miniatures import miniature
from vlm_demo.backends.contract import Clip, Picture, PromptTurn, Request
from vlm_demo.backends.families import family_class
from vlm_demo.backends.local import reference
from vlm_demo.backends.local.jobs import EventStreamer
from vlm_demo.backends.local.sampler import constraint_for
from vlm_demo.core.events import Done, Status, Text, Token
from vlm_demo.core.options import Sampling

NATIVE_VIDEO = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava_onevision", "smolvlm")
GENERIC_VIDEO = ("internvl", "qwen3_5", "qwen3_vl_moe", "glm4v", "llava_next_video", "gemma4")


def noise(size, seed=0):
    """Smooth random colours, so that any change of scale or position shows."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def picture(size=(200, 150), seed=0, **more):
    return Picture(noise(size, seed), **more)


def clip(count=4, size=(160, 120), gap_s=1.5, seed=10):
    frames = tuple(noise(size, seed + index) for index in range(count))
    return Clip(frames, tuple(index * gap_s for index in range(count)), count * gap_s)


def user(*parts):
    return PromptTurn("user", parts)


def assistant(*parts):
    return PromptTurn("assistant", parts)


def system(*parts):
    return PromptTurn("system", parts)


def request(*turns, detail="low", top_logprobs=0, max_tokens=6, **sampling):
    return Request(turns, detail, Sampling(max_tokens, **sampling), top_logprobs)


def new_family(architecture, context_limit=32_768, change=lambda processor: None):
    folder = miniature(architecture)
    processor = AutoProcessor.from_pretrained(folder)
    change(processor)
    family = family_class(json.loads((folder / "config.json").read_text()), architecture)
    return family(processor, AutoConfig.from_pretrained(folder), context_limit)


def new_model(architecture, **options):
    return AutoModelForImageTextToText.from_pretrained(miniature(architecture), **options)


family_of = cache(new_family)
model_of = cache(new_model)


@dataclass
class Answer:
    events: list

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def ids(self):
        return [token.id for token in self.of(Token)]

    @property
    def logprobs(self):
        return [token.logprob for token in self.of(Token)]

    @property
    def text(self):
        return "".join(piece.text for piece in self.of(Text))

    @property
    def statuses(self):
        return [status.text for status in self.of(Status)]

    @property
    def done(self):
        return self.of(Done)[0]


def drain(streamer):
    events = []
    while True:
        try:
            events.append(next(streamer))
        except queue.Empty:
            return Answer(events)


def run(architecture, request, model=None, family=None, cancelled=None):
    family = family or family_of(architecture)
    streamer = EventStreamer(family, 0, request)
    cancelled = cancelled or threading.Event()
    model = model or model_of(architecture)
    constraint = constraint_for(family, request)
    streamer.send(reference.generate(model, family, request, streamer, cancelled, constraint))
    return drain(streamer)


def plain_inputs(processor, turns, **options):
    """The inputs as the model cards make them, with no code of ours."""
    messages = [{"role": t.role, "content": [_content(p) for p in t.parts]} for t in turns]
    if clips := [part for turn in turns for part in turn.parts if isinstance(part, Clip)]:
        options |= {"video_metadata": [_metadata(c) for c in clips], "do_sample_frames": False}
    if isinstance(processor, GotOcr2Processor):  # `apply_chat_template` cannot pass it pictures
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [part.image for turn in turns for part in turn.parts if isinstance(part, Picture)]
        if images:
            return processor(images, text, return_tensors="pt")
        return processor.tokenizer(text, return_tensors="pt")
    return processor.apply_chat_template(
        messages,
        chat_template=None if processor.chat_template else processor.tokenizer.chat_template,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


def plain_answer(model, inputs, max_tokens):
    """Greedy token ids and their raw log-probabilities."""
    output = model.generate(
        **inputs.to(model.device),
        do_sample=False,
        max_new_tokens=max_tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0, -len(output.logits) :].tolist()
    logprobs = torch.cat(output.logits).log_softmax(-1)
    return ids, [float(logprobs[step, token]) for step, token in enumerate(ids)]


def _content(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Picture):
        return {"type": "image", "image": part.image}
    return {"type": "video", "video": list(part.frames)}


def _metadata(clip, fps=30):
    return VideoMetadata(
        total_num_frames=round(clip.duration_s * fps),
        fps=fps,
        duration=clip.duration_s,
        frames_indices=[round(time_s * fps) for time_s in clip.times_s],
    )
