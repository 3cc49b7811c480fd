"""A plan to read every page of some documents, in sections that each fit one prompt."""

import math
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from PIL import Image

from vlm_demo.backends.contract import Backend, Part, Picture, PromptTurn, Request
from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.documents.documents import Documents
from vlm_demo.media.page_ranges import name_pages
from vlm_demo.prompt.files import OpenFile
from vlm_demo.prompt.fitting import Pages, on_own_lines
from vlm_demo.prompt.page_search import PageSearch
from vlm_demo.prompt.planning import Framing, Plan, Planner, blank_request

_PIXELS = 2_000_000
_MOST_PICTURES = 4  # in a section of a long document; servers often allow no more
# Tokens. On a CPU, a short section keeps a small model's attention and shows progress often.
_SECTION_ON_A_CPU, _SECTION, _LEAST_SECTION = 1_500, 12_000, 200
_FOR_INSTRUCTIONS = 40


@dataclass(frozen=True, eq=False)
class Sheet:
    """A page, or a part of one whose text is too long for a prompt."""

    file: OpenFile
    page: int
    text: str
    is_pictured: bool

    @property
    def name(self) -> str:
        return self.file.attachment.name

    def parts(self) -> list[Part]:
        """Pictures are drawn only now, so that a long document is never in memory whole."""
        label = f"page {self.page} of {self.name}"
        drawn = [Picture(self.file.picture(self.page, _PIXELS), label)] if self.is_pictured else []
        return [*drawn, f"{self.text}\n\n"]


Section = Sequence[Sheet]


@dataclass(frozen=True, kw_only=True)
class Sweep(Plan):
    """Its request is the first section's, without pictures."""

    question: str
    is_list: bool  # or else a summary
    files: Sequence[OpenFile]
    sections: Sequence[Section]
    room: int  # tokens for a section's pages
    is_slow: bool  # the model, so that it is asked to write little
    blank: Request

    @property
    def pages(self) -> Pages:
        """Those to be read, which are the same for any model; `passages` has those read so far."""
        return frozenset((file.attachment.digest, n) for file in self.files for n in file.pages)


