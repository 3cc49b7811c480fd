"""olmOCR's method for one page: ask, validate, turn, and ask again a little hotter."""

import importlib
import json
import re
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any, Literal

from PIL import Image
from pydantic import BaseModel, ConfigDict, StrictBool, ValidationError

from vlm_demo.backends.contract import Backend, Picture, PromptTurn, Request
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import (
    ModelError,
    TooLongError,
    UnusableModelError,
    VlmDemoError,
    first_line,
)
from vlm_demo.core.events import Status
from vlm_demo.core.options import Sampling
from vlm_demo.documents import anchor
from vlm_demo.tasks.transcribe.page import Fault, Page, agree, words_of
from vlm_demo.tasks.transcribe.result import PageResult, TranscribeOptions

TEMPERATURES = (0.1, 0.1, 0.2, 0.3, 0.5, 0.8, 0.9, 1.0)
# Also written for a model that cannot write it itself.
UPRIGHT_HEADER = (
    "---\nprimary_language: null\nis_rotation_valid: true\nrotation_correction: 0\n"
    "is_table: false\nis_diagram: false\n---\n"
)
_TASK = (
    "Transcribe this page as Markdown, in reading order. Copy its words exactly and add none."
    " Write tables as HTML and formulas as LaTeX. Leave out running headers, footers and page"
    " numbers, and do not link to pictures."
)
_FORM = (
    f"Begin with this header, with the values that suit the page:\n{UPRIGHT_HEADER}"
    "The language is a two-letter code. If the page is sideways or upside down, set"
    " is_rotation_valid to false and rotation_correction to the anticlockwise turn that makes it"
    " upright: 90, 180 or 270. The page's text follows the header."
)
_ANCHOR = "The file lists this content, at positions from the bottom left. It may be incomplete."
_LEAST_ANCHOR = 300  # characters
_MOST_OF: dict[Fault, int] = {"error": 2, "unfaithful": 2}  # more heat cures neither
_PICTURE_LINK = re.compile(r"!\[([^\]\n]*)\]\([^)\n]*\)")
_FENCED = re.compile(r"```\w*\n(.*?)\n?```", re.DOTALL)
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)\n---[ \t]*(?:\n(.*))?", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None, "none": None, "~": None, "": None}
_SURROGATES = re.compile("[\ud800-\udfff]")  # JSON can spell them, but UTF-8 cannot hold them


