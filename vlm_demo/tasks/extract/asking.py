"""What the model is asked: every field at once or, if it is small, one short question a field."""

import json
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from vlm_demo.backends.contract import Picture, PromptTurn, Request
from vlm_demo.core.errors import InputError, ModelError, VlmDemoError
from vlm_demo.core.events import Done, Status, Text, Token, Usage
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.core.options import ChatOptions, Detail
from vlm_demo.media.geometry import bounds
from vlm_demo.prompt.planning import Framing, Plan, blank_request
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.page import Page
from vlm_demo.tasks.streams import Action

LONGEST_VALUE = 200  # characters; it also ends a model that repeats itself
_AT_ONCE = 4  # an owner may hold only a share of the queue
_USUAL_TOKENS, _SHORT_TOKENS = 6, 48
_MOST_TEXT = 2_400  # characters of a page
_COLUMN_GAP = 2  # heights of a word
_TILE, _MARGIN = 512, 0.02
_PIXELS = {"low": 1_000_000, "medium": 2_000_000, "high": 4_000_000}


class CutShortError(InputError):
    """The answer reached its length limit."""


@dataclass(frozen=True)
class Reading:
    text: str = ""  # empty if the model finds no value
    chance: float = 0.5  # of a few of its tokens; some servers do not tell
    is_cut: bool = False


@dataclass
class Asker:
    chat: ChatTask
    model: str
    options: ChatOptions
    passwords: Mapping[str, str]
    action: Action
    instruction: str
    prompt: str = ""  # the first
    notes: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=lambda: Usage(0, 0))
    _pictures: dict[Page, Image.Image] = field(default_factory=dict)

    def all_at_once(
        self, files: Sequence[Attachment], fields: Sequence[Field]
    ) -> Generator[Status, None, dict[str, Any]]:
        """Each field's text or None, and for a table a list of such rows."""
        sampling = replace(self.options.sampling, json_schema=json.dumps(_shape(fields)))
        self.action.expect(1, sampling.max_tokens)
        request = (
            "Read these from the document, and answer in JSON. Copy each value exactly as it is"
            " printed. Use null for any it lacks."
        )
        question = "\n".join(filter(None, [self.instruction, request, *map(_listed, fields)]))
        asked = [Message("user", question, tuple(files))], replace(self.options, sampling=sampling)
        framing = Framing(checked=False, whole_pages=True)
        events = self.chat.answer(self.model, *asked, self.passwords, self.action, framing)
        answer = yield from self._follow(events)
        if self.action.cancelled:
            return {}
        try:  # a server that ignores the schema may put a fence around it
            found = json.loads(answer.text[answer.text.find("{") : answer.text.rfind("}") + 1])
            return {each.name: found[each.name] for each in fields}
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            if answer.is_cut:
                cause = "The answer was cut short before its last field"
                raise CutShortError(f"{cause}; allow a longer answer.") from error
            raise VlmDemoError("The model did not answer with these fields in JSON.") from error

    def one_by_one(
        self, pages: Mapping[Field, Page]
    ) -> Generator[Status, None, dict[Field, Reading]]:
        """Questions about one page share their start, which the model reads once."""
        backend, readings, fields = self.chat.backend_for(self.model), {}, list(pages)
        self.action.expect(len(fields), _SHORT_TOKENS)
        for first in range(0, len(fields), _AT_ONCE):
            requests = {f: self._request(f, pages[f]) for f in fields[first : first + _AT_ONCE]}
            self.prompt = self.prompt or backend.prepare(requests[fields[0]]).prompt
            with self.action.part() as part:
                streams = {f: part.start(backend, request) for f, request in requests.items()}
                for wanted, stream in streams.items():
                    readings[wanted] = yield from self._follow(stream)
            if self.action.cancelled:
                break
        return readings

    def _request(self, wanted: Field, page: Page) -> Request:
        options, spec = self.options, self.chat.backend_for(self.model).spec
        # The page's words do the reading, so the picture need only show the layout.
        detail = options.detail or (spec.default_detail if options.pictures_only else "low")
        length = min(options.sampling.max_tokens, _SHORT_TOKENS)
        sampling = replace(options.sampling, max_tokens=length)
        options = replace(options, detail=detail, sampling=sampling)
        blank = blank_request(spec, options, self.passwords, Framing(top_logprobs=1))
        if page not in self._pictures:
            self._pictures[page] = _picture_of(page, detail)
        picture = Picture(self._pictures[page], page.name)
        text = "" if options.pictures_only else f"{_as_text(page)}\n\n"
        question = "\n".join(filter(None, [self.instruction, _question(wanted)]))
        return replace(blank, turns=(*blank.turns, PromptTurn("user", (picture, text + question))))

    def _follow(self, events: Iterable[object]) -> Generator[Status, None, Reading]:
        text, logprobs, is_cut = "", [], False
        for event in events:
            if isinstance(event, Status):
                yield event
            elif isinstance(event, Plan):
                self.prompt, self.notes = event.prepared.prompt, list(event.notes)
            elif isinstance(event, Text):
                text += event.text
                yield Status("Reading the fields")
            elif isinstance(event, Token):
                logprobs.append(event.logprob)
            elif isinstance(event, Done):
                if event.finish_reason == "cancelled" and not self.action.cancelled:
                    raise ModelError(f"{self.model} stopped before it had answered.")
                counts = zip(vars(self.usage).values(), vars(event.usage).values(), strict=True)
                self.usage, is_cut = Usage(*map(sum, counts)), event.finish_reason == "length"
        usual = sum(logprobs) / max(1, len(logprobs) / _USUAL_TOKENS)
        chance = math.exp(usual) if logprobs else Reading.chance
        return Reading(text.strip().removesuffix("."), chance, is_cut)


