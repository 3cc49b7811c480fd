"""An answer as it builds up from a stream, and as it is finally reported."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from vlm_demo.backends.contract import Scaled
from vlm_demo.backends.remote.prompt import guess_tokens
from vlm_demo.core.errors import CutPromptError, VlmDemoError
from vlm_demo.core.events import Done, Event, FinishReason, Status, Text, Timings, Token, Usage
from vlm_demo.core.options import Detail
from vlm_demo.core.verdict import Confidence, Evidence, Verdict
from vlm_demo.media.geometry import Box
from vlm_demo.prompt.planning import Plan
from vlm_demo.prompt.sources import SentPassage
from vlm_demo.tasks.streams import Action, merge

ChatEvent = Event | Plan | Verdict
_ENDINGS = {"stop": "complete", "length": "cut short at the length limit", "cancelled": "stopped"}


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
    confidence: Confidence | None = None  # None if there was no writing to check it against
    reasons: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    second_opinion: str = ""  # an extractive reader's, not the model's


@dataclass(frozen=True)
class SeenPicture:
    digest: str
    page: int
    printed: str
    caption: str
    scaled: Scaled
    box: Box | None = None  # the part of the page that it shows, if not all


@dataclass(frozen=True)
class Seen:
    """What the model saw: a plan, without its decoded pictures."""

    family: str
    pictures: tuple[SeenPicture, ...]
    higher_detail: Detail | None
    passages: tuple[SentPassage, ...] = ()  # parts of pages that went as text
    # The rest is never saved, as the prompt can hold the text of a locked PDF.
    prompt: str | None = None
    context_tokens: int = 0
    detail: Detail | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(6), compare=False)

    @classmethod
    def of(cls, plan: Plan) -> Self:
        pictures = tuple(
            SeenPicture(view.digest, view.page, view.printed, view.caption, scaled, view.box)
            for view, scaled in zip(plan.views, plan.prepared.pictures, strict=False)
        )
        unsaved = plan.prepared.prompt, plan.spec.context_tokens, plan.request.detail
        return cls(plan.spec.family, pictures, plan.higher_detail, plan.passages, *unsaved)

    @property
    def pages(self) -> dict[tuple[str, int], str]:
        """The printed number, if it differs, by the digest and page of all that was read."""
        parts: list[SeenPicture | SentPassage] = [*self.passages, *self.pictures]
        return {(part.digest, part.page): part.printed for part in parts}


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
    verdict: Verdict | None = None  # it comes after `done`
    checking: bool = False  # between the two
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
                self.checking = bool(self.done and event.text)
            case Plan():
                used = [PageUsed(passage.file, passage.page) for passage in event.passages]
                used += [PageUsed(view.file, view.page, view.time_s) for view in event.views]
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
            case Verdict():
                self.verdict, self.checking = event, False
            case CutPromptError():
                self.error, self.streamed, self.tokens = event, "", []
            case VlmDemoError():
                self.error = event

    def become(self, other: "Reply") -> None:
        if not self.closed:
            vars(self).update(vars(other))

    def stop(self) -> None:
        """Close it for good, even if its reader did not wait for the stream's last event."""
        self.closed, self.checking = True, False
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
        done, verdict = self.done, self.verdict
        notes = tuple(self.notes)
        answer = Answer(
            self.text, done.finish_reason, done.usage, done.timings, self.pages, notes, self.model
        )
        if verdict is None:
            return answer
        return replace(
            answer,
            confidence=verdict.confidence,
            reasons=verdict.reasons,
            evidence=verdict.evidence,
            second_opinion=verdict.second_opinion,
        )


def follow(work: Sequence[tuple[Any, Iterable[Any]]], action: Action) -> Iterator[list[Plan]]:
    """`apply` each stream's events to its reply. Yields several times a second, with new plans."""
    for arrivals in merge({index: events for index, (_, events) in enumerate(work)}, action):
        for index, event in arrivals:
            work[index][0].apply(event)
        yield [event for _, event in arrivals if isinstance(event, Plan)]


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
        **verdict_json(answer),
    }


def verdict_json(checked: Answer | Verdict | None) -> dict[str, Any]:
    """Empty for an answer that was not checked."""
    if checked is None or checked.confidence is None:
        return {}
    return {
        "confidence": checked.confidence,
        "reasons": list(checked.reasons),
        "evidence": [each.as_json() for each in checked.evidence],
    } | ({"second_opinion": checked.second_opinion} if checked.second_opinion else {})


def summarise_run(done: Done) -> str:
    """The line under an answer."""
    count = done.usage.completion_tokens
    facts = [f"{count:,} token{'' if count == 1 else 's'}"]
    if done.timings.first_token_s:
        facts.append(f"first token in {done.timings.first_token_s:.1f} s")
    if done.timings.tokens_per_s:
        facts.append(f"{done.timings.tokens_per_s:.1f} tokens/s")
    return " · ".join([*facts, _ENDINGS[done.finish_reason]])
