"""Fit a conversation into a model's context by keeping whole turns, pages and frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from vlm_demo.backends.contract import Backend, Clip, Part, Picture, PromptTurn, Request
from vlm_demo.core.errors import InputError, TooLongError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Message
from vlm_demo.prompt.sources import Source

Pages = frozenset[tuple[str, int]]  # a file's digest, and a page or a frame of it


@dataclass
class Round:
    """One question with its files, and the answer if it got one."""

    question: Message
    answer: str | None
    sources: list[Source] = field(default_factory=list)
    kept: bool = False
    lead: str = ""  # text ahead of the pictures
    wording: str = "{}"  # around the question


def rounds_of(messages: Sequence[Message], lead: str) -> list[Round]:
    rounds = [
        Round(message, after.text if after and after.role == "assistant" else None)
        for message, after in zip(messages, [*messages[1:], None], strict=True)
        if message.role == "user"
    ]
    rounds[-1].lead = lead
    return rounds


@dataclass
class Fitter:
    """Adds one piece at a time, so that pages with no chance of fitting are never rendered."""

    backend: Backend
    blank: Request  # with the options and any system turn
    rounds: Sequence[Round]  # the last is the one to answer
    only: Pages | None
    most_tokens: int | None

    @property
    def newest_sources(self) -> list[Source]:
        return next((each.sources for each in reversed(self.rounds) if each.sources), [])

    def fill(self) -> Iterator[Status]:
        """In order: the question, some of each newest file, the last turn, the rest of those
        files, then older turns from the newest back."""
        *earlier, current = self.rounds
        current.kept = True
        if not self._fits():
            raise self._too_long()
        newest = self.newest_sources
        yield from self._add_pieces(newest, depth=1)
        if current.sources and not any(source.kept for source in current.sources):
            raise self._nothing_fits(current.sources[0])
        last_turn = next((r for r in reversed(earlier) if r.answer is not None), None)
        room_for_turns = last_turn is None or self._keep(last_turn)
        yield from self._add_pieces([source for source in newest if source.kept])
        for older in reversed(earlier):
            if older.answer is not None and not (room_for_turns and self._keep(older)):
                break
            if older.sources is not newest:
                yield from self._add_pieces(older.sources)

    def request(self) -> Request:
        turns = list(self.blank.turns)
        waiting: list[Source] = []  # a dropped or unanswered question hands its files on
        first_file = True
        for round_ in self.rounds:
            waiting += [source for source in round_.sources if source.kept]
            if not round_.kept:
                continue
            labelled = len(waiting) > 1 or not first_file
            parts = [part for source in waiting for part in source.parts(labelled)]
            question = round_.question.text.join(round_.wording.rsplit("{}", 1))
            if not first_file and len(waiting) == 1 and waiting[0].file.attachment.kind == "image":
                # Unless told twice, a small model repeats its answer about the earlier picture.
                parts[0] = f"Here is a new, different image, {parts[0]}"
                question = f"Look at the new image. {question}"
            # A lone picture gets nothing added; among labels, each text starts on its own line.
            has_text = any(isinstance(part, str) for part in parts)
            said = on_own_lines([*parts, question]) if has_text else (*parts, question)
            turns.append(PromptTurn("user", (round_.lead, *said) if round_.lead else said))
            if round_.answer is not None:
                turns.append(PromptTurn("assistant", (round_.answer,)))
            first_file = first_file and not waiting
            waiting = []
        return replace(self.blank, turns=tuple(turns))

    def reword(self, wording: str) -> None:
        """Of the last question, if there is room."""
        self.rounds[-1].wording = wording
        if not self._fits():
            self.rounds[-1].wording = "{}"

    def _room(self) -> int:
        """A generous length setting must not crowd out the pages."""
        context = self.backend.spec.context_tokens
        room = context - min(self.blank.sampling.max_tokens, context // 4)
        return min(room, self.most_tokens or room)

    def _fits(self) -> bool:
        return self.backend.prepare(self.request()).prompt_tokens <= self._room()

    def _keep(self, round_: Round) -> bool:
        if not round_.kept:
            round_.kept = True
            round_.kept = self._fits()
        return round_.kept

    def _add_pieces(self, sources: Sequence[Source], depth: int | None = None) -> Iterator[Status]:
        """Files take turns, so that a long one cannot push out the others."""
        queue = [source for source in sources if self._waiting(source)]
        while queue:
            source = queue.pop(0)
            number = self._waiting(source)[0]
            yield Status(f"Opening {source.describe([number])}")
            there_was_room = self._add(source, number)
            if there_was_room and self._waiting(source) and len(source.kept) != depth:
                queue.append(source)

    def _waiting(self, source: Source) -> list[int]:
        return [n for n in source.dropped if self.only is None or (source.digest, n) in self.only]

    def _add(self, source: Source, number: int) -> bool:
        try:
            for piece in source.versions(number):
                source.kept[number] = piece
                if self._fits():
                    return True
                del source.kept[number]
                if source.kept:
                    break
        except InputError as error:
            source.unreadable[number] = str(error)
            return True
        return False

    def _too_long(self) -> InputError:
        tokens = self.backend.prepare(self.request()).prompt_tokens
        what = "The question with the system prompt" if self.blank.turns else "The question"
        return TooLongError(
            f"{what} takes {tokens:,} tokens, and {self.backend.spec.name} has room for"
            f" {self._room():,} beside its answer: shorten it."
        )

    def _nothing_fits(self, source: Source) -> InputError:
        if not source.dropped:
            return InputError(next(iter(source.unreadable.values())))
        return TooLongError(
            f"{source.name} does not fit beside the question in the context of"
            f" {self.backend.spec.name}: lower the detail or shorten the question."
        )


def on_own_lines(parts: Sequence[Part]) -> tuple[Part, ...]:
    spaced: list[Part] = []
    for part in parts:
        after_picture = bool(spaced) and isinstance(spaced[-1], Picture | Clip)
        if after_picture and isinstance(part, str) and not part.startswith("\n"):
            part = f"\n{part}"
        spaced.append(part)
    return tuple(spaced)
