"""Follows one answer through its grammar, and rules out the tokens that would leave it."""

import threading
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from vlm_demo.backends.constraints.grammar import ConstraintError, cause, checked_grammar, subject
from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family
from vlm_demo.backends.families.vocabulary import Vocabulary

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
