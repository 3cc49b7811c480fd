"""How both engines choose a token: sampled with a generator for each request, or forced."""

from collections.abc import Callable, Sequence

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from vlm_demo.backends.constraints.constraint import Constraint
from vlm_demo.backends.contract import Request
from vlm_demo.core.options import Sampling

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # token ids, scores


def choosers(
    request: Request, prompt_tokens: int, constraint: Constraint | None, stop_ids: Sequence[int]
) -> list[Processor]:
    """The logits processors after which the best score marks the token; none when greedy."""
    if request.forced_tokens:
        forced = iter(request.forced_tokens)
        return [lambda _, scores: _only(next(forced, 0), scores)]  # MPS runs one step too many
    sampling, processors = request.sampling, []
    if sampling.presence_penalty or sampling.frequency_penalty:
        processors.append(_penalties(sampling, prompt_tokens))
    if constraint:
        processors.append(_masking(constraint, prompt_tokens, stop_ids))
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


def _masking(constraint: Constraint, prompt_tokens: int, stop_ids: Sequence[int]) -> Processor:
    def mask(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if input_ids.shape[1] > prompt_tokens:
            if (last := int(input_ids[0, -1])) in stop_ids:
                return scores  # MPS runs one step too many
            constraint.advance(last)
        return constraint.mask(scores, stop_ids)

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