class PageResponse(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    primary_language: str | None
    is_rotation_valid: StrictBool
    rotation_correction: Literal[0, 90, 180, 270]
    is_table: StrictBool
    is_diagram: StrictBool
    natural_text: str | None


@dataclass(frozen=True)
class PagePrompt:
    prompt: Callable[[str], str]  # from the anchor text
    longest_side: int
    max_tokens: int
    anchored: bool = True
    trained: bool = True  # on this very prompt, so nothing may be added to it
    clockwise: bool = False  # the direction of its rotation_correction


@dataclass(frozen=True)
class Asker:
    backend: Backend
    recipe: PagePrompt
    options: TranscribeOptions
    token_limit: int  # the operator's

    def request(
        self, page: Page, sampling: Sampling, turn: int = 0, helped: bool = False
    ) -> Request:
        """Fitted to the context. `helped` spares the model the header."""
        side, spec = self.recipe.longest_side, self.backend.spec
        image = page.media.picture(page.number, 2 * side**2)
        width, height = (max(1, round(each * side / max(image.size))) for each in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS).rotate(turn, expand=True)
        placed = self.recipe.anchored and anchor.placed_on(page.media, page.number)
        if placed and self.options.chat_options.pictures_only:
            placed = replace(placed, runs=())
        wanted = min(self.options.max_tokens or self.recipe.max_tokens, self.token_limit)
        budget, listed = anchor.BUDGET, ""
        while True:
            if placed and (placed.runs or self.recipe.trained):
                listed = anchor.anchor_text(placed, budget)
            request = self._with_anchor(listed, Picture(image, f"page {page.number}"), helped)
            room = spec.context_tokens - self.backend.prepare(request).prompt_tokens
            if room >= min(wanted, spec.context_tokens // 2) or budget < _LEAST_ANCHOR:
                break
            budget //= 2
        if room < 1:
            raise TooLongError(
                f"The page does not fit in {spec.name}'s context of {spec.context_tokens:,}"
                " tokens; use a lower detail."
            )
        return replace(request, sampling=replace(sampling, max_tokens=min(wanted, room)))

    def _with_anchor(self, anchor_text: str, picture: Picture, helped: bool) -> Request:
        chat = self.options.chat_options
        prompt = _plain_prompt(anchor_text) if helped else self.recipe.prompt(anchor_text)
        system = [PromptTurn("system", (chat.system,))] if chat.system else []
        # olmOCR was trained with the text first, on pictures that nothing scaled again.
        if self.recipe.trained:
            return Request((*system, PromptTurn("user", (prompt, picture))), chat.detail or "high")
        return Request(
            (*system, PromptTurn("user", (picture, prompt))),
            chat.detail or self.backend.spec.default_detail,
            answer_prefix=UPRIGHT_HEADER if helped and self.backend.spec.continues else "",
        )

    def read(self, page: Page) -> Generator[Status, None, PageResult]:
        """The page; or, if no reply passes, a result with no text that is marked `fallback`."""
        faults: Counter[Fault] = Counter()
        failure: VlmDemoError | None = None
        turn, helped = 0, False
        for attempt in range(len(TEMPERATURES)):
            if page.action.cancelled:
                break
            try:
                response, fault = yield from self._attempt(page, attempt, turn, helped)
            except UnusableModelError:
                raise
            except VlmDemoError as error:
                response, fault, failure = None, "error", error
            if response and not fault:
                return _accepted(page, response, turn, has_looped="loop" in faults)
            if response and fault == "turned":
                turn += response.rotation_correction * (-1 if self.recipe.clockwise else 1)
            faults[fault or "malformed"] += 1
            if any(faults[each] == most for each, most in _MOST_OF.items()):
                break
            if fault == "malformed" and attempt and not self.recipe.trained:
                helped, turn = True, page.second_opinion.turn
        return page.given_up(self.backend, faults, failure)

    def _attempt(
        self, page: Page, attempt: int, turn: int, helped: bool
    ) -> Generator[Status, None, tuple[PageResponse | None, Fault | None]]:
        chosen = self.options.chat_options.sampling
        sampling = replace(
            chosen,
            temperature=max(chosen.temperature, TEMPERATURES[attempt]),
            seed=((chosen.seed or 0) + attempt) % 2**63,
        )
        stage = [f"Attempt {attempt + 1} of {len(TEMPERATURES)}"] if attempt else []
        # A model that cannot continue the header writes the text alone, and is given it here.
        header = UPRIGHT_HEADER if helped else ""
        reply, fault = yield from page.ask(
            self.backend,
            self.request(page, sampling, turn % 360, helped),
            *stage,
            is_hopeless=lambda start: not could_become_response(header + start),
        )
        response = None if fault else parse_response(header + reply)
        if response is None:
            return None, fault or "malformed"
        if not response.is_rotation_valid:
            return response, "turned"
        # With the header written for it, any chatter would pass.
        if (text := _text_of(response)) and helped and not agree(words_of(text), page.words()):
            return response, "unfaithful"
        return response, None if text else "empty"


def _text_of(response: PageResponse) -> str:
    """A link to a picture leads nowhere, as there are no such files."""
    return _PICTURE_LINK.sub(r"\1", response.natural_text or "").strip()


def _accepted(page: Page, response: PageResponse, turn: int, has_looped: bool) -> PageResult:
    comments = page.media.survey(page.number).comments  # which the picture does not show
    return PageResult(
        page.number,
        "\n\n".join((_text_of(response), *comments)),
        "model",
        rotation=turn % 360,
        language=response.primary_language,
        is_table=response.is_table,
        is_diagram=response.is_diagram,
        notes=("The model was stopped in a loop, and asked again.",) if has_looped else (),
    )


def _plain_prompt(anchor: str) -> str:
    """Ours without the header, for when that is written for the model."""
    listed = f"{_ANCHOR}\nRAW_TEXT_START\n{anchor}\nRAW_TEXT_END\n" if anchor else ""
    return listed + _TASK


def recipe_for(entry: ModelEntry) -> PagePrompt:
    match entry.transcribe_prompt:
        case "olmocr-anchored":
            build = _olmocr_prompt(entry, "build_finetuning_prompt")
            return PagePrompt(build, 1024, 3000, clockwise=True)
        case "olmocr-yaml":
            prompt = _olmocr_prompt(entry, "build_no_anchoring_yaml_prompt")()
            return PagePrompt(lambda _: prompt, 1288, 4500, anchored=False)
        case "olmocr-v4":
            prompt = _olmocr_prompt(entry, "build_no_anchoring_v4_yaml_prompt")()
            return PagePrompt(lambda _: prompt, 1288, 8000, anchored=False)
    return PagePrompt(lambda anchor: f"{_plain_prompt(anchor)}\n{_FORM}", 1288, 4500, trained=False)


def _olmocr_prompt(entry: ModelEntry, function: str) -> Callable[..., str]:
    try:
        return getattr(importlib.import_module("olmocr.prompts"), function)
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"{entry.name} needs its exact prompt from the olmocr package ({first_line(error)});"
            " run `pip install --no-deps olmocr`."
        ) from error


def parse_response(reply: str) -> PageResponse | None:
    """None unless the reply holds exactly the six fields, each of its type."""
    reply = reply.replace("\r\n", "\n").strip()
    if fenced := _FENCED.fullmatch(reply):
        reply = fenced[1].strip()
    try:
        fields = json.loads(reply, strict=False) if reply.startswith("{") else _front_matter(reply)
        if isinstance(text := fields.get("natural_text"), str):
            fields["natural_text"] = _SURROGATES.sub("\ufffd", text).strip() or None
        return PageResponse.model_validate(fields)
    except (ValueError, ValidationError, RecursionError):
        return None


def could_become_response(start: str) -> bool:
    """Lets a hopeless reply be stopped at its first word."""
    start = start.lstrip()[:3]
    return start.startswith("{") or "---".startswith(start) or "```".startswith(start)


def _front_matter(reply: str) -> dict[str, Any]:
    """Not by a YAML library, which reads Norwegian's code, `no`, as false."""
    match = _FRONT_MATTER.fullmatch(reply)
    if not match:
        raise ValueError("no front matter")
    fields: dict[str, Any] = {"natural_text": match[2]}
    for line in filter(str.strip, match[1].splitlines()):
        key, value = (part.strip().strip("\"'") for part in line.split(":", 1))
        if key in fields:
            raise ValueError(f"{key} is given twice")
        fields[key] = int(value) if value.isdecimal() else _WORDS.get(value.lower(), value)
    return fields
