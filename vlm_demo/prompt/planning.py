"""From messages to one request, with an account of what was scaled or left out."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from vlm_demo.backends.contract import Backend, Prepared, PromptTurn, Request, Scaled, Spec
from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Attachment, Message, owner_of
from vlm_demo.core.options import DETAILS, ChatOptions, Detail
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.matches import find_matches, reread, without_subject
from vlm_demo.documents.reader import Reader, is_english
from vlm_demo.documents.search.loader import Loader
from vlm_demo.documents.search.matcher import Matcher
from vlm_demo.prompt.excerpts import ASKING, ExcerptSource, Ground, Grounds, cut_pages
from vlm_demo.prompt.files import Files, OpenFile
from vlm_demo.prompt.fitting import Fitter, Pages, Round, rounds_of
from vlm_demo.prompt.page_search import FoundPages, PageSearch
from vlm_demo.prompt.sources import PageSource, SentPassage, SentPicture, Source, VideoSource

_ON_A_CPU = 4  # pages, where each takes seconds to read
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
    asked: str = ""  # the user's own question, which chooses the pages, if the message adds to it
    most_tokens: int | None = None  # of the prompt, once a server has refused a longer one
    checked: bool = True  # whether a `Verdict` follows the answer
    whole_pages: bool = False  # never passages in their place


@dataclass(frozen=True)
class Plan:
    spec: Spec
    request: Request
    prepared: Prepared
    views: tuple[SentPicture, ...]  # one for each of prepared.pictures
    notes: tuple[str, ...]
    # Plans the same question in at most so many tokens. None if nothing may be left out.
    within: Callable[[int], Generator[Status, None, "Plan"]] | None = field(
        default=None, compare=False, repr=False
    )
    passages: tuple[SentPassage, ...] = ()
    grounds: Grounds | None = field(default=None, compare=False, repr=False)  # None: no check
    is_declined: bool = False  # nothing bears on the question, so the model is not to be asked

    @property
    def pages(self) -> Pages:
        parts: list[SentPicture | SentPassage] = [*self.views, *self.passages]
        return frozenset((part.digest, part.page) for part in parts)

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
    passages_for: Callable[[Spec], int] = lambda spec: 0  # none: that model gets whole pages
    reader: Loader[Reader] | None = None

    def plan(
        self,
        backend: Backend,
        messages: Sequence[Message],
        options: ChatOptions,
        passwords: Mapping[str, str],
        framing: Framing = Framing(),
    ) -> Generator[Status, None, Plan]:
        """Plan the answer to the last message, reporting progress on the way."""
        question = backend, messages, options, passwords
        plan, crowded = yield from _Draft(self, *question, framing).plan()
        # A short document that overflows the context is searched too, so the right pages stay.
        if crowded and not framing.background:
            plan, _ = yield from _Draft(self, *question, framing, crowded).plan()

        def within(tokens: int) -> Generator[Status, None, Plan]:
            return self.plan(*question, replace(framing, most_tokens=tokens))

        return replace(plan, within=within)

    def index_ahead(self, files: Sequence[Attachment], passwords: Mapping[str, str]) -> None:
        """Returns at once. Those that are sure to be searched are read while a model starts."""
        for attachment in files:
            if _is_open_ended(attachment) and attachment.page_count > self.auto_pages:
                file = self.files.open(attachment, passwords)
                self.documents.index(file.media, file.key, insist=False)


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
    notes: list[str] = field(default_factory=list)

    def plan(self) -> Generator[Status, None, tuple[Plan, Set[str]]]:
        """With the digests of the newest documents that lost pages without being searched."""
        spec, framing, notes = self.backend.spec, self.framing, self.notes
        blank = blank_request(spec, self.options, self.passwords, framing)
        rounds = rounds_of(self.messages, framing.lead)
        for index in range(len(rounds)):
            if rounds[index].question.attachments:
                yield from self._open_files(rounds[index:], blank.detail)
        opened = [source for round_ in rounds for source in round_.sources]
        idle = [source for source in opened if source.choice and source.choice.nothing_bears]
        if idle and idle == opened and self._is_plain:
            return self._declined(idle, blank), frozenset()
        # Beside one file's passages, another that has nothing to say would only mislead.
        idle = idle if any(isinstance(s, ExcerptSource) and s not in idle for s in opened) else []
        notes += [f"Left out {s.name}: nothing in it has to do with the question." for s in idle]
        for round_ in rounds:
            round_.sources = [source for source in round_.sources if source not in idle]
        sources = [source for source in opened if source not in idle]
        fitter = Fitter(self.backend, blank, rounds, framing.only, framing.most_tokens)
        yield from fitter.fill()
        if self._most_passages and self._is_plain:
            are_passages = sources and all(isinstance(each, ExcerptSource) for each in sources)
            fitter.reword(
                ASKING if are_passages else (yield from self._cells(fitter.newest_sources))
            )
        request = fitter.request()
        prepared = self.backend.prepare(request)

        views = tuple(view for source in sources for view in source.views)
        no_room = f"no room in the model's context of {spec.context_tokens:,} tokens"
        no_room = "the server has no room for a longer prompt" if framing.most_tokens else no_room
        cause = no_room if framing.only is None else "the two sides do not both have room"
        notes += [note for source in sources for note in source.notes(cause)]
        if lost := sum(round_.answer is not None and not round_.kept for round_ in rounds):
            which = f"{lost} questions and their answers" if lost > 1 else "question and its answer"
            notes.append(f"Left out the first {which}: {no_room}.")
        notes += _picture_notes(views, prepared.pictures, spec, self.messages[-1])
        crowded = {
            source.digest
            for source in fitter.newest_sources
            if _is_open_ended(source.file.attachment) and source.dropped and not source.choice
        }
        told = tuple(dict.fromkeys([*spec.notes, *notes]))
        passages = tuple(p for source in sources for piece in source.pieces for p in piece.passages)
        plan = Plan(spec, request, prepared, views, told, passages=passages)
        return replace(plan, grounds=self._grounds(sources)), crowded

    @property
    def _question(self) -> str:
        return self.framing.asked or self.messages[-1].text

    @cached_property
    def _most_passages(self) -> int:
        """Two sides get the same, so whole pages if either does."""
        framing = self.framing
        if framing.whole_pages or framing.background or self.options.pictures_only:
            return 0
        specs = self.backend.spec, framing.peer or self.backend.spec
        return min(map(self.planner.passages_for, specs))

    @property
    def _is_plain(self) -> bool:
        """Whether the answer is the user's to read, and need not have a given shape."""
        sampling, framing = self.options.sampling, self.framing
        return framing.checked and not (
            sampling.json_schema or sampling.regex or framing.answer_prefix
        )

    def _declined(self, sources: Sequence[Source], blank: Request) -> Plan:
        notes = [
            f"Searched {source.name} and found nothing on this, so the model was not asked."
            " Pick pages to ask it anyway."
            for source in sources
        ]
        return Plan(self.backend.spec, blank, Prepared("", 0, ()), (), (*notes,), is_declined=True)

    def _grounds(self, sources: Sequence[Source]) -> Grounds | None:
        has_video = any(isinstance(source, VideoSource) for source in sources)
        if has_video or self.framing.background or not self.framing.checked:
            return None
        files = [
            Ground(s.file, [n for n in s.wanted if n in s.kept], s.matches, s.choice)
            for s in reversed(sources)
            if s.kept
        ]
        return Grounds(self._question, files, self._context(sources)) if files else None

    def _context(self, sources: Sequence[Source]) -> str:
        """The earlier question that the last one leans on, if it does."""
        if choices := [source.choice for source in sources if source.choice]:
            return choices[-1].context
        earlier = [message.text for message in self.messages[:-1] if message.role == "user"]
        if not earlier or self.messages[-1].attachments:
            return ""
        return earlier[-1] if Matcher().intent(self._question) == "follow-up" else ""

    def _cells(self, sources: Sequence[Source]) -> Generator[Status, None, str]:
        """On a whole page a small model slips a column, so the cell that is asked for is repeated.

        It comes after the pages, which can then still be read ahead.
        """
        question, context, rows = self._question, self._context(sources), []
        for source in sources:
            if isinstance(source, PageSource) and source.file.attachment.kind == "pdf":
                numbers, doing = list(source.kept), f"Opening {source.name}"
                pages = yield from cut_pages(self.planner.documents, source.file, numbers, doing)
                rows += find_matches(question, pages, Matcher(), context)[:1]
        cells = "\n".join(row.text for row in rows if row.is_asked_for)
        return f"Context:\n{cells}\n\n{ASKING}" if cells else "{}"

    def _excerpt(
        self, file: OpenFile, choice: FoundPages
    ) -> Generator[Status, None, Source | None]:
        """None where whole pages serve better."""
        documents, question = self.planner.documents, self._question
        if not self._most_passages or choice.method != "search":
            return None
        intents = {documents.matcher.intent(text) for text in (question, choice.context) if text}
        if not intents <= {"lookup", "follow-up"}:
            return None
        reader = self.planner.reader if is_english(question) and not choice.context else None
        if reader:
            reader.start()
        doing = f"Finding passages in {file.attachment.name}"
        pages = yield from cut_pages(documents, file, choice.pages, doing)
        if not pages.get(choice.pages[0]):
            return None
        known = documents.contents(file.media, file.key).pages.copy()
        wanted = without_subject(question, [known[page].text for page in sorted(known)])
        matches = find_matches(wanted, pages, documents.matcher, choice.context)
        if reader:
            yield from reader.load()
            if reader.model:
                matches = reread(question, matches, reader.model)
            else:
                self.notes.append(f"There is no second opinion. {reader.problem}")
        return ExcerptSource(file, choice, matches, self._most_passages, known[matches[0].page])

    def _open_files(self, rounds: Sequence[Round], detail: Detail) -> Iterator[Status]:
        """Open the files of the first of these rounds, for the question of the last."""
        question, planner, framing = rounds[0].question, self.planner, self.framing
        specs = [self.backend.spec, framing.peer or self.backend.spec]
        later = {file.digest for each in rounds[1:] for file in each.question.attachments}
        if later and (forgetful := [spec.family for spec in specs if spec.single_picture]):
            why = f"{forgetful[0]} is shown only the newest message's pictures"
            self.notes += [f"Left out {file.name}: {why}." for file in question.attachments]
            return
        *earlier, last = (each.question.text for each in rounds)
        shares = page_shares(question.attachments, planner.auto_pages, planner.spares_pages())
        for attachment, share in zip(question.attachments, shares, strict=True):
            is_crowded = attachment.digest in self.crowded and _is_open_ended(attachment)
            is_searched = share < attachment.page_count or is_crowded
            if is_searched and (framing.background or attachment.digest in later):
                continue  # its pages depend on a question not yet typed, or on the later message
            yield Status(f"Opening {attachment.name}")
            try:
                file, choice = planner.files.open(attachment, self.passwords), None
                if attachment.kind == "video":
                    rounds[0].sources.append(VideoSource(file, min(s.max_frames for s in specs)))
                    continue
                if is_searched:
                    search = PageSearch(planner.documents, file, share)
                    choice = yield from search.follow([*earlier, framing.asked or last])
                    if excerpt := (yield from self._excerpt(file, choice)):
                        rounds[0 if later else -1].sources.append(excerpt)
                        continue
                # Pages stand beside the question that chose them, unless newer files came since.
                home = rounds[-1 - choice.asked_ago if choice and not later else 0]
                reading = planner.documents, self.backend, detail, not self.options.pictures_only
                home.sources.append(PageSource(file, choice, *reading))
            except InputError as error:
                if question is self.messages[-1]:
                    raise
                self.notes.append(f"{error} It was left out.")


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
    counts = [a.page_count for a in attachments if _is_open_ended(a)]
    total = min(most, max(_ON_A_CPU, 2 * len(counts))) if on_cpu else most
    shares = iter(share_pages(counts, total))
    return [next(shares) if _is_open_ended(a) else a.page_count for a in attachments]


def _is_open_ended(attachment: Attachment) -> bool:
    return attachment.pages is None and attachment.page_count > 1


def share_pages(page_counts: Sequence[int], total: int) -> list[int]:
    """Deal `total` pages among files, at least one each; short files leave theirs to the rest."""
    shares = [1] * len(page_counts)
    for depth in range(2, total + 1):
        for index, count in enumerate(page_counts):
            if count >= depth and sum(shares) < total:
                shares[index] += 1
    return shares


def _picture_notes(
    views: Sequence[SentPicture], shapes: Sequence[Scaled], spec: Spec, question: Message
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
