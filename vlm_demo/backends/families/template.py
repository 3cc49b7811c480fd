"""A checkpoint's chat template, with its habits found by trying it and then worked around."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from jinja2 import TemplateError

from vlm_demo.core.errors import InputError, UnusableModelError, first_line

Kind = Literal["image", "video"]


@dataclass(frozen=True)
class Slot:
    """The place of a picture or a video among a turn's text."""

    kind: Kind


Piece = str | Slot
Message = tuple[str, Sequence[Piece]]  # role, content

_PROBE = "probe7c1e"  # text that no template contains


class Template:
    def __init__(self, processor: Any, placeholders: dict[Kind, str]) -> None:
        self._processor = processor
        self._placeholders = placeholders
        # None lets the processor choose: SmolVLM2's has a second template for video.
        self._source = None if processor.chat_template else processor.tokenizer.chat_template
        picture = self._try(("user", [_PROBE, Slot("image")]))
        if placeholders["image"] not in picture:
            raise UnusableModelError(
                "The checkpoint has no chat template that places pictures; copy"
                " chat_template.jinja or chat_template.json from its base model."
            )
        self._moves_pictures = picture.find(placeholders["image"]) < picture.find(_PROBE)
        self.takes_video = "video" in placeholders and (
            placeholders["video"] in self._try(("user", [Slot("video"), "?"]))
        )
        system, question, answer = ("system", [_PROBE]), ("user", ["?"]), ("assistant", ["."])
        self._takes_first_system = _PROBE in self._try(system, question)
        self._takes_later_system = _PROBE in self._try(question, answer, system, question)
        answered = self._try(question, ("assistant", [_PROBE]))
        before, _, self.after_answer = answered.partition(_PROBE)
        # The space that follows "Assistant:" in a finished turn, but not in the cue for a new one.
        cue = self._apply([question], add_generation_prompt=True)
        self.before_answer = " " if before.endswith(" ") and not cue[-1:].isspace() else ""

    def render(self, messages: Sequence[Message], disarm: Callable[[str], str]) -> str:
        """The prompt, with one placeholder for each slot, in the slots' order."""
        arranged = [
            (role, self._keep_order(_join_text(pieces, disarm)))
            for role, pieces in self._fold_ignored_systems(messages)
        ]
        try:
            prompt = self._apply(arranged, add_generation_prompt=True)
        except TemplateError as error:
            raise InputError(
                f"The model's chat template refuses this conversation: {first_line(error)}."
            ) from error
        for kind, placeholder in self._placeholders.items():
            if prompt.count(placeholder) != sum(p.count(Slot(kind)) for _, p in messages):
                raise InputError(
                    "The model's chat template has no place for a picture outside the user's"
                    " turns; move it into a question."
                )
        return prompt

    def _fold_ignored_systems(self, messages: Sequence[Message]) -> list[Message]:
        """A system turn that the template would lose opens the next user turn instead."""
        kept: list[Message] = []
        waiting: list[Piece] = []
        for index, (role, pieces) in enumerate(messages):
            taken = self._takes_later_system if index else self._takes_first_system
            if role == "system" and not taken:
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
        text = "".join(
            p if isinstance(p, str) else self._placeholders[p.kind] + "\n" for p in pieces[lead:]
        )
        return [*pieces[:lead], text] if text else pieces

    def _try(self, *messages: Message) -> str:
        try:
            return self._apply(messages, add_generation_prompt=False)
        except (TemplateError, TypeError, ValueError):  # refused, text-only, or no template
            return ""

    def _apply(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        # Always typed parts: LLaVA's templates silently drop content that is a plain string.
        conversation = [
            {"role": role, "content": [_typed(piece) for piece in pieces or [""]]}
            for role, pieces in messages
        ]
        return self._processor.apply_chat_template(
            conversation, chat_template=self._source, add_generation_prompt=add_generation_prompt
        )


def _join_text(pieces: Sequence[Piece], disarm: Callable[[str], str]) -> list[Piece]:
    """Join neighbouring text before disarming it, since a control token can span two parts."""
    joined: list[Piece] = []
    for is_text, run in groupby(filter(None, pieces), key=lambda piece: isinstance(piece, str)):
        same = list(run)
        joined += [disarm("".join(map(str, same)))] if is_text else same
    return joined


def _typed(piece: Piece) -> dict[str, str]:
    return {"type": "text", "text": piece} if isinstance(piece, str) else {"type": piece.kind}
