"""A conversation: an append-only tree of turns, from which everything else is derived."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.tasks.reason.run import ReasonRun
from vlm_demo.tasks.reply import Reply


class Side(NamedTuple):
    """A model's settings and its answer. Compare has two; Reason's is the direct answer."""

    options: ChatOptions
    reply: Reply


class SentFile(NamedTuple):
    attachment: Attachment  # with the pages picked
    depth: int  # of the turn that brought it
    example: bool = False  # it gives way to the user's own files


@dataclass(frozen=True, eq=False)
class Turn:
    """Its replies fill in while it is answered. Once it ends, nothing in it changes."""

    text: str
    sides: tuple[Side, ...]
    files: tuple[SentFile, ...] = ()  # all that were in use for it, those of earlier turns too
    run: ReasonRun | None = None
    in_turn: bool = False  # whether the sides answered one after the other
    parent: "Turn | None" = field(default=None, repr=False)
    depth: int = 0  # how many turns lead up to it

    @property
    def question(self) -> Message:
        return Message("user", self.text, _brought(self.files, self.depth))

    @property
    def replies(self) -> list[Reply]:
        return self.run.replies if self.run else [side.reply for side in self.sides]

    @property
    def has_text(self) -> bool:
        return any(reply.text for reply in self.replies)

    @property
    def endings(self) -> list[object]:
        return [reply.error or reply.done for reply in self.replies]

    def messages(self, side: int = 0) -> list[Message]:
        """What one side is given to answer."""
        return [*history(path_to(self.parent), self.files, side), self.question]


@dataclass
class Conversation:
    turns: list[Turn] = field(default_factory=list)  # every version of each, the oldest first
    leaf: Turn | None = None  # the last turn on view

    @property
    def path(self) -> list[Turn]:
        return path_to(self.leaf)

    def add(self, turn: Turn, parent: Turn | None) -> Turn:
        """Under a parent that has a child already, this adds a version of that child."""
        self.leaf = turn = replace(turn, parent=parent, depth=parent.depth + 1 if parent else 0)
        self.turns.append(turn)
        return turn

    def children(self, parent: Turn | None) -> list[Turn]:
        return [turn for turn in self.turns if turn.parent is parent]

    def version(self, turn: Turn) -> tuple[int, int]:
        """Which version it is, from 1, and of how many."""
        versions = self.children(turn.parent)
        return versions.index(turn) + 1, len(versions)

    def show(self, turn: Turn) -> None:
        """With the turns that followed it: of each, the newest version that was answered."""
        while children := self.children(turn):
            turn = ([child for child in children if child.has_text] or children)[-1]
        self.leaf = turn


def path_to(turn: Turn | None) -> list[Turn]:
    path = []
    while turn:
        path.append(turn)
        turn = turn.parent
    return path[::-1]


def history(turns: Sequence[Turn], files: Sequence[SentFile], side: int = 0) -> list[Message]:
    """The messages ahead of a question that follows `turns` and has `files` in use.

    An example, and all that was said about it, is left out once the user brings a file.
    """
    brought = [file for turn in turns for file in turn.files if file.depth == turn.depth]
    if any(file.example for file in brought):
        own = (file.depth for file in [*brought, *files] if not file.example)
        turns = turns[min(own, default=0) :]
    messages = []
    for turn in turns:
        messages.append(Message("user", turn.text, _brought(files, turn.depth)))
        if answer := turn.sides[side].reply.text:
            messages.append(Message("assistant", answer))
    return messages


def _brought(files: Sequence[SentFile], depth: int) -> tuple[Attachment, ...]:
    return tuple(file.attachment for file in files if file.depth == depth)
