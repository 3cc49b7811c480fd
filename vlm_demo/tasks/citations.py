"""Finding the page behind each thing that a model wrote, since it cannot be trusted to cite."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.verdict import Evidence
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.passages import passages_of
from vlm_demo.documents.search.terms import terms, words
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.prompt.excerpts import WHOLE_PAGE
from vlm_demo.prompt.sweep import Sheet

_SUPPORTED = 0.6  # of a statement's terms, the rare ones counting more


class Citations:
    def __init__(self, sheets: Sequence[Sheet], name_files: bool) -> None:
        self._terms = {sheet: {*terms(sheet.text), *words(sheet.text)} for sheet in sheets}
        self._sheets_with = Counter(term for own in self._terms.values() for term in own)
        self._name_files = name_files

    def source(self, statement: str, among: Sequence[Sheet]) -> Sheet | None:
        """The page that holds most of its words and all of its numbers."""
        wanted = set(terms(statement) or words(statement))  # an item may be "IT"
        numbers = {term for term in wanted if term.isdecimal()}
        weights = {
            term: math.log(1 + len(self._terms) / max(1, self._sheets_with[term]))
            for term in wanted
        }
        held = {
            sheet: sum(weights[term] for term in wanted & self._terms[sheet])
            for sheet in among
            if numbers <= self._terms[sheet]
        }
        best = max(held, key=held.__getitem__, default=None)
        return best if best and held[best] > _SUPPORTED * sum(weights.values()) else None

    def cite(self, sheets: Sequence[Sheet]) -> str:
        """Such as " (p. 3)" or " (report.pdf, pp. 3–5)"."""
        cited = []
        for name, of_file in groupby(sheets, lambda sheet: sheet.name):
            pages = {sheet.page for sheet in of_file}
            where = f"{'pp.' if len(pages) > 1 else 'p.'} {format_pages(pages)}"
            cited.append(f" ({name}, {where})" if self._name_files else f" ({where})")
        return "".join(cited)


def evidence_for(statement: str, sheet: Sheet, documents: Documents) -> Evidence:
    """The passage of the page that shares the most with it, or else the whole page."""
    file, wanted = sheet.file, set(terms(statement))
    passages = []
    if wanted:
        with suppress(VlmDemoError):
            printed = documents.words(file.media, file.key, sheet.page)
            passages = passages_of(printed, file.media.size(sheet.page))
    best = max(passages, key=lambda each: len(wanted.intersection(terms(each.text))), default=None)
    region = (best.box, best.sentence or best.text) if best else (WHOLE_PAGE, "")
    return Evidence(
        sheet.name, file.attachment.digest, sheet.page, *region, file.media.has_password
    )
