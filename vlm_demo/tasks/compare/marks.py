"""Where two answers differ, and how sure the model was of each piece of one."""

import math
import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby, pairwise

from vlm_demo.core.events import Token
from vlm_demo.core.numbers import DIGITS
from vlm_demo.tasks.reply import Reply

Span = tuple[int, int]
# A number with its separators, one Chinese or Japanese character, or a word.
_WORD = re.compile(
    rf"(?<!\w)[-−]?{DIGITS}(?!\w)|[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|[%$€£<>]"
)
_EXACT_UP_TO_WORDS = 2000  # past this the exact match takes seconds


def differing_words(first: str, second: str) -> tuple[list[Span], list[Span]]:
    """The words of each text that the other lacks in that place, whatever their case."""
    words = list(_WORD.finditer(first)), list(_WORD.finditer(second))
    a, b = ([word[0].casefold() for word in side] for side in words)
    matcher = SequenceMatcher(None, a, b, autojunk=len(b) > _EXACT_UP_TO_WORDS)
    changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
    return (
        [word.span() for _, start, end, _, _ in changes for word in words[0][start:end]],
        [word.span() for _, _, _, start, end in changes for word in words[1][start:end]],
    )


@dataclass(frozen=True)
class Shade:
    span: Span  # in `reply.streamed`
    probability: float
    alternatives: tuple[tuple[str, float], ...]


def shades(reply: Reply) -> list[Shade]:
    """One for each token with text; tokens that spell one character between them share one."""
    groups = [
        (at, [token for _, token in run]) for at, run in groupby(reply.tokens, lambda t: t[0])
    ]
    return [
        Shade(
            (start, end),
            math.exp(sum(token.logprob for token in tokens)),
            tuple((spell(other), math.exp(other.logprob)) for other in tokens[0].alternatives),
        )
        for (start, tokens), (end, _) in pairwise([*groups, (len(reply.streamed), [])])
        if end > start
    ]


def spell(token: Token) -> str:
    return token.data.decode(errors="backslashreplace")
