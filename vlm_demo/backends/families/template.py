"""A checkpoint's chat template, with its habits found by trying it and then worked around."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from jinja2 import TemplateError

from vlm_demo.core.errors import InputError, first_line

Kind = Literal["image", "video"]


@dataclass(frozen=True)
class Slot:
    """The place of a picture or a video among a turn's text."""

    kind: Kind


Piece = str | Slot
Message = tuple[str, Sequence[Piece]]  # role, content

_PROBE = "probe7c1e"  # text that no template contains
_SYSTEM: Message = ("system", [_PROBE])
_QUESTION: Message = ("user", ["?"])
_ANSWER: Message = ("assistant", [_PROBE])
_REFUSALS = (TemplateError, TypeError, ValueError)  # its own, a text-only one's, or there is none


class Template:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        # None lets the processor choose: SmolVLM2's has a second template for video.
        self._source = None if processor.chat_template else processor.tokenizer.chat_template
        # LLaVA's templates drop content that is a plain string; others take nothing else.
        self._string_roles: set[str] = set()
        trials = {"system": (_SYSTEM, _QUESTION), "assistant": (_QUESTION, _ANSWER)}
        for role, messages in trials.items():
            typed = self._try(*messages)
            if _PROBE not in typed or f"'{_PROBE}'" in typed:  # lost, or printed as a list
                self._string_roles.add(role)
        self.placeholders: dict[Kind, str] = {}  # those that the template writes
        self._written: dict[Kind, str] = {}  # with what it puts around them
        self._find_placeholder("image")
        if getattr(processor, "video_processor", None) is not None:
            self._find_placeholder("video")
        ahead = self._ahead_of_probe(("user", ["?", Slot("image"), _PROBE, Slot("image")]))
        self._moves_pictures = ahead.count(self.placeholders.get("image", _PROBE)) > 1
        before, _, self.after_answer = self._try(_QUESTION, _ANSWER).partition(_PROBE)
        # The space that follows "Assistant:" in a finished turn, but not in the cue for a new one.
        cue = self._try(_QUESTION, add_generation_prompt=True)
        self.before_answer = " " if before.endswith(" ") and not cue[-1:].isspace() else ""
        parts = (self._try(_SYSTEM, _QUESTION), before, self.after_answer, cue)
        self.sample = "".join([*parts, *self._written.values()])

    def render(
        self, messages: Sequence[Message], disarm: Callable[[str], str], may_think: bool = True
    ) -> str:
        """The prompt, with one placeholder for each slot, in the slots' order."""
        arranged = [
            (role, self._keep_order(_join_text(pieces, disarm)))
            for role, pieces in self._fold_ignored_systems(messages)
        ]
        options = {} if may_think else {"enable_thinking": False}
        try:
            prompt = self._apply(arranged, add_generation_prompt=True, **options)
        except _REFUSALS as error:
            raise InputError(
                f"The model's chat template refuses this conversation: {first_line(error)}."
            ) from error
        for kind, placeholder in self.placeholders.items():
            if prompt.count(placeholder) != sum(p.count(Slot(kind)) for _, p in messages):
                raise InputError(
                    "The model's chat template has no place for a picture outside the user's"
                    " turns; move it into a question."
                )
        return prompt

    def _find_placeholder(self, kind: Kind) -> None:
        placeholder = getattr(self._processor, f"{kind}_token", None)
        shown: Message = ("user", [Slot(kind), _PROBE])
        if placeholder and placeholder in self._try(shown):
            self.placeholders[kind] = placeholder
            bare = self._ahead_of_probe(("user", [_PROBE]))
            self._written[kind] = self._ahead_of_probe(shown).removeprefix(bare)

    def _takes_system(self, first: bool, with_pictures: bool) -> bool:
        earlier = [] if first else [_QUESTION, ("assistant", ["."])]
        question: Message = ("user", [Slot("image"), "?"]) if with_pictures else _QUESTION
        return _PROBE in self._try(*earlier, _SYSTEM, question)

    def _fold_ignored_systems(self, messages: Sequence[Message]) -> list[Message]:
        """A system turn that the template would lose opens the next user turn instead."""
        kept: list[Message] = []
        waiting: list[Piece] = []
        pictures = any(isinstance(piece, Slot) for _, pieces in messages for piece in pieces)
        for index, (role, pieces) in enumerate(messages):
            if role == "system" and not self._takes_system(index == 0, pictures):
                waiting += [*pieces, "\n\n"]
            elif role == "user":
                kept.append((role, [*waiting, *pieces]))
                waiting = []
            else:
                kept.append((role, pieces))
        return [*kept, ("user", waiting[:-1])] if waiting else kept

    def _keep_order(self, pieces: list[Piece]) -> list[Piece]:
        """Write placeholders into the text where the template would part pictures from labels."""
        if not self._moves_pictures or sum(isinstance(p, Slot) for p in pieces) < 2:
            return pieces
        lead = 0
        while lead < len(pieces) and isinstance(pieces[0], Slot) and pieces[lead] == pieces[0]:
            lead += 1
        text = "".join(p if isinstance(p, str) else self._written[p.kind] for p in pieces[lead:])
        return [*pieces[:lead], text] if text else pieces

    def _ahead_of_probe(self, message: Message) -> str:
        return self._try(message).partition(_PROBE)[0]

    def _try(self, *messages: Message, **options: bool) -> str:
        try:
            return self._apply(messages, **options)
        except _REFUSALS:
            return ""

    def _apply(self, messages: Sequence[Message], **options: bool) -> str:
        conversation = [{"role": role, "content": self._content(role, p)} for role, p in messages]
        return self._processor.apply_chat_template(
            conversation, chat_template=self._source, **options
        )

    def _content(self, role: str, pieces: Sequence[Piece]) -> str | list[dict[str, str]]:
        if role in self._string_roles:
            return "".join(piece for piece in pieces if isinstance(piece, str))
        # Some templates tell a picture by its type, and others by its key.
        parts = [("text", p) if isinstance(p, str) else (p.kind, p.kind) for p in pieces or [""]]
        return [{"type": kind, kind: value} for kind, value in parts]


def _join_text(pieces: Sequence[Piece], disarm: Callable[[str], str]) -> list[Piece]:
    """Join neighbouring text before disarming it, since a control token can span two parts."""
    joined: list[Piece] = []
    for is_text, run in groupby(filter(None, pieces), key=lambda piece: isinstance(piece, str)):
        same = list(run)
        joined += [disarm("".join(map(str, same)))] if is_text else same
    return joined
