"""A prompt in one of LLaVA's conversation templates, read back into messages.

Any model can then answer it in its own template, which supplies the missing assistant's cue.
"""

import re
from itertools import groupby
from typing import Literal

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.completing.workspace import Said, Upload

Role = Literal["system", "user", "assistant"]

_PLACEHOLDER = re.compile(r"(?:<im_start>)?<image>(?:<im_end>)?\n?")
_ENDINGS = ("</s>", "<|im_end|>")
# A marker's group is named for the role that follows it. What precedes them all is the system's.
_CHATML = re.compile(
    r"<\|im_start\|>(?:(?P<system>system)|(?P<user>user)|(?P<assistant>assistant))"
)
_INST = re.compile(
    r"(?:<s>)?\[INST\] ?(?P<system><<SYS>>)|(?P<user>(?:<s>)?\[INST\]|<</SYS>>)"
    r"|(?P<assistant>\[/INST\])"
)
_VICUNA = re.compile(
    r"(?P<user>(?:(?<!\S)|(?<=</s>))USER:)"
    r"|(?P<assistant>(?<!\S)ASSISTANT:(?=\s*$|(?:(?!ASSISTANT:).)*?</s>))",
    re.DOTALL,
)


def read_llava_prompt(prompt: str, picture: Upload) -> tuple[Said, ...]:
    """The picture stands at the first placeholder, or else opens the first question."""
    # UFO repeats the user's turn for each further completion, and the [INST] template then
    # takes every second copy for the assistant's.
    named = [
        ("user" if role == "assistant" and _PLACEHOLDER.match(text) else role, text)
        for role, text in _turns(prompt)
        if text
    ]
    turns = [turn for turn, _ in groupby(named)]
    questions = [index for index, (role, _) in enumerate(turns) if role == "user"]
    if not questions:
        raise InputError("The prompt holds no question.")
    place = next((n for n in questions if _PLACEHOLDER.search(turns[n][1])), questions[0])
    messages = []
    for index, (role, text) in enumerate(turns):
        pieces = _PLACEHOLDER.split(text)
        if index != place:
            parts: tuple[str | Upload, ...] = ("".join(pieces),)
        elif len(pieces) == 1:
            parts = (picture, text)
        else:
            parts = (pieces[0], picture, "".join(pieces[1:]))
        messages.append(Said(role, tuple(part for part in parts if part)))
    return tuple(messages)


def _turns(prompt: str) -> list[tuple[Role, str]]:
    markers = _markers(prompt)
    if not any(marker.lastgroup == "user" for marker in markers):
        return [("user", prompt.strip())]
    roles: list[Role] = ["system", *(_role_after(marker) for marker in markers)]
    starts = [0, *(marker.end() for marker in markers)]
    ends = [*(marker.start() for marker in markers), len(prompt)]
    spans = zip(roles, starts, ends, strict=True)
    return [(role, _without_ending(prompt[start:end])) for role, start, end in spans]


def _markers(prompt: str) -> list[re.Match[str]]:
    opening = prompt.lstrip().removeprefix("<s>").lstrip()
    if opening.startswith(("<|im_start|>", "[INST]")):
        return list((_INST if opening.startswith("[INST]") else _CHATML).finditer(prompt))
    # A screen's text may well say "USER:", so that only counts where the template would put it.
    picture = _PLACEHOLDER.search(prompt)
    return [
        marker
        for index, marker in enumerate(_VICUNA.finditer(prompt))
        if marker.lastgroup == "assistant"
        or (index == 0 and not (picture and picture.start() < marker.start()))
        or prompt.endswith("</s>", 0, marker.start())
        or _PLACEHOLDER.match(prompt, marker.end() + 1)
    ]


def _role_after(marker: re.Match[str]) -> Role:
    if marker.lastgroup == "system":
        return "system"
    return "user" if marker.lastgroup == "user" else "assistant"


def _without_ending(text: str) -> str:
    for ending in _ENDINGS:
        text = text.strip().removesuffix(ending)
    return text.strip().removeprefix("<s>")
