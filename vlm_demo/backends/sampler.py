"""Temperature and top-p sampling with a random generator for each request."""

import torch
from transformers import TopPLogitsWarper

from vlm_demo.core.options import Sampling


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
        forced = torch.full_like(scores, -torch.inf)
        forced[0, self.draw(scores[0])] = 0
        return forced

    def draw(self, logits: torch.Tensor) -> int:
        # In float64 and counted down from the best, so that no temperature overflows.
        logits = logits.cpu().double()
        logits = (logits - logits.max()) / self._sampling.temperature
        if self._sampling.top_p < 1:
            logits = TopPLogitsWarper(self._sampling.top_p)(None, logits[None])[0]
        return int(torch.multinomial(logits.softmax(-1), 1, generator=self._generator))
