"""One row of a dataset, whatever format it came in."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_demo.prompt.verbatim import Said


@dataclass(frozen=True)
class Media:
    """One file, named as the dataset names it, or the frames of one video."""

    names: tuple[str, ...]
    is_frames: bool = False


def names_in(turn: Said[Media]) -> list[str]:
    return [name for media in turn.files for name in media.names]


@dataclass(frozen=True)
class Row:
    id: str | int
    turns: tuple[Said[Media], ...] = ()  # the last is the question
    labels: tuple[str, ...] = ()  # each answer that counts as right
    system: str = ""
    is_placed: bool = False  # placeholders in the text say where the files go
    problem: str = ""  # why it cannot be asked
    unread: tuple[tuple[str, str], ...] = ()  # each column that lost to another, and the other
    options: Mapping[str, str] = field(default_factory=dict)  # by letter; the question lists them
    place: int = 0  # among its shard's rows, from 1, whichever of them are selected
    is_retry: bool = False

    @property
    def question(self) -> str:
        return self.turns[-1].text if self.turns else ""

    @property
    def files(self) -> list[str]:
        return [name for turn in self.turns for name in names_in(turn)]

    @property
    def columns(self) -> dict[str, Any]:
        """What the output repeats of it."""
        return {
            "id": self.id,
            "label": self.labels[0] if self.labels else "",
            **({"labels": list(self.labels)} if len(self.labels) > 1 else {}),
            "question": self.question,
            "files": self.files,
        }

    @property
    def context(self) -> str:
        """A digest of the rest."""
        rest = [self.system, [turn.text for turn in self.turns[:-1]], self.labels]
        return hashlib.sha256(ascii(rest).encode()).hexdigest()[:16]

    def followed_by(self, instruction: str) -> "Row":
        """With the instruction on a line of its own after the question."""
        if not instruction:
            return self
        *earlier, last = self.turns
        addition = f"\n{instruction}" if last.text else instruction
        return replace(self, turns=(*earlier, Said("user", (*last.parts, addition))))
