"""The reference engine: `model.generate`, one request at a time, going on from a cached prefix."""

import copy
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, LogitsProcessorList, StoppingCriteriaList

from vlm_demo.backends.checkpoints.loading import is_out_of_memory, layers_in
from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family, Prompt
from vlm_demo.backends.families.generic import Generic
from vlm_demo.backends.local.caches import Caches, Mark, Prefix, Sight, marked
from vlm_demo.backends.local.jobs import EventStreamer, Job, Outcome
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
    "max_length": None,
    "use_cache": True,  # fine-tunes are often saved with it off
    **dict.fromkeys(["temperature", "top_k", "top_p", "top_h", "min_p", "typical_p"]),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha"]),
}
_CUE_TOKENS = 32  # at a prompt's end, which a template may rewrite once the turn is past


@dataclass(eq=False)
class Past(Prefix):
    """The model's own cache. Only plain keys and values, one for each token, can be cut short.

    A sliding window has dropped its start, a recurrent layer has merged its tokens, and
    cross-attention holds pictures. Such a cache is copied at the places where prompts part.
    """

    cache: Any
    marks: list[Mark]
    divisible: bool = True

    @classmethod
    def empty(cls, model: Any) -> "Past":
        text = model.config.get_text_config(decoder=True)
        cache = DynamicCache(config=text)
        plain = all(type(layer) is DynamicLayer for layer in cache.layers)
        return cls(cache, [], plain and not _crosses(model.config))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def head(self, tokens: int, room: int = 0) -> "Past":
        # Given to `deepcopy` ready made, as it would copy all the memory behind each view.
        parts = {
            id(t): (t[:, :, :tokens] if self.divisible else t).clone() for t in self._tensors()
        }
        return Past(copy.deepcopy(self.cache, parts), self.marks[:tokens], self.divisible)

    def settle(self, marks: list[Mark]) -> None:
        """Hold as many of these as every layer has read: a Stop can come between two layers."""
        self.marks = marks[: min(layer.get_seq_length() for layer in self.cache.layers)]
        for layer in self.cache.layers:
            layer.crop(len(self) - layer.get_seq_length())

    def _tensors(self) -> Iterator[Tensor]:
        for value in (value for layer in self.cache.layers for value in vars(layer).values()):
            states = value.values() if isinstance(value, dict) else [value]
            yield from (state for state in states if isinstance(state, Tensor))


class OneAtATime:
    """One step is a whole answer. `adds_pictures`: the model can read one after a cached start."""

    def __init__(self, model: Any, adds_pictures: bool = True) -> None:
        self._adds_pictures = adds_pictures
        self.caches = Caches[Past](0)
        self._model = model
        self._job: Job | None = None

    def has_room(self, job: Job) -> bool:
        return self._job is None

    def add(self, job: Job) -> None:
        self._job = job

    def step(self) -> list[tuple[Job, Outcome]]:
        job, self._job = self._job, None
        assert job and job.request
        asked = job.family, job.request, job.streamer, job.cancelled, job.constraint
        try:
            return [(job, generate(self._model, *asked, self.caches, self._adds_pictures))]
        except Exception as error:
            if is_out_of_memory(error):
                self.caches.clear()
            raise

    def close(self) -> None:
        self._job = None


def generate(
    model: Any,
    family: Family,
    request: Request,
    streamer: EventStreamer,
    cancelled: threading.Event,
    constraint: Constraint | None = None,
    caches: Caches[Past] | None = None,
    adds_pictures: bool = True,
) -> Done:
    """Send the answer's events to `streamer`, except for the last one, which is returned."""
    started_at = time.perf_counter()
    prompt, stops = family.prompt(request), stop_ids(model, family)
    own_penalty = model.generation_config.repetition_penalty
    options = {
        "repetition_penalty": repetition_penalty(request.sampling, own_penalty),
        "max_new_tokens": answer_room(family, prompt, request),
        "eos_token_id": stops if stops and not request.forced_tokens else None,
        "pad_token_id": stops[0] if stops else None,  # unused, but its absence is logged
        "stopping_criteria": _at_stop_string(streamer),
        "streamer": streamer,
    }
    reader = _Reader(model, family, prompt, request.owner, caches or Caches(0), adds_pictures)
    reason: FinishReason
    try:
        with torch.no_grad(), between_layers(model, lambda: _stop_if(cancelled)):
            inputs = reader.read(streamer, cancelled)
            # An encoder takes the prompt, and the decoder then starts from one token of its own.
            start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            processors = LogitsProcessorList(choosers(request, start, constraint, stops))
            with _scoring(model, streamer, request.top_logprobs):
                model.generate(**inputs, **_GREEDY, **options, logits_processor=processors)
        reason = "stop" if streamer.stopped or streamer.token_ids[-1] in stops else "length"
    except _Cancelled:
        reason = "cancelled"
    finally:
        family.reset(model)
    reader.keep(streamer.token_ids)
    usage = Usage(len(prompt.token_ids), len(streamer.token_ids), reader.reused)
    return Done(reason, usage, streamer.timings(started_at))


