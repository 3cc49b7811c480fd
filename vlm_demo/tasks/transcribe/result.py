"""What a transcription is asked for, and what it gives for each page."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from vlm_demo.core.options import ChatOptions

Method = Literal["model", "layout"]
MethodChoice = Literal["auto", "model", "layout"]


@dataclass(frozen=True)
class TranscribeOptions:
    method: MethodChoice = "auto"
    model: str | None = None  # None: the default for the hardware
    chat_options: ChatOptions = field(default_factory=ChatOptions)
    # A chat's answer length is far too short for a page, so that one is not used.
    max_tokens: int | None = None  # None: what suits the model's prompt


@dataclass(frozen=True)
class PageResult:
    page: int
    markdown: str = ""
    method: Method = "layout"  # what made the text
    fallback: bool = False  # the model was tried first, and failed
    blank: bool = False
    no_text: bool = False  # it has ink, such as a photo, but nothing that could be read
    cut_short: bool = False  # a reply was stopped, in a loop or at the token cap, and none passed
    rotation: int = 0  # degrees anticlockwise by which the page was turned upright
    notes: tuple[str, ...] = ()
    error: str | None = None  # `markdown` may still hold a part of the page
    model_failed: bool = False  # it raised an error, which may not happen next time
    language: str | None = None
    is_table: bool = False
    is_diagram: bool = False
    prompt_tokens: int = 0  # over all attempts
    completion_tokens: int = 0
    edition: str = ""  # of the layout method, if that made the text or called the page blank

    @property
    def finished(self) -> bool:
        """Whether another try would be wasted."""
        return self.error is None and not self.model_failed

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "PageResult":
        return cls(**{**record, "notes": tuple(record["notes"])})
