"""What a user may change from one question to the next."""

from dataclasses import dataclass
from typing import Literal, get_args

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits

Detail = Literal["low", "medium", "high"]
DETAILS: tuple[Detail, ...] = get_args(Detail)

MAX_STOPS = 16
MAX_STOP_CHARS = 1_000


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
        for name, value, least, most in [
            ("The temperature", self.temperature, 0, 2),
            ("Top-p", self.top_p, 0, 1),
            ("The presence penalty", self.presence_penalty, -2, 2),
            ("The frequency penalty", self.frequency_penalty, -2, 2),
            ("The repetition penalty", self.repetition_penalty, 0.1, 10),
        ]:
            if value is not None and not least <= value <= most:  # NaN fails too
                raise InputError(f"{name} must be from {least} to {most}, not {value:g}.")
        if not (isinstance(self.top_k, int) and self.top_k >= 0):
            raise InputError(f"Top-k must be a whole number, 0 or more, not {self.top_k}.")
        if self.seed is not None and not -(2**63) <= self.seed < 2**63:
            raise InputError("The seed must be a whole number that fits in 64 bits.")
        self._check_texts(limits)

    def _check_texts(self, limits: Limits) -> None:
        if len(self.stop) > MAX_STOPS:
            raise InputError(f"Give at most {MAX_STOPS} stop strings, not {len(self.stop):,}.")
        if not all(1 <= len(stop) <= MAX_STOP_CHARS for stop in self.stop):
            raise InputError(f"A stop string must have from 1 to {MAX_STOP_CHARS:,} characters.")
        if self.json_schema and self.regex:
            raise InputError("Give a JSON schema or a regex, not both.")
        for name, text in [("The JSON schema", self.json_schema), ("The regex", self.regex)]:
            if len(text) > limits.message_chars:
                raise InputError(
                    f"{name} has {len(text):,} characters, over the limit of"
                    f" {limits.message_chars:,}; shorten it."
                )


@dataclass(frozen=True)
class ChatOptions:
    sampling: Sampling = Sampling()
    detail: Detail | None = None  # None: the backend's default for its device
    system: str = ""
    pictures_only: bool = False
