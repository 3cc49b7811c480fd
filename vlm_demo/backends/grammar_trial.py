"""A script that tries the grammar on its input, and prints what is wrong with it, if anything.

It runs in a process of its own, because llguidance cannot be interrupted, and some short patterns
take it minutes or gigabytes. It imports nothing of ours, so that it starts at once.
"""

import random
import sys
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_CPU_SECONDS = 2
_MEMORY_BYTES = 512 * 2**20
_STEPS = 64


class _Bytes:
    """A tokenizer with one token for each byte."""

    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    eos_token_id = 256
    bos_token_id = None
    special_token_ids = (eos_token_id,)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _limit_resources() -> None:
    with suppress(ImportError):  # Windows has only the caller's timeout
        import resource

        for kind, most in [
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_CPU, _CPU_SECONDS),
            (resource.RLIMIT_AS, _MEMORY_BYTES),
        ]:
            with suppress(ValueError, OSError):  # macOS does not limit memory
                resource.setrlimit(kind, (most, most))


def _fault(grammar: str) -> str:
    """Writes the start of a random answer too, as much of the work is put off until then."""
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes()))
    matcher = LLMatcher(
        tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
    )
    chance = random.Random(0)
    for _ in range(_STEPS):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        if matcher.is_error():
            break
        if not allowed:
            return "" if matcher.is_accepting() else "NoExtension"
        matcher.consume_token(chance.choice(allowed))
    return matcher.get_error() or "\n".join(matcher.get_grammar_warnings())


if __name__ == "__main__":
    _limit_resources()
    sys.stdout.buffer.write(_fault(sys.stdin.buffer.read().decode()).encode())
