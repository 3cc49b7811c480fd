"""What a user may change from one question to the next."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits

Detail = Literal["low", "medium", "high"]
DETAILS: tuple[Detail, ...] = get_args(Detail)


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 512
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0  # 0 keeps only the likeliest token
    seed: int | None = None
    top_k: int = 0  # 0 keeps every token
    presence_penalty: float = 0.0  # this and the next count the answer's tokens, as OpenAI's do
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None  # None: the checkpoint's own
    stop: tuple[str, ...] = ()  # the answer ends just before the first of these
    json_schema: str = ""  # as JSON text; enforced while decoding
    regex: str = ""  # the whole answer matches it; enforced while decoding

    def check(self, limits: Limits) -> None:
        if not 1 <= self.max_tokens <= limits.new_tokens:
            raise InputError(
                f"The answer length must be from 1 to the limit of {limits.new_tokens:,} tokens,"
                f" not {self.max_tokens:,}."
            )
        if not (math.isfinite(self.temperature) and 0 <= self.temperature <= 2):
            raise InputError(f"The temperature must be from 0 to 2, not {self.temperature:g}.")
        if not 0 <= self.top_p <= 1:
            raise InputError(f"Top-p must be from 0 to 1, not {self.top_p:g}.")
        if self.seed is not None and not -(2**63) <= self.seed < 2**63:
            raise InputError("The seed must be a whole number that fits in 64 bits.")


@dataclass(frozen=True)
class ChatOptions:
    sampling: Sampling = Sampling()
    detail: Detail | None = None  # None: the backend's default for its device
    system: str = ""
    pictures_only: bool = False
