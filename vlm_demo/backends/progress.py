"""How slow work (downloading, waiting for memory, loading) reports and is called off."""

from collections.abc import Callable
from dataclasses import dataclass

POLL_S = 0.05


class Abandoned(Exception):
    """Nobody wants the result any more."""


@dataclass(frozen=True)
class Progress:
    name: str  # of the model, as the user gave it
    report: Callable[[str], None]
    wanted: Callable[[], bool] = lambda: True

    def check(self) -> None:
        if not self.wanted():
            raise Abandoned
