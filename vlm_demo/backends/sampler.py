"""How both engines choose a token: sampled with a generator for each request, or forced."""

from collections.abc import Callable

import torch
from transformers import TopPLogitsWarper

from vlm_demo.backends.contract import Request
from vlm_demo.core.options import Sampling

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # token ids, scores


def choosers(request: Request) -> list[Processor]:
    """The logits processors after which the best score marks the token; none when greedy."""
    if request.forced_tokens:
        forced = iter(request.forced_tokens)
        return [lambda _, scores: _only(next(forced, 0), scores)]  # MPS runs one step too many
    samples = request.sampling.temperature > 0 and request.sampling.top_p > 0
    return [Sampler(request.sampling)] if samples else []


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
        if self._sampling.top_p < 1:
            logits = TopPLogitsWarper(self._sampling.top_p)(None, logits[None])[0]
        return int(torch.multinomial(logits.softmax(-1), 1, generator=self._generator))
