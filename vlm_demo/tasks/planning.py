"""From messages to one request, with an account of what was scaled or left out."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

from vlm_demo.backends.contract import Backend, Prepared, Request, Scaled, Spec, Turn
from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import DETAILS, ChatOptions, Detail
from vlm_demo.tasks.files import Files
from vlm_demo.tasks.fitting import Fitter, Pages, Round
from vlm_demo.tasks.sources import PageSource, Source, VideoSource, View, share_pages

_MENTION_BELOW_SCALE = 0.75
_WARN_BELOW_SCALE = 0.4


@dataclass(frozen=True)
class Framing:
    """What other tasks add to a plain chat request."""

    lead: str = ""  # text ahead of the last message's pictures
    answer_prefix: str = ""
    top_logprobs: int = 0
    background: bool = False
    peer: Spec | None = None  # a second model, whose limits on pictures apply too
    only: Pages | None = None  # the pages that the peer has room for


@dataclass(frozen=True)
class Plan:
    spec: Spec
    request: Request
    prepared: Prepared
    views: tuple[View, ...]  # one for each of prepared.pictures
    notes: tuple[str, ...]

    @property
    def pages(self) -> Pages:
        return frozenset((view.digest, view.page) for view in self.views)

    @property
    def higher_detail(self) -> Detail | None:
        """The next level that would show this model more, if there are pictures to show."""
        above = DETAILS[DETAILS.index(self.request.detail) + 1 :]
        return next((d for d in above if d in self.spec.details), None) if self.views else None


@dataclass(frozen=True)
class Planner:
    files: Files
    auto_pages: int

    def plan(
        self,
        backend: Backend,
        messages: Sequence[Message],
        options: ChatOptions,
        passwords: Mapping[str, str],
        framing: Framing = Framing(),
    ) -> Generator[Status, None, Plan]:
        """Plan the answer to the last message, reporting progress on the way."""
        spec = backend.spec
        detail = options.detail or spec.default_detail
        notes = list(spec.notes)
        specs = [spec, framing.peer or spec]
        forgetful = next((each for each in specs if each.single_picture), None)
        max_frames = min(each.max_frames for each in specs)
        questions = _pair_up(messages)
        newest = next((q for q, _ in reversed(questions) if q.attachments), None)
        rounds = []
        for question, answer in questions:
            round_ = Round(question.text, answer)
            rounds.append(round_)
            if forgetful and question is not newest:
                notes += [_superseded(file, forgetful) for file in question.attachments]
                continue
            for attachment, pages in self._pages(question.attachments):
                yield Status(f"Opening {attachment.name}")
                try:
                    file = self.files.open(attachment, passwords)
                    round_.sources.append(
                        VideoSource(file, max_frames)
                        if attachment.kind == "video"
                        else PageSource(file, pages, backend, detail, not options.pictures_only)
                    )
                except InputError as error:
                    if question is messages[-1]:
                        raise
                    notes.append(f"{error} It was left out.")

        system = (Turn("system", (options.system,)),) if options.system.strip() else ()
        blank = Request(
            system,
            detail,
            options.sampling,
            top_logprobs=framing.top_logprobs,
            answer_prefix=framing.answer_prefix,
            background=framing.background,
        )
        rounds[-1].lead = framing.lead
        fitter = Fitter(backend, blank, rounds, framing.only)
        yield from fitter.fill()
        request = fitter.request()
        prepared = backend.prepare(request)
        sources = [source for round_ in rounds for source in round_.sources]
        views = tuple(view for source in sources for view in source.views())
        cause = _no_room(spec) if framing.only is None else "the two sides do not both have room"
        notes += [note for source in sources for note in _source_notes(source, cause)]
        notes += _turn_notes(rounds, spec)
        notes += _picture_notes(views, prepared.pictures, spec, messages[-1])
        return Plan(spec, request, prepared, views, tuple(dict.fromkeys(notes)))

    def _pages(self, attachments: Sequence[Attachment]) -> list[tuple[Attachment, Sequence[int]]]:
        open_ended = [a.page_count for a in attachments if a.pages is None and a.page_count > 1]
        shares = iter(share_pages(open_ended, self.auto_pages))
        return [
            (a, a.pages or range(1, (next(shares) if a.page_count > 1 else 1) + 1))
            for a in attachments
        ]


def _pair_up(messages: Sequence[Message]) -> list[tuple[Message, str | None]]:
    followers = [*messages[1:], None]
    return [
        (message, after.text if after and after.role == "assistant" else None)
        for message, after in zip(messages, followers, strict=True)
        if message.role == "user"
    ]


def _superseded(attachment: Attachment, spec: Spec) -> str:
    return f"Left out {attachment.name}: {spec.family} is shown only the newest message's pictures."


def _no_room(spec: Spec) -> str:
    return f"no room in the model's context of {spec.context_tokens:,} tokens"


def _source_notes(source: Source, cause: str) -> list[str]:
    notes = [*source.file.media.notes, *source.unreadable.values()]
    notes += [piece.note for piece in source.pieces if piece.note]
    if source.dropped:
        notes.append(f"Left out {source.describe(source.dropped)}: {cause}.")
    return notes + source.coverage_notes()


def _turn_notes(rounds: Sequence[Round], spec: Spec) -> list[str]:
    dropped = sum(round_.answer is not None and not round_.kept for round_ in rounds)
    if not dropped:
        return []
    which = "question and its answer" if dropped == 1 else f"{dropped} questions and their answers"
    return [f"Left out the first {which}: {_no_room(spec)}."]


def _picture_notes(
    views: Sequence[View], shapes: Sequence[Scaled], spec: Spec, question: Message
) -> list[str]:
    notes = []
    if spec.single_picture and len(views) > 1:
        notes.append(f"{spec.family} was trained on one picture at a time and may mix these up.")
    # Scaling is told once, in the answer that first reads the picture.
    untold = {attachment.digest for attachment in question.attachments}
    for view, scaled in zip(views, shapes, strict=True):
        if view.full_size is None or view.digest not in untold:
            continue
        (width, height), (new_width, new_height) = view.full_size, scaled.size
        scale = min(new_width / width, new_height / height)
        if scale < _MENTION_BELOW_SCALE:
            untold.remove(view.digest)
            warning = "; small text may be unreadable" if scale < _WARN_BELOW_SCALE else ""
            notes.append(
                f"Scaled {view.caption} from {width:.0f}×{height:.0f}"
                f" to {new_width}×{new_height} pixels{warning}."
            )
    return notes
