"""What a stream yields. Every event pickles, so a stream can cross a process boundary."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Status:
    """What is happening now, such as "Reading page 2 of 3". Repeated as a heartbeat."""

    text: str


@dataclass(frozen=True)
class Text:
    """The next piece of the answer, always whole characters."""

    text: str


@dataclass(frozen=True)
class Token:
    """One generated token, with its log-probability before temperature, penalties and masks.

    One that lies wholly inside a stop string is counted in `Usage`, but not sent.
    """

    id: int
    data: bytes
    logprob: float
    alternatives: tuple["Token", ...] = ()


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # of the prompt, reused from earlier requests


@dataclass(frozen=True)
class Timings:
    """Measured from when the loaded model takes up the request; zero with no token to time."""

    first_token_s: float = 0.0
    tokens_per_s: float = 0.0


@dataclass(frozen=True)
class Done:
    """The last event of every stream that does not raise."""

    finish_reason: FinishReason
    usage: Usage
    timings: Timings


Event = Status | Text | Token | Done
