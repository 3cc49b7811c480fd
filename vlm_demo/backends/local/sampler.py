"""How both engines choose each token, within any schema or regex, and where they end an answer."""

import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from transformers import TopKLogitsWarper, TopPLogitsWarper

from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family, Prompt
from vlm_demo.backends.families.vocabulary import Vocabulary
from vlm_demo.backends.grammar import ConstraintError, cause, checked_grammar, subject
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.options import Sampling

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # token ids, scores

_tokenizers: WeakKeyDictionary[Family, LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


class Constraint:
    """Made on the asker's thread, so that a bad grammar is refused before it reaches the model."""

    def __init__(self, family: Family, request: Request) -> None:
        self._subject = subject(request.sampling)
        grammar = checked_grammar(request.sampling, family.before_answer, request.owner)
        tokenizer = _tokenizer_of(family)
        self._end = tokenizer.eos_token
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        self._check()
        if request.answer_prefix:
            written = (family.before_answer + request.answer_prefix).encode(errors="replace")
            if not self._matcher.consume_tokens(tokenizer.tokenize_bytes(written)):
                raise ConstraintError(
                    f"{self._subject} does not allow the start given for the answer."
                )

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def mask(self, scores: torch.Tensor, stop_ids: Sequence[int]) -> torch.Tensor:
        """Stop tokens are allowed only where the answer is complete."""
        bias = bytearray(self._matcher.compute_logit_bias())
        self._check()
        size = scores.shape[-1]
        allowed = torch.frombuffer(bias[: self._end].ljust(size, b"\0"), dtype=torch.uint8)[:size]
        allowed[[index for index in stop_ids if index < size]] = self._matcher.is_accepting()
        masked = scores.masked_fill(allowed.to(scores.device) == 0, -torch.inf)
        if masked.max() == -torch.inf:
            raise ConstraintError(f"{self._subject} needs text that this model cannot write.")
        return masked

    def _check(self) -> None:
        if self._matcher.is_error():
            fault = cause(self._matcher.get_error())
            raise ConstraintError(f"{self._subject} cannot be enforced: {fault}.")


def constraint_for(family: Family, request: Request) -> Constraint | None:
    return Constraint(family, request) if request.constrained else None


class _Tokens:
    """A vocabulary as llguidance takes it, spelt exactly as the streamer will spell the answer.

    Control tokens and spare rows spell nothing, and are never allowed. The end is a token of our
    own after the model's last, as the real stop tokens are known only once the model is loaded.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        spelt = (b"" if vocabulary.is_control(i) else vocabulary.bytes_of(i) for i in range(size))
        self.tokens = [*spelt, b"<end>"]
        self.eos_token_id = size
        self.special_token_ids = [size]
        self._byte_ids = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The usual tokens for text in mid-answer, or single bytes if those would change it."""
        # SentencePiece adds a space at the start, so the text goes after a character of no use.
        ids = self._vocabulary.encode_plainly("\x02" + text.decode())
        spelt = b""
        for start in reversed(range(len(ids))):
            if ids[start] >= self.eos_token_id or not self.tokens[ids[start]]:
                break
            spelt = self.tokens[ids[start]] + spelt
            if spelt == text:
                return ids[start:]
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


def _tokenizer_of(family: Family) -> LLTokenizer:
    with _building:
        if family not in _tokenizers:
            tokens = _Tokens(family.vocabulary, family.config.get_text_config().vocab_size)
            _tokenizers[family] = LLTokenizer(TokenizerWrapper(tokens))
        return _tokenizers[family]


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
    if not logits.sum().isfinite():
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
