"""An answer as it builds up from a stream, and as it is finally reported."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from vlm_demo.backends.contract import Scaled
from vlm_demo.backends.remote.prompt import guess_tokens
from vlm_demo.core.errors import CutPromptError, VlmDemoError
from vlm_demo.core.events import Done, Event, FinishReason, Status, Text, Timings, Token, Usage
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions, Detail
from vlm_demo.history.record import Section
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.prompt.planning import Plan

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


@dataclass(frozen=True)
class SeenPicture:
    digest: str
    page: int
    printed: str
    caption: str
    scaled: Scaled


@dataclass(frozen=True)
class SeenPrompt:
    text: str
    context_tokens: int
    detail: Detail


@dataclass(frozen=True)
class Seen:
    """What the model saw: a plan, without its decoded pictures."""

    family: str
    pictures: tuple[SeenPicture, ...]
    higher_detail: Detail | None
    prompt: SeenPrompt | None = None  # never saved, as it can hold the text of a locked PDF
    id: str = field(default_factory=lambda: secrets.token_hex(6), compare=False)

    @classmethod
    def of(cls, plan: Plan) -> Self:
        pictures = tuple(
            SeenPicture(view.digest, view.page, view.printed, view.caption, scaled)
            for view, scaled in zip(plan.views, plan.prepared.pictures, strict=False)
        )
        prompt = SeenPrompt(plan.prepared.prompt, plan.spec.context_tokens, plan.request.detail)
        return cls(plan.spec.family, pictures, plan.higher_detail, prompt)


@dataclass
class Reply:
    model: str
    status: str = "Starting"
    streamed: str = ""
    tokens: list[tuple[int, Token]] = field(default_factory=list)  # with where each one starts
    prompt_tokens: int = 0
    pages: tuple[PageUsed, ...] = ()
    notes: list[str] = field(default_factory=list)
    done: Done | None = None
    error: VlmDemoError | None = None
    seen: Seen | None = None
    closed: bool = False  # its stream's thread may still have events on their way

    @property
    def text(self) -> str:
        return self.streamed.strip()

    @property
    def finished(self) -> bool:
        return self.done is not None or self.error is not None

    @property
    def answered(self) -> bool:
        return bool(self.text and self.done and self.done.finish_reason != "cancelled")

    def apply(self, event: ChatEvent | VlmDemoError) -> None:
        if self.closed:
            return
        match event:
            case Status():
                self.status = event.text
            case Plan():
                used = (PageUsed(view.file, view.page, view.time_s) for view in event.views)
                self.pages = tuple(dict.fromkeys(used))
                self.notes = list(event.notes)
                self.prompt_tokens = event.prepared.prompt_tokens
                self.seen = Seen.of(event)
            case Text():
                self.streamed += event.text
            case Token():
                self.tokens.append((len(self.streamed), event))
            case Done():
                self.done = event
            case CutPromptError():
                self.error, self.streamed, self.tokens = event, "", []
            case VlmDemoError():
                self.error = event

    def start_over(self) -> None:
        vars(self).update(vars(Reply(self.model)))

    def stop(self) -> None:
        """Close it for good, even if its reader did not wait for the stream's last event."""
        self.closed = True
        if not self.finished:
            self.done = self.as_stopped()

    def as_stopped(self) -> Done:
        """A server may send text with no tokens, and counts them only at the end."""
        count = len(self.tokens) or guess_tokens(self.streamed)
        return Done("cancelled", Usage(self.prompt_tokens, count), Timings())

    def answer(self) -> Answer:
        self.stop()
        if self.done is None:
            raise self.error or VlmDemoError("The answer did not finish.")
        done = self.done
        notes = tuple(self.notes)
        return Answer(
            self.text, done.finish_reason, done.usage, done.timings, self.pages, notes, self.model
        )


@dataclass(frozen=True)
class Annotations:
    """What the page shows with an answer beyond the reply itself, so that its downloads can too."""

    remarks: tuple[str, ...] = ()
    data: Mapping[str, Any] = field(default_factory=dict)  # the same, as fields of its JSON
    html: str = ""  # the text with marks on it

    def __add__(self, other: "Annotations") -> "Annotations":
        data = {**self.data, **other.data}
        return Annotations(self.remarks + other.remarks, data, other.html or self.html)


def as_json(answer: Answer) -> dict[str, Any]:
    return {
        "answer": answer.text,
        "finish_reason": answer.finish_reason,
        # Not cached_tokens: on a shared server it would hint at what other people have asked.
        "usage": {
            "prompt_tokens": answer.usage.prompt_tokens,
            "completion_tokens": answer.usage.completion_tokens,
        },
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


def reply_json(reply: Reply) -> dict[str, Any]:
    """What a reply cost and what it saw, or why it failed; without its text."""
    if reply.error:
        return {"model": reply.model, "error": str(reply.error)}
    return {name: value for name, value in as_json(reply.answer()).items() if name != "answer"}


def question_json(question: Message) -> dict[str, Any]:
    files = question.attachments
    return {
        "question": question.text,
        "files": [file.name for file in files],
        "picked": [{"file": file.name, "pages": list(file.pages)} for file in files if file.pages],
    }


def answer_json(reply: Reply, options: ChatOptions, shown: Annotations) -> dict[str, Any]:
    settings = settings_json(options)
    return {"answer": reply.text, **reply_json(reply), "settings": settings, **shown.data}


def settings_json(options: ChatOptions) -> dict[str, Any]:
    """Both exported and saved, so no field may ever go."""
    return {
        "detail": options.detail,
        "system": options.system,
        "pictures_only": options.pictures_only,
        "max_tokens": options.sampling.max_tokens,
        "temperature": options.sampling.temperature,
        "top_p": options.sampling.top_p,
        "seed": options.sampling.seed,
    }


def describe_ending(reply: Reply) -> tuple[str, ...]:
    ending = reply.error or (reply.done and summarise_run(reply.done))
    return (f"{reply.model} · {ending}",) if ending else ()


def question_section(question: Message, notes: Sequence[str] = ()) -> Section:
    files = question.attachments
    picked = [f"Pages picked in {f.name}: {format_pages(f.pages)}" for f in files if f.pages]
    return Section("Question", question.text, (*picked, *notes), files=files, role="question")


def answer_section(heading: str, reply: Reply, shown: Annotations, *notes: str) -> Section:
    remarks = (*shown.remarks, *describe_ending(reply), *notes)
    return Section(heading, reply.text, remarks, html=shown.html)
