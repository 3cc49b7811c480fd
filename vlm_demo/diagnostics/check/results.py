"""What a run found. These are the fields of the command's JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    model: str
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Speed:
    model: str
    engine: str
    prompt_tokens: int  # of the one user's page
    first_token_s: float
    tokens_per_s: float
    eight_users_tokens_per_s: float | None
    peak_memory_bytes: int


@dataclass
class Results:
    device: str
    dtype: str
    versions: dict[str, str]
    checks: list[Check] = field(default_factory=list)
    speed: list[Speed] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


class Fault(Exception):
    """A check has failed, and the message says how."""
