"""An answer as it builds up from a stream, and as it is finally reported."""

from dataclasses import dataclass, field
from typing import Any

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Done, Event, FinishReason, Status, Text, Timings, Token, Usage
from vlm_demo.tasks.planning import Plan

ChatEvent = Event | Plan


@dataclass(frozen=True)
class PageUsed:
    file: str
    page: int  # from 1; for a video, the number of the sampled frame
    time_s: float | None = None  # only for a video


@dataclass(frozen=True)
class Answer:
    """A finished answer, with what it cost and what it was based on."""

    text: str
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    pages: tuple[PageUsed, ...]
    notes: tuple[str, ...]
    model: str


@dataclass
class Reply:
    model: str
    status: str = "Starting"
    streamed: str = ""
    tokens: int = 0
    prompt_tokens: int = 0
    pages: tuple[PageUsed, ...] = ()
    notes: list[str] = field(default_factory=list)
    done: Done | None = None
    error: str | None = None

    @property
    def text(self) -> str:
        return self.streamed.strip()

    @property
    def finished(self) -> bool:
        return self.done is not None or self.error is not None

    def apply(self, event: ChatEvent | VlmDemoError) -> None:
        match event:
            case Status():
                self.status = event.text
            case Plan():
                used = (PageUsed(view.file, view.page, view.time_s) for view in event.views)
                self.pages = tuple(dict.fromkeys(used))
                self.notes = list(event.notes)
                self.prompt_tokens = event.prepared.prompt_tokens
            case Text():
                self.streamed += event.text
            case Token():
                self.tokens += 1
            case Done():
                self.done = event
            case VlmDemoError():
                self.error = str(event)

    def stop(self) -> None:
        """Close a reply whose reader did not wait for the stream's last event."""
        if not self.finished:
            self.done = Done("cancelled", Usage(self.prompt_tokens, self.tokens), Timings())

    def answer(self) -> Answer:
        self.stop()
        if self.done is None:
            raise VlmDemoError(self.error)
        done = self.done
        notes = tuple(self.notes)
        return Answer(
            self.text, done.finish_reason, done.usage, done.timings, self.pages, notes, self.model
        )


def as_json(answer: Answer) -> dict[str, Any]:
    return {
        "answer": answer.text,
        "finish_reason": answer.finish_reason,
        "usage": vars(answer.usage),
        "timings": {name: round(value, 3) for name, value in vars(answer.timings).items()},
        "pages": [
            {name: value for name, value in vars(page).items() if value is not None}
            for page in answer.pages
        ],
        "notes": list(answer.notes),
        "model": answer.model,
    }


def summarise_run(done: Done) -> str:
    """The line under an answer."""
    count = done.usage.completion_tokens
    facts = [f"{count:,} token{'' if count == 1 else 's'}"]
    if done.timings.first_token_s:
        facts.append(f"first token in {done.timings.first_token_s:.1f} s")
    if done.timings.tokens_per_s:
        facts.append(f"{done.timings.tokens_per_s:.1f} tokens/s")
    endings = {
        "stop": "complete",
        "length": "cut short at the length limit",
        "cancelled": "stopped",
    }
    return " · ".join([*facts, endings[done.finish_reason]])
