"""From a document to its fields' values, each with its source."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vlm_demo.core.events import Status, Usage
from vlm_demo.core.messages import Attachment
from vlm_demo.core.options import ChatOptions
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import Detail
from vlm_demo.tasks.streams import Action


@dataclass(frozen=True)
class Extraction:
    details: dict[str, Detail]
    habits: list[str]  # what this document shows, for `settle` to apply to others
    notes: tuple[str, ...]
    pages: tuple[tuple[str, int], ...]  # those that were read, each with its file's name
    prompt: str  # the first
    usage: Usage  # of all its requests

    @property
    def values(self) -> dict[str, Any]:
        return {name: detail["value"] for name, detail in self.details.items()}


def extract(
    chat: ChatTask,
    model: str,
    files: Sequence[Attachment],
    fields: Sequence[Field],
    options: ChatOptions,
    passwords: Mapping[str, str],
    action: Action,
    instruction: str = "",
) -> Generator[Status, None, Extraction | None]:
    """The files are one document. None if it is cancelled."""
    raise NotImplementedError
