"""From a document to its fields' values, each with its source."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlm_demo.backends.families import traits_named
from vlm_demo.core.events import Status, Usage
from vlm_demo.core.messages import Attachment
from vlm_demo.core.options import ChatOptions
from vlm_demo.documents.ocr import OcrError
from vlm_demo.prompt.files import OpenFile
from vlm_demo.prompt.page_search import PageSearch
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.extract.asking import Asker, CutShortError
from vlm_demo.tasks.extract.document import Document
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.following import follow
from vlm_demo.tasks.extract.habits import Detail
from vlm_demo.tasks.extract.labels import Likeness
from vlm_demo.tasks.extract.page import Page
from vlm_demo.tasks.extract.sums import checked
from vlm_demo.tasks.extract.tables import find_grids
from vlm_demo.tasks.extract.values import absent
from vlm_demo.tasks.extract.weighing import read_items, weigh
from vlm_demo.tasks.streams import Action

_PAGES_A_FIELD = 2
_UNREAD = "It may stand where the document's words were not read."
_NO_EMBEDDER = "Labels were matched by their spelling alone, without the embedder."


@dataclass(frozen=True)
class Extraction:
    details: dict[str, Detail]
    habits: list[str]  # what this document shows, for `settle` to apply to others
    notes: tuple[str, ...]
    pages: tuple[tuple[str, int], ...]  # those that were read, each with its file's name
    prompt: str  # the first
    usage: Usage  # of all its requests

    @property
    def values(self) -> dict[str, Any]:
        return {name: detail["value"] for name, detail in self.details.items()}


def extract(
    chat: ChatTask,
    model: str,
    files: Sequence[Attachment],
    fields: Sequence[Field],
    options: ChatOptions,
    passwords: Mapping[str, str],
    action: Action,
    instruction: str = "",
) -> Generator[Status, None, Extraction | None]:
    """The files are one document. None if it is cancelled."""
    chat.check(instruction or "-", options)
    yield Status(f"Preparing {model}")
    family, matcher = chat.backend_for(model).spec.family, chat.planner.documents.matcher
    finder = _PageFinder(chat, fields)
    for status in finder.read([chat.planner.files.open(each, passwords) for each in files]):
        if action.cancelled:
            return None
        yield status
    document = Document(finder.pages, fields, Likeness(matcher))
    asker = Asker(chat, model, options, passwords, action, instruction)
    details: dict[str, Detail] = {}
    items = next(filter(_has_figures, fields), None)
    if is_small := traits_named(family).small and document.has_writing:
        pages = {each: document.page_for(each) for each in fields if not each.columns}
        details = weigh(document, (yield from asker.one_by_one(pages)))
        details |= {items.name: read_items(document, items)} if items else {}
        finder.notes += [_NO_EMBEDDER] * (not matcher.embedder)
    if (rest := [each for each in fields if each.name not in details]) and not action.cancelled:
        picked = [replace(each, pages=finder.numbers(each) or None) for each in files]
        try:
            said = yield from asker.all_at_once(picked, rest)
            details |= {each.name: follow(document, each, said.get(each.name)) for each in rest}
        except CutShortError as error:
            if not is_small:
                raise
            details |= {each.name: absent(str(error)) for each in rest}  # it often repeats itself
    if action.cancelled:
        return None
    details = {each.name: details[each.name] for each in fields}
    if finder.has_gaps or not document.has_writing:
        empty = {name: each for name, each in details.items() if each["value"] is None}
        details |= {name: absent(*each["reasons"], _UNREAD) for name, each in empty.items()}
    if items and details[items.name]["value"]:
        details |= checked(details, document, items)
    read = tuple((page.name, page.number) for page in document.pages)
    notes = tuple(dict.fromkeys([*finder.notes, *asker.notes]))
    return Extraction(details, document.habits, notes, read, asker.prompt, asker.usage)


def _has_figures(table: Field) -> bool:
    return any(each.name and each.type in ("any", "number", "money") for each in table.columns)


class _PageFinder:
    """The pages that may hold the fields: all of a short file, and what search finds in others."""

    def __init__(self, chat: ChatTask, fields: Sequence[Field]) -> None:
        self._documents, self._most = chat.planner.documents, chat.planner.auto_pages
        self._fields = fields
        self.pages: list[Page] = []
        self.notes: list[str] = []
        self.has_gaps = False

    def read(self, files: Sequence[OpenFile]) -> Iterator[Status]:
        yield from self._documents.matcher.load(reranker=False)
        for file in (each for each in files if each.attachment.kind != "video"):
            self.notes += file.media.notes
            found: dict[int, Page] = {}
            is_whole = file.attachment.pages or len(file.pages) <= self._most
            for number in file.pages if is_whole else file.pages[:1]:
                yield from self._add(found, file, number)
            for field in () if is_whole else self._fields:
                yield from self._search(found, file, field)
            self.pages += [found[number] for number in sorted(found)]
            if not is_whole:
                self.has_gaps |= len(found) < len(file.pages)
                count, name = len(file.pages), file.attachment.name
                self.notes.append(f"Read {len(found)} of the {count:,} pages of {name}, by search.")

    def numbers(self, file: Attachment) -> tuple[int, ...]:
        return tuple(page.number for page in self.pages if page.file.attachment == file)

    def _search(self, found: dict[int, Page], file: OpenFile, field: Field) -> Iterator[Status]:
        question = " ".join(f"{each.words} {each.description}" for each in (field, *field.columns))
        choice = yield from PageSearch(self._documents, file, _PAGES_A_FIELD).find(question.strip())
        self.notes += choice.notes
        for number in choice.pages:
            yield from self._add(found, file, number)
        for step in (-1, 1) if field.columns else ():  # a table may run over many pages
            first = number = choice.pages[0]
            while (number := number + step) in file.pages:
                yield from self._add(found, file, number)
                if len(find_grids([found[first], found[number]])) < 2:
                    break

    def _add(self, found: dict[int, Page], file: OpenFile, number: int) -> Iterator[Status]:
        if number not in found:
            yield Status(f"Reading the words on page {number} of {file.attachment.name}")
            try:
                words = self._documents.words(file.media, file.key, number)
            except OcrError as error:
                words, self.has_gaps = [], True
                self.notes.append(f"Page {number} of {file.attachment.name}: {error}")
            found[number] = Page(file, number, words)
