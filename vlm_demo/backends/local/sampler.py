"""How both engines choose each token, and where they end an answer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from vlm_demo.backends.constraints.constraint import Constraint
from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family, Prompt
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.options import Sampling

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # token ids, scores


def answer_room(family: Family, prompt: Prompt, request: Request) -> int:
    """The most tokens that the answer can have."""
    room = family.context_tokens - len(prompt.token_ids)
    if room < 1:
        raise InputError(
            f"The prompt takes {len(prompt.token_ids):,} tokens and the model's context holds"
            f" {family.context_tokens:,}; use fewer pages, less text or a lower detail."
        )
    return min(room, len(request.forced_tokens) or request.sampling.max_tokens)


def stop_ids(model: Any, family: Family) -> list[int]:
    """Some configs omit the template's end-of-turn token, and the model then talks on."""
    own = model.generation_config.eos_token_id
    if own is None:
        own = family.processor.tokenizer.eos_token_id
    ids = {*(own if isinstance(own, list | tuple) else [own]), family.end_of_turn}
    return sorted(token_id for token_id in ids if token_id is not None)


def checked_logprobs(logits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not logits.isfinite().all():
        raise ModelError(_explain_overflow(dtype))
    return logits.log_softmax(-1).cpu()


def _explain_overflow(dtype: torch.dtype) -> str:
    advice = {
        torch.float16: "use --dtype bfloat16 or --dtype float32",
        torch.bfloat16: "use --dtype float32",
    }.get(dtype, "no --dtype is more precise, so its weights may be damaged")
    name = str(dtype).removeprefix("torch.")
    return f"The model's output is not finite (NaN or infinity) in {name}; {advice}."


def choosers(
    request: Request, prompt_tokens: int, constraint: Constraint | None, stops: Sequence[int]
) -> list[Processor]:
    """The logits processors after which the best score marks the token; none when greedy."""
    if request.forced_tokens:
        forced = iter(request.forced_tokens)
        return [lambda _, scores: _only(next(forced, 0), scores)]  # MPS runs one step too many
    sampling, processors = request.sampling, []
    if sampling.presence_penalty or sampling.frequency_penalty:
        processors.append(_penalties(sampling, prompt_tokens))
    if constraint:
        processors.append(_masking(constraint, prompt_tokens, stops))
    if sampling.temperature > 0 and sampling.top_p > 0:
        processors.append(Sampler(sampling))
    return processors


def repetition_penalty(sampling: Sampling, checkpoints_own: float | None) -> float:
    """It counts the prompt's tokens too, and comes before the choosers, as in transformers."""
    return float(sampling.repetition_penalty or checkpoints_own or 1)


def _penalties(sampling: Sampling, prompt_tokens: int) -> Processor:
    def penalise(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        counts = input_ids[0, prompt_tokens:].bincount(minlength=scores.shape[-1]).to(scores)
        return (
            scores - sampling.frequency_penalty * counts - sampling.presence_penalty * counts.sign()
        )

    return penalise


def _masking(constraint: Constraint, prompt_tokens: int, stops: Sequence[int]) -> Processor:
    def mask(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if input_ids.shape[1] > prompt_tokens:
            if (last := int(input_ids[0, -1])) in stops:
                return scores  # MPS runs one step too many
            constraint.advance(last)
        return constraint.mask(scores, stops)

    return mask


def _only(token_id: int, scores: torch.Tensor) -> torch.Tensor:
    forced = torch.full_like(scores, -torch.inf)
    forced[0, token_id] = 0
    return forced


class Sampler:
    """A logits processor that draws the token itself, leaving a greedy `generate` no other.

    `generate` would draw from torch's global generator, which every other thread also advances.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return _only(self.draw(scores[0]), scores)

    def draw(self, logits: torch.Tensor) -> int:
        # In float64 and counted down from the best, so that no temperature overflows.
        logits = logits.cpu().double()
        logits = (logits - logits.max()) / self._sampling.temperature
        if self._sampling.top_k:
            logits = TopKLogitsWarper(self._sampling.top_k)(None, logits[None])[0]
        if self._sampling.top_p < 1:
            logits = TopPLogitsWarper(self._sampling.top_p)(None, logits[None])[0]
        return int(torch.multinomial(logits.softmax(-1), 1, generator=self._generator))
