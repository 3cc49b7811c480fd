"""Answer the last message of a conversation."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from vlm_demo.backends.contract import Backend
from vlm_demo.core.errors import InputError, TooLongError, VlmDemoError
from vlm_demo.core.events import Done, Status, Text, Timings, Token, Usage
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.core.verdict import Verdict
from vlm_demo.documents.ocr import side_by_side
from vlm_demo.prompt.excerpts import Ground, Grounds
from vlm_demo.prompt.planning import Framing, Plan, Planner
from vlm_demo.prompt.sweep import Sweep, plan_sweep
from vlm_demo.tasks.checking import CHECKING, AnswerCheck
from vlm_demo.tasks.evidence import is_document
from vlm_demo.tasks.reply import ChatEvent, Reply
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.whole_document import WholeDocument

Result = TypeVar("Result")

NOT_SAID = "The document does not say."
_REFIT_SHARE = 0.8  # of a refused prompt


@dataclass(frozen=True)
class ChatTask:
    backend_for: Callable[[str], Backend]
    planner: Planner
    limits: Limits
    checks_pictures: bool = False  # which takes OCR; documents are always checked

    def check(self, question: str, options: ChatOptions) -> None:
        """Refuse what needs no model to refuse."""
        if not question.strip():
            raise InputError("The question is empty.")
        for what, text in (("question", question), ("system prompt", options.system)):
            if len(text) > self.limits.message_chars:
                raise InputError(
                    f"The {what} has {len(text):,} characters,"
                    f" over the limit of {self.limits.message_chars:,}."
                )
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise InputError(f"The {what} is not valid Unicode text.")
        options.sampling.check(self.limits)

    def answer(
        self,
        model: str,
        messages: Sequence[Message],
        options: ChatOptions,
        passwords: Mapping[str, str],
        action: Action,
        framing: Framing = Framing(),
    ) -> Generator[ChatEvent, None, None]:
        """Statuses, the plan, the model's events, then any verdict. Ends early if cancelled."""
        plan = yield from self.plan(model, messages, options, passwords, action, framing)
        if plan is not None:
            yield from self.generate(model, plan, action)

    def plan(
        self,
        model: str,
        messages: Sequence[Message],
        options: ChatOptions,
        passwords: Mapping[str, str],
        action: Action,
        framing: Framing = Framing(),
    ) -> Generator[Status, None, Plan | None]:
        yield Status(f"Preparing {model}")
        asked = self.backend_for(model), messages, options, passwords, framing
        sweep = yield from _until_cancelled(plan_sweep(self.planner, *asked), action)
        return sweep or (yield from _until_cancelled(self.planner.plan(*asked), action))

    def generate(self, model: str, plan: Plan, action: Action) -> Iterator[ChatEvent]:
        """If a server finds the plan too long before it writes, a smaller plan follows."""
        if isinstance(plan, Sweep):
            reading = self.backend_for(model), plan, self.planner.documents, action, self.limits
            yield from WholeDocument(*reading).answer()
            return
        if plan.is_declined:
            yield from (plan, Text(NOT_SAID), Done("stop", Usage(0, 0), Timings()))
            yield Verdict("low", ("No page has anything to do with the question.",))
            return
        reply = Reply(model)
        try:
            stream = action.start(self.backend_for(model), plan.request)
            try:
                yield plan
                for event in stream:
                    reply.apply(event)
                    yield event
            finally:
                stream.cancel()
        except TooLongError as refusal:
            if (
                reply.streamed
                or reply.tokens
                or plan.within is None
                or plan.spec.engine != "server"
            ):
                raise
            planning = plan.within(int(plan.prepared.prompt_tokens * _REFIT_SHARE))
            try:
                smaller = yield from _until_cancelled(planning, action)
            except TooLongError:
                raise refusal from None  # there is nothing more to leave out
            if smaller is not None:
                yield from self.generate(model, smaller, action)
            return
        if plan.grounds and reply.answered:
            yield from self._check(plan.grounds, reply.text, [t for _, t in reply.tokens], action)

    def verify(
        self,
        question: str,
        answer: str,
        pages: Sequence[tuple[Attachment, int]],
        passwords: Mapping[str, str],
        action: Action,
        tokens: Sequence[Token] = (),
    ) -> Iterator[Status | Verdict]:
        """Check any finished answer. No verdict comes after Stop, or if no page has writing."""
        numbers: dict[Attachment, list[int]] = {}
        for file, page in pages:
            numbers.setdefault(file, []).append(page)
        try:
            files = [Ground(self.planner.files.open(f, passwords), numbers[f]) for f in numbers]
        except InputError:
            return
        if all(file.kind != "video" for file in numbers):
            yield from self._check(Grounds(question, files), answer, tokens, action)

    def read_for_check(self, files: Sequence[Attachment], passwords: Mapping[str, str]) -> None:
        """The OCR that checking a lone picture takes, on one core. The check repeats any error."""
        is_lone_picture = len(files) == 1 and files[0].kind == "image" and not is_document(files[0])
        if self.checks_pictures and is_lone_picture:
            with suppress(VlmDemoError), side_by_side():
                file = self.planner.files.open(files[0], passwords)
                self.planner.documents.words(file.media, file.key, 1)

    def _check(
        self, grounds: Grounds, answer: str, tokens: Sequence[Token], action: Action
    ) -> Iterator[Status | Verdict]:
        if any(self.checks_pictures or is_document(each.file.attachment) for each in grounds.files):
            yield CHECKING
            check = AnswerCheck(self.planner.documents, grounds, answer, tokens)
            yield (yield from _until_cancelled(check.run(), action)) or Status("")


def _until_cancelled(
    work: Generator[Status, None, Result], action: Action
) -> Generator[Status, None, Result | None]:
    while not action.cancelled:
        try:
            yield next(work)
        except StopIteration as finished:
            return None if action.cancelled else finished.value
    return None
