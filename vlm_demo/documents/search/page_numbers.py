"""The numbers that a document's pages show, which may differ from their places in the file."""

import re
from collections.abc import Mapping
from itertools import pairwise

from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.search.terms import ROMAN, value_of

_NUMBER = rf"(\d{{1,4}}|{ROMAN})"
_AT_AN_EDGE = (
    re.compile(rf"^\W*{_NUMBER}(?:\s|\W*$)"),
    re.compile(rf"(?:^|\s){_NUMBER}\W*$"),
    re.compile(rf"\bpage {_NUMBER}\b"),
)
_EDGE_LINES = 2
_NEIGHBOURS = 4


def printed_numbers(pages: Mapping[int, PageText]) -> dict[int, str]:
    """A number at a page's edge counts if its neighbours count along."""
    found = {page: _edge_numbers(text.text, page) for page, text in pages.items()}
    counted = {}
    for page, candidates in found.items():
        nearby = [found.get(page + step, {}) for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1)]
        support = {series: sum(series in each for each in nearby) for series in candidates}
        best = max(support, key=support.__getitem__, default=None)
        if best and support[best] >= 3:
            counted[page] = candidates[best]
    counted = _with_gaps_filled(counted)
    numbers = {n: text.declared_number(n) or counted.get(n, "") for n, text in pages.items()}
    return {page: number for page, number in numbers.items() if number}


def _edge_numbers(text: str, page: int) -> dict[tuple[bool, int], str]:
    """By the series that each would belong to: its kind of numeral, and its offset."""
    lines = text.lower().splitlines()
    edges = [*lines[:_EDGE_LINES], *lines[-_EDGE_LINES:]]
    matches = (pattern.search(line) for line in edges for pattern in _AT_AN_EDGE)
    numbers = (match[1].lstrip("0") for match in matches if match)
    return {(n.isdecimal(), page - value_of(n)): n for n in numbers if n}


def _with_gaps_filled(counted: dict[int, str]) -> dict[int, str]:
    """A chapter's first page, or a full-page figure, often shows no number."""
    filled = dict(counted)
    pages = sorted(page for page, number in counted.items() if number.isdecimal())
    for before, after in pairwise(pages):
        offset = before - int(counted[before])
        if offset == after - int(counted[after]):
            filled |= {page: str(page - offset) for page in range(before, after)}
    return filled
