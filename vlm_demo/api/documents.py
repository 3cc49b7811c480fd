"""A conversation about documents, whose answer comes with its pages, evidence and confidence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from vlm_demo.api.replies import ApiError, Sources
from vlm_demo.backends.contract import Stream
from vlm_demo.core.errors import TooLongError
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.prompt.planning import Framing
from vlm_demo.prompt.verbatim import Said
from vlm_demo.tasks.evidence import is_document
from vlm_demo.tasks.reply import ChatEvent, PageUsed, Reply, as_json
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.workspace import Workspace

Events = Iterator[ChatEvent | Sources]


@dataclass
class DocumentQuestion:
    space: Workspace
    model: str
    said: Sequence[Said[Attachment]]
    options: ChatOptions
    framing: Framing
    action: Action
    _queued: bool = False

    @property
    def documents(self) -> list[Attachment]:
        return [file for message in self.said for file in message.files if is_document(file)]

    @property
    def can_search(self) -> bool:
        return any(file.pages is None for file in self.documents)

    def is_planning(self) -> bool:
        return not self._queued

    def as_sent(self, notes: Sequence[str], stream: Stream, sampling: Sampling) -> Events:
        """The answer to the messages as they are, unless a server finds them too long."""
        files = (f for message in self.said for f in message.files if f.kind != "video")
        pages = [(f, page) for f in files for page in f.pages or range(1, f.page_count + 1)]
        used = tuple(dict.fromkeys(PageUsed(file.name, page) for file, page in pages))
        reply = Reply(self.model, pages=used, notes=list(notes))
        try:
            yield from _applied(stream, reply)
        except TooLongError:
            if reply.streamed or not self.can_search:
                raise
            yield from self.by_search(sampling)
            return
        if reply.answered:
            question = next(each.text for each in reversed(self.said) if each.role == "user")
            tokens, given = (
                [token for _, token in reply.tokens],
                (self.space.passwords, self.action),
            )
            check = self.space.chat.verify(question, reply.text, pages, *given, tokens)
            yield from _applied(check, reply)
        yield _sources(reply)

    def by_search(self, sampling: Sampling) -> Events:
        """The answer that the Chat tab would give. Messages that it cannot take raise at once."""
        chat, reply = self.space.chat, Reply(self.model)
        messages, options = self._conversation()
        chat.check(messages[-1].text, options)

        def answer() -> Events:
            given = replace(options, sampling=sampling), self.space.passwords, self.action
            for event in _applied(chat.answer(self.model, messages, *given, self.framing), reply):
                self._queued |= reply.seen is not None
                yield event
            yield _sources(reply)

        return answer()

    def _conversation(self) -> tuple[list[Message], ChatOptions]:
        """Messages that follow each other in one role count as one."""
        systems = ["\n".join(each.texts) for each in self.said if each.role == "system"]
        system = "\n".join(systems) if systems else self.options.system
        messages = []
        spoken = (each for each in self.said if each.role != "system")
        for is_user, run in groupby(spoken, lambda each: each.role == "user"):
            joined = Said[Attachment]("user", tuple(part for each in run for part in each.parts))
            text = "\n".join(joined.texts).strip()
            messages.append(Message("user" if is_user else "assistant", text, (*joined.files,)))
        if messages[-1].role != "user":
            raise ApiError("To have pages chosen, end with the user's question.", "messages")
        if not messages[-1].text:  # the task is often set in the system message alone
            messages[-1], system = replace(messages[-1], text=system), ""
        return messages, replace(self.options, system=system)


def _sources(reply: Reply) -> Sources:
    return Sources.model_validate({"evidence": []} | as_json(reply.answer()))


def _applied(events: Iterator[ChatEvent], reply: Reply) -> Iterator[ChatEvent]:
    for event in events:
        reply.apply(event)
        yield event