def _picture_of(page: Page, detail: Detail) -> Image.Image:
    picture = page.file.picture(page.number, _PIXELS[detail])
    boxes = [box for phrase in page.phrases for *_, box in phrase.words]
    if detail != "low" or not boxes:
        return picture
    # One tile, without the margins. The model would stretch it too, but after shrinking it.
    edges = zip(bounds(boxes), (-1, -1, 1, 1), picture.size * 2, strict=True)
    left, top, right, bottom = (min(1, max(0, at + way * _MARGIN)) * n for at, way, n in edges)
    return picture.resize((_TILE, _TILE), Image.Resampling.LANCZOS, (left, top, right, bottom))


def _question(wanted: Field) -> str:
    about = f" ({wanted.description.rstrip('.')})" if wanted.description else ""
    if wanted.type == "boolean":
        return f"{wanted.words}{about}? Answer yes or no."
    choices = f" Choose from: {', '.join(map(str, wanted.choices))}." if wanted.choices else ""
    return f"What is the {wanted.words}{about}?{choices} Give a very brief answer."


def _as_text(page: Page) -> str:
    """With bars between its columns. Of a long page, the head and foot hold most fields."""
    text = ""
    for phrase in page.phrases:
        if not (before := phrase.before):
            text += "\n" * bool(text)
        elif -phrase.overlap(before) > _COLUMN_GAP * phrase.height:
            text += " " if text[-1] in ":：" or phrase.text[0] in ":：" else " | "
        else:
            text += " "
        text += phrase.text
    half = _MOST_TEXT // 2
    return text if len(text) <= _MOST_TEXT else f"{text[:half]}\n…\n{text[-half:]}"


def _listed(wanted: Field, indent: str = "") -> str:
    kind = " or ".join(map(str, wanted.choices)) or wanted.type.replace("any", "")
    about = "; ".join(filter(None, [kind, wanted.description]))
    line = f"{indent}- {json.dumps(wanted.name, ensure_ascii=False)}" + f": {about}" * bool(about)
    return "\n".join([line, *(_listed(each, "  ") for each in wanted.columns if each.name)])


def _shape(fields: Sequence[Field]) -> dict[str, Any]:
    """Numbers and dates are asked for as text: a model that converts them also changes them."""

    def shape(each: Field) -> dict[str, Any]:
        if each.columns:
            items = _shape(each.columns) if each.columns[0].name else shape(each.columns[0])
            return {"type": "array", "items": items}
        if each.choices:
            return {"enum": [*map(str, each.choices), None]}
        text = {"type": ["string", "null"], "maxLength": LONGEST_VALUE}
        return {"type": ["boolean", "null"]} if each.type == "boolean" else text

    return {
        "type": "object",
        "properties": {each.name: shape(each) for each in fields},
        "required": [each.name for each in fields],
        "additionalProperties": False,
    }