class _Reader:
    """Brings one prompt into the model, with as little work as the caches allow."""

    def __init__(
        self,
        model: Any,
        family: Family,
        prompt: Prompt,
        owner: str,
        caches: Caches[Past],
        adds_pictures: bool,
    ) -> None:
        self._model, self._family, self._prompt, self._caches = model, family, prompt, caches
        self._marks, self._sights = marked(family, prompt, owner)
        self._past: Past | None = None
        # A picture with no token of its own would not tell two prompts apart.
        if caches.budget and all(sight.places for sight in self._sights):
            self._past = caches.start(self._marks[: self._reusable(adds_pictures)]) or Past.empty(
                model
            )
        self.reused = len(self._past or ())

    def read(self, streamer: EventStreamer, cancelled: threading.Event) -> dict[str, Any]:
        """The arguments for `generate`. Pictures go one at a time, which bounds the memory."""
        unseen = [s for s in self._sights if not self.reused or s.places[0] >= self.reused]
        for sight in unseen:
            _stop_if(cancelled)
            sight.features = self._caches.features(sight.key)
            if not sight.features:
                streamer.send(Status(f"Reading {sight.view.label}"))
            if not sight.features and self._family.tuned:
                sight.features = self._family.encode(self._model, sight.view)
                self._caches.keep_features(sight.key, sight.features)
        _stop_if(cancelled)
        streamer.send(Status("Reading the question"))
        inputs = self._inputs(unseen)
        if inputs["input_ids"].shape[1] != len(self._marks):
            self._past = None  # its processor has dropped tokens for what the pixels show
        if (past := self._past) is None:
            return inputs
        for end in () if past.divisible else self._partings():
            self._model.generate(**self._continued(inputs, past, end), **_GREEDY, max_new_tokens=1)
            past.marks = self._marks[:end]
            self._caches.keep(past.head(end))
            inputs = self._inputs([])
        return self._continued(inputs, past, len(self._marks))

    def keep(self, answer: Sequence[int]) -> None:
        if self._past is not None and self._past.divisible:
            self._past.settle([*self._marks, *answer])
            with suppress(torch.OutOfMemoryError):  # no answer is lost for want of room to keep it
                self._caches.keep(self._past)

    def _reusable(self, adds_pictures: bool) -> int:
        """Never the last token, whose logits are not cached, nor a part of a picture."""
        length = self._caches.reusable(self._marks[:-1])
        unread = [sight for sight in self._sights if sight.places[-1] >= length]
        if not unread:
            return length
        family = self._family
        # A processor may drop a video's tokens for what its pixels show.
        stills = all(sight.view.kind == "image" for sight in unread)
        apart = family.tuned or (stills and family.encodes_views and not _crosses(family.config))
        return min(length, unread[0].places[0]) if apart and adds_pictures else 0

    def _partings(self) -> list[int]:
        """Where another question about the same pictures leaves this prompt, and a follow-up."""
        pictures = self._sights[-1].places[-1] + 1 if self._sights else 0
        turn = len(self._marks) - _CUE_TOKENS
        ends = [pictures, turn] if turn > pictures + _CUE_TOKENS else [pictures]
        return [end for end in ends if self.reused < end < len(self._marks)]

    def _inputs(self, unseen: list[Sight]) -> dict[str, Any]:
        if self._past and not unseen:
            text = self._family.text_inputs(self._prompt)
            return {name: values.to(self._model.device) for name, values in text.items()}
        if self._past and isinstance(self._family, Generic):
            return self._family.partial_inputs(self._model, self._prompt, [s.view for s in unseen])
        features = [sight.features for sight in unseen if sight.features]
        return self._family.model_inputs(self._model, self._prompt, features)

    def _continued(self, inputs: dict[str, Any], past: Past, end: int) -> dict[str, Any]:
        inputs = resized(inputs, end) | {"cache": past.cache, "cache_implementation": None}
        if past.marks:  # or Qwen would go on from the positions of its latest prompt
            positions = self._family.positions(self._model, self._prompt)
            inputs["position_ids"] = positions[..., :end].to(self._model.device)
        return inputs


def resized(inputs: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """Cut all that goes with the tokens to this length, or repeat its last entry up to it."""
    shape = inputs["input_ids"].shape
    places = torch.arange(tokens).clamp(max=shape[1] - 1)
    return {
        name: value[:, places] if isinstance(value, Tensor) and value.shape[:2] == shape else value
        for name, value in inputs.items()
    }


def _crosses(config: Any) -> bool:
    """Whether some layers hold all the pictures together, apart from the tokens."""
    return bool(getattr(config.get_text_config(decoder=True), "cross_attention_layers", None))


def _at_stop_string(streamer: EventStreamer) -> StoppingCriteriaList:
    def stopped(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([streamer.stopped], device=input_ids.device)

    return StoppingCriteriaList([stopped])


class _Cancelled(Exception):
    """Unwinds the model from the middle of a forward pass."""


def _stop_if(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise _Cancelled


@contextmanager
def between_layers(model: Any, check: Callable[[], None]) -> Iterator[None]:
    """Check before every vision and text layer: a stopping criterion would wait out the prefill."""
    with ExitStack() as hooks:
        for layer in layers_in(model):
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: check()))
        yield


def _scoring(model: Any, streamer: EventStreamer, alternatives: int) -> Any:
    """Take logits from the model itself: a logits processor sees them only after penalties."""

    def score(_module: Any, _arguments: Any, output: Any) -> None:
        logprobs = checked_logprobs(output.logits[0, -1].float(), model.dtype)
        streamer.score_next(logprobs, alternatives)

    return model.register_forward_hook(score)
