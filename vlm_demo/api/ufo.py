"""POST /chat/completions, which takes the request of UFO's LLaVA client as well as OpenAI's."""

import difflib
import re
from itertools import groupby
from typing import cast

from vlm_demo.api.chat import answer_messages, options_with, served, start_chat
from vlm_demo.api.endpoint import Work
from vlm_demo.api.replies import ApiError, UfoReply
from vlm_demo.api.shapes import Json, UfoRequest
from vlm_demo.api.uploads import Uploads
from vlm_demo.backends.families import traits_named
from vlm_demo.core.errors import InputError
from vlm_demo.prompt.verbatim import Role, Said
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.workspace import Upload

_GREEDY_UP_TO = 0.001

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


def start_either(runtime: Runtime, data: Json, action: Action) -> Work:
    if "messages" in data or not data.keys() & {"prompt", "image"}:
        return start_chat(runtime, data, action)
    body, settings = UfoRequest.checked(data), runtime.settings
    model = _model_for(runtime, body.model)
    if len(body.prompt) > (most := settings.limits.message_chars):
        message = f"prompt has {len(body.prompt):,} characters, over the limit of {most:,}."
        raise ApiError(message, "prompt")
    is_greedy = body.temperature is not None and body.temperature <= _GREEDY_UP_TO
    drawing = {"temperature": 0.0 if is_greedy else body.temperature, "top_p": body.top_p}
    options = options_with(
        settings, "max_new_tokens", body.stop, max_tokens=body.max_new_tokens, **drawing
    )
    uploads = Uploads(settings, action)
    messages = _read_llava_prompt(body.prompt, uploads.encoded("The image", body.image, "image"))
    answers = answer_messages(runtime, model, messages, options, uploads, action)
    return lambda: UfoReply(text=answers.whole().choices[0].message.content.strip())


def _model_for(runtime: Runtime, name: str | None) -> str:
    """UFO picks its client and its template by the name, so that is seldom one of ours."""
    if name is None:
        return runtime.pool.default_model()
    if name in runtime.served_models or "llava" not in name.lower():
        return served(runtime, name)
    llavas = [each for each in runtime.served_models if "llava" in each.lower()]
    if not llavas:
        families = {each: runtime.pool.backend(each).spec.family for each in runtime.settings.model}
        llavas = [each for each, family in families.items() if traits_named(family).is_llava]
    nearest = difflib.get_close_matches(name[:200].lower(), llavas, n=1, cutoff=0)
    return nearest[0] if nearest else runtime.pool.default_model()


def _read_llava_prompt(prompt: str, picture: Upload) -> list[Said[Upload]]:
    """A prompt in one of LLaVA's templates as messages, which any model can put in its own.

    The picture stands at the first placeholder, or else opens the first question.
    """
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
    return messages


def _turns(prompt: str) -> list[tuple[Role, str]]:
    markers = _markers(prompt)
    if not any(marker.lastgroup == "user" for marker in markers):
        return [("user", prompt.strip())]
    roles: list[Role] = ["system", *(cast(Role, marker.lastgroup) for marker in markers)]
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


def _without_ending(text: str) -> str:
    for ending in _ENDINGS:
        text = text.strip().removesuffix(ending)
    return text.strip().removeprefix("<s>")
