"""From messages to one request, with an account of what was scaled or left out."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from vlm_demo.backends.contract import Backend, Prepared, PromptTurn, Request, Scaled, Spec
from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Status
from vlm_demo.core.keyring import owner_of
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import DETAILS, ChatOptions, Detail
from vlm_demo.documents.documents import Documents
from vlm_demo.prompt.files import Files, OpenFile
from vlm_demo.prompt.fitting import Fitter, Pages, Round
from vlm_demo.prompt.page_search import Choice, PageSearch
from vlm_demo.prompt.sources import PageSource, Source, VideoSource, View

_ON_A_CPU = 4  # pages, where each takes seconds to read
_MENTION_BELOW_SCALE = 0.75
_WARN_BELOW_SCALE = 0.4
_REFUSED = "the server has no room for a longer prompt"


@dataclass(frozen=True)
class Framing:
    """What other tasks add to a plain chat request."""

    lead: str = ""  # text ahead of the last message's pictures
    answer_prefix: str = ""
    top_logprobs: int = 0
    background: bool = False
    peer: Spec | None = None  # a second model, whose limits on pictures apply too
    only: Pages | None = None  # the pages that the peer has room for
    asked: str = ""  # the user's own question, which chooses the pages, if the message adds to it
    most_tokens: int | None = None  # of the prompt, once a server has refused a longer one


@dataclass(frozen=True)
class Plan:
    spec: Spec
    request: Request
    prepared: Prepared
    views: tuple[View, ...]  # one for each of prepared.pictures
    notes: tuple[str, ...]
    # Plans the same question in at most so many tokens. None if nothing may be left out.
    within: Callable[[int], Generator[Status, None, "Plan"]] | None = field(
        default=None, compare=False, repr=False
    )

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
    documents: Documents = field(default_factory=Documents)
    spares_pages: Callable[[], bool] = lambda: False  # true where each page is slow to read

    def plan(
        self,
        backend: Backend,
        messages: Sequence[Message],
        options: ChatOptions,
        passwords: Mapping[str, str],
        framing: Framing = Framing(),
    ) -> Generator[Status, None, Plan]:
        """Plan the answer to the last message, reporting progress on the way."""
        draft = _Draft(self, backend, messages, options, passwords, framing)
        plan = yield from draft.plan()
        # A short document that overflows the context is searched too, so the right pages stay.
        crowded = {
            source.file.attachment.digest
            for source in draft.newest_sources
            if isinstance(source, PageSource)
            and is_open_ended(source.file.attachment)
            and source.dropped
            and not source.choice
        }
        if crowded and not framing.background:
            draft = _Draft(self, backend, messages, options, passwords, framing, crowded)
            plan = yield from draft.plan()

        def within(tokens: int) -> Generator[Status, None, Plan]:
            smaller = replace(framing, most_tokens=tokens)
            return self.plan(backend, messages, options, passwords, smaller)

        return replace(plan, within=within)


@dataclass
class _Draft:
    """One attempt at a plan."""

    planner: Planner
    backend: Backend
    messages: Sequence[Message]
    options: ChatOptions
    passwords: Mapping[str, str]
    framing: Framing
    crowded: Set[str] = frozenset()  # digests of documents to search however short they are

    def __post_init__(self) -> None:
        self._spec = self.backend.spec
        self._specs = [self._spec, self.framing.peer or self._spec]
        self._detail = self.options.detail or self._spec.default_detail
        self._notes = list(self._spec.notes)
        pairs = _pair_up(self.messages)
        self._questions = [question for question, _ in pairs]
        self._rounds = [Round(question.text, answer) for question, answer in pairs]

    @property
    def newest_sources(self) -> list[Source]:
        return next((r.sources for r in reversed(self._rounds) if r.sources), [])

    def plan(self) -> Generator[Status, None, Plan]:
        spec, rounds, framing, notes = self._spec, self._rounds, self.framing, self._notes
        for turn in range(len(rounds)):
            yield from self._open_files(turn)
        rounds[-1].lead = framing.lead
        blank = blank_request(spec, self.options, self.passwords, framing)
        fitter = Fitter(self.backend, blank, rounds, framing.only, framing.most_tokens)
        yield from fitter.fill()
        request = fitter.request()
        prepared = self.backend.prepare(request)
        sources = [source for round_ in rounds for source in round_.sources]
        views = tuple(view for source in sources for view in source.views())
        no_room = _REFUSED if framing.most_tokens else _no_room(spec)
        cause = no_room if framing.only is None else "the two sides do not both have room"
        notes += [note for source in sources for note in _source_notes(source, cause)]
        notes += _turn_notes(rounds, no_room)
        notes += _picture_notes(views, prepared.pictures, spec, self.messages[-1])
        return Plan(spec, request, prepared, views, tuple(dict.fromkeys(notes)))

    def _open_files(self, turn: int) -> Iterator[Status]:
        question = self._questions[turn]
        if not question.attachments:
            return
        later = [file for each in self._questions[turn + 1 :] for file in each.attachments]
        forgetful = next((spec for spec in self._specs if spec.single_picture), None)
        if forgetful and later:
            self._notes += [_superseded(file, forgetful) for file in question.attachments]
            return
        planner = self.planner
        shares = page_shares(question.attachments, planner.auto_pages, planner.spares_pages())
        for attachment, share in zip(question.attachments, shares, strict=True):
            is_searched = share < attachment.page_count or (
                attachment.digest in self.crowded and is_open_ended(attachment)
            )
            is_back_later = any(file.digest == attachment.digest for file in later)
            if is_searched and (self.framing.background or is_back_later):
                continue  # its pages depend on a question not yet typed, or on the later message
            yield Status(f"Opening {attachment.name}")
            try:
                file = planner.files.open(attachment, self.passwords)
                choice = (yield from self._choose(file, share, turn)) if is_searched else None
                # Pages stand beside the question that chose them, unless newer files came since.
                place = -1 - choice.asked_ago if choice and not later else turn
                self._rounds[place].sources.append(self._source(file, choice))
            except InputError as error:
                if question is self.messages[-1]:
                    raise
                self._notes.append(f"{error} It was left out.")

    def _choose(self, file: OpenFile, count: int, turn: int) -> Generator[Status, None, Choice]:
        *earlier, last = (question.text for question in self._questions[turn:])
        search = PageSearch(self.planner.documents, file, count)
        return (yield from search.follow([*earlier, self.framing.asked or last]))

    def _source(self, file: OpenFile, choice: Choice | None) -> Source:
        if file.attachment.kind == "video":
            return VideoSource(file, min(spec.max_frames for spec in self._specs))
        documents, with_text = self.planner.documents, not self.options.pictures_only
        return PageSource(file, choice, documents, self.backend, self._detail, with_text)


def blank_request(
    spec: Spec, options: ChatOptions, passwords: Mapping[str, str], framing: Framing
) -> Request:
    """With the options and any system prompt, and no message yet."""
    return Request(
        (PromptTurn("system", (options.system,)),) if options.system.strip() else (),
        options.detail or spec.default_detail,
        options.sampling,
        top_logprobs=framing.top_logprobs,
        answer_prefix=framing.answer_prefix,
        background=framing.background,
        owner=owner_of(passwords),
    )


def page_shares(attachments: Sequence[Attachment], most: int, on_cpu: bool) -> list[int]:
    """For each attachment, how many pages are read if none are picked."""
    counts = [a.page_count for a in attachments if is_open_ended(a)]
    total = min(most, max(_ON_A_CPU, 2 * len(counts))) if on_cpu else most
    shares = iter(share_pages(counts, total))
    return [next(shares) if is_open_ended(a) else a.page_count for a in attachments]


def is_open_ended(attachment: Attachment) -> bool:
    return attachment.pages is None and attachment.page_count > 1


def share_pages(page_counts: Sequence[int], total: int) -> list[int]:
    """Deal `total` pages among files, at least one each; short files leave theirs to the rest."""
    shares = [1] * len(page_counts)
    for depth in range(2, total + 1):
        for index, count in enumerate(page_counts):
            if count >= depth and sum(shares) < total:
                shares[index] += 1
    return shares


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


def _turn_notes(rounds: Sequence[Round], cause: str) -> list[str]:
    dropped = sum(round_.answer is not None and not round_.kept for round_ in rounds)
    if not dropped:
        return []
    which = "question and its answer" if dropped == 1 else f"{dropped} questions and their answers"
    return [f"Left out the first {which}: {cause}."]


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