def plan_sweep(
    planner: Planner,
    backend: Backend,
    messages: Sequence[Message],
    options: ChatOptions,
    passwords: Mapping[str, str],
    framing: Framing,
) -> Generator[Status, None, Sweep | None]:
    """None unless the question is about all of the newest documents, and its answer free text."""
    newest = next((each.attachments for each in reversed(messages) if each.attachments), ())
    counts = [len(each.pages or range(each.page_count)) for each in newest]
    if max(counts, default=0) < 2 or any(each.kind == "video" for each in newest):
        return None
    is_shaped = options.sampling.json_schema or options.sampling.regex or framing.answer_prefix
    if is_shaped or framing.background or framing.only is not None or not framing.checked:
        return None
    matcher, question, spec = planner.documents.matcher, messages[-1].text, backend.spec
    yield from matcher.load(reranker=False)
    if (intent := matcher.intent(framing.asked or question)) not in ("summary", "list"):
        return None
    blank, is_slow = blank_request(spec, options, passwords, framing), planner.spares_pages()
    room = spec.context_tokens - min(options.sampling.max_tokens, spec.context_tokens // 4)
    room -= backend.prepare(request_for(blank, [question])).prompt_tokens + _FOR_INSTRUCTIONS
    at_once = not is_slow and sum(counts) <= planner.auto_pages  # as for any other question
    room = room if at_once else min(room, _SECTION_ON_A_CPU if is_slow else _SECTION)
    most_pictures = 1 if spec.single_picture else sum(counts) if at_once else _MOST_PICTURES
    # Where pictures are cheap, a list gets them all: it may be of things that no text names.
    pictured = at_once or (intent == "list" and not is_slow)
    files = [planner.files.open(each, passwords) for each in newest]
    sections: list[Section] = []
    for file in files if room >= _LEAST_SECTION else ():
        sheets = yield from _sheets(file, planner.documents, options.pictures_only, pictured)
        if not is_slow:  # a small model would list the labels
            sheets = [replace(each, text=f"[Page {each.page}]\n{each.text}") for each in sheets]
        sections += yield from _sections(sheets, backend, blank, room, most_pictures)
    if not sections:
        return None  # the usual plan names the cause
    first = request_for(blank, [*(f"{sheet.text}\n\n" for sheet in sections[0]), question])
    notes = [*spec.notes, *(note for file in files for note in file.media.notes)]
    older = (file for each in messages for file in each.attachments if file not in newest)
    notes += (f"Left out {file.name}: this covers only the files added last." for file in older)
    return Sweep(
        *(spec, first, backend.prepare(first), (), tuple(notes)),
        question=question,
        is_list=intent == "list",
        files=files,
        sections=sections,
        room=room,
        is_slow=is_slow,
        blank=blank,
    )


def request_for(blank: Request, parts: Sequence[Part]) -> Request:
    return replace(blank, turns=(*blank.turns, PromptTurn("user", on_own_lines(parts))))


def describe(sheets: Sequence[Sheet]) -> str:
    """Such as "pages 1–3 of a.pdf and page 1 of b.pdf"."""
    files = groupby(sheets, lambda sheet: sheet.name)
    return " and ".join(f"{name_pages({s.page for s in run})} of {name}" for name, run in files)


def _sheets(
    file: OpenFile, documents: Documents, pictures_only: bool, pictured: bool
) -> Generator[Status, None, list[Sheet]]:
    """A page whose writing is not all in its text goes as a picture too."""
    if pictures_only or (file.attachment.kind == "image" and file.attachment.page_count == 1):
        return [Sheet(file, page, "", True) for page in file.pages]
    if file.attachment.pages is None:  # indexing reads on every core
        yield from PageSearch(documents, file, 1).indexed()
    sheets = []
    for page in file.pages:
        yield Status(f"Opening page {page} of {file.attachment.name}")
        try:
            text = documents.text(file.media, file.key, page)
        except VlmDemoError:
            sheets.append(Sheet(file, page, "", True))
        else:
            is_lacking = text.is_textless or text.unread is not None
            sheets.append(Sheet(file, page, _unwrapped(text.text), pictured or is_lacking))
    return sheets


def _unwrapped(text: str) -> str:
    """A small model would copy the breaks in the middle of words and sentences."""
    return re.sub(r"(-?)\n(?=[a-zà-ÿа-я])", lambda found: "" if found[1] else " ", text)


def _sections(
    sheets: Sequence[Sheet], backend: Backend, blank: Request, room: int, most_pictures: int
) -> Generator[Status, None, list[Section]]:
    def tokens(parts: Sequence[Part]) -> int:
        return backend.prepare(request_for(replace(blank, turns=()), parts)).prompt_tokens

    def measured(sheet: Sheet) -> Iterator[tuple[Sheet, int]]:
        text = tokens([f"{sheet.text}\n\n"]) - frame
        if (cost := text + picture * sheet.is_pictured) <= room or len(sheet.text) < 2:
            yield sheet, cost
            return
        middle = 0 if sheet.is_pictured else len(sheet.text) // 2
        cut = sheet.text.rfind("\n", middle // 2, middle) + 1 or middle
        yield from measured(replace(sheet, text=sheet.text[:cut]))
        yield from measured(replace(sheet, text=sheet.text[cut:], is_pictured=False))

    sections: list[list[Sheet]] = []
    frame, picture, left, pictures_left = tokens([" "]), 0, 0, 0
    for whole in sheets:
        yield Status(f"Dividing {whole.name} into sections")
        try:
            if whole.is_pictured:
                picture = tokens([_stand_in(whole)]) - frame
        except InputError:
            continue  # the answer names the pages that were read
        for sheet, cost in measured(whole):
            if not sections or cost > left or sheet.is_pictured > pictures_left:
                sections.append([])
                left, pictures_left = room, most_pictures
            sections[-1].append(sheet)
            left, pictures_left = left - cost, pictures_left - sheet.is_pictured
    return list(sections)


def _stand_in(sheet: Sheet) -> Picture:
    """A blank of the page's shape costs as many tokens, and needs no drawing."""
    width, height = sheet.file.media.size(sheet.page)
    scale = math.sqrt(_PIXELS / (width * height))
    return Picture(Image.new("RGB", (math.ceil(width * scale), math.ceil(height * scale))))
