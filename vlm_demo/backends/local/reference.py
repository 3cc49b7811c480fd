"""The reference path: `model.generate`, streamed, on the model's own thread."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from vlm_demo.backends.checkpoints.loading import layers_in
from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family, Prompt
from vlm_demo.backends.local.jobs import EventStreamer
from vlm_demo.backends.local.sampler import (
    Constraint,
    answer_room,
    checked_logprobs,
    choosers,
    repetition_penalty,
    stop_ids,
)
from vlm_demo.core.events import Done, FinishReason, Status, Usage

# `Sampler` does all the sampling, so a checkpoint's own choices (Qwen ships top_k 1) are cleared.
# Its repetition penalty stays, as in plain transformers, unless the request has its own.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    **dict.fromkeys(["temperature", "top_k", "top_p", "top_h", "min_p", "typical_p"]),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha"]),
}


class _Cancelled(Exception):
    """Unwinds the model from the middle of a forward pass."""


def generate(
    model: Any,
    family: Family,
    request: Request,
    streamer: EventStreamer,
    cancelled: threading.Event,
    constraint: Constraint | None = None,
) -> Done:
    """Send the answer's events to `streamer`, except for the last one, which is returned."""
    started_at = time.perf_counter()
    prompt = family.prompt(request)
    stops = stop_ids(model, family)
    options = _options(model, request, answer_room(family, prompt, request), stops)
    ahead = 1 if family.config.is_encoder_decoder else len(prompt.token_ids)
    processors = LogitsProcessorList(choosers(request, ahead, constraint, stops))
    reason: FinishReason
    try:
        with (
            torch.no_grad(),
            _cancellable(model, cancelled),
            _scoring(model, streamer, request.top_logprobs),
        ):
            inputs = _read(model, family, prompt, streamer, cancelled)
            model.generate(
                **inputs,
                **options,
                logits_processor=processors,
                stopping_criteria=_at_stop_string(streamer),
                streamer=streamer,
            )
        reason = "stop" if streamer.stopped or streamer.token_ids[-1] in stops else "length"
    except _Cancelled:
        reason = "cancelled"
    finally:
        family.reset(model)
    usage = Usage(len(prompt.token_ids), len(streamer.token_ids))
    return Done(reason, usage, streamer.timings(started_at))


def _at_stop_string(streamer: EventStreamer) -> StoppingCriteriaList:
    def stopped(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([streamer.stopped], device=input_ids.device)

    return StoppingCriteriaList([stopped])


def _options(model: Any, request: Request, room: int, stops: list[int]) -> dict[str, Any]:
    own_penalty = model.generation_config.repetition_penalty
    return {
        **_GREEDY,
        "repetition_penalty": repetition_penalty(request.sampling, own_penalty),
        "max_new_tokens": room,
        "max_length": None,
        "eos_token_id": stops if stops and not request.forced_tokens else None,
        "pad_token_id": stops[0] if stops else None,  # unused, but its absence is logged
        "use_cache": True,  # fine-tunes are often saved with it off
    }


def _read(
    model: Any, family: Family, prompt: Prompt, streamer: EventStreamer, cancelled: threading.Event
) -> dict[str, Any]:
    """Encode the pictures one at a time, which shows progress and bounds the memory."""
    features = []
    for view in prompt.views if family.tuned else ():
        _stop_if(cancelled)
        streamer.send(Status(f"Reading {view.label}"))
        features.append(family.encode(model, view))
    _stop_if(cancelled)
    streamer.send(Status("Reading the question"))
    return family.model_inputs(model, prompt, features)


def _stop_if(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise _Cancelled


@contextmanager
def _cancellable(model: Any, cancelled: threading.Event) -> Iterator[None]:
    """Check before every vision and text layer: a stopping criterion would wait out the prefill."""
    with ExitStack() as hooks:
        for layer in layers_in(model):
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: _stop_if(cancelled)))
        yield


@contextmanager
def _scoring(model: Any, streamer: EventStreamer, alternatives: int) -> Iterator[None]:
    """Take logits from the model itself: a logits processor sees them only after penalties."""

    def score(_module: Any, _arguments: Any, output: Any) -> None:
        logprobs = checked_logprobs(output.logits[0, -1].float(), model.dtype)
        streamer.score_next(logprobs, alternatives)

    with model.register_forward_hook(score):
        yield
