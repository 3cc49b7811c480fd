"""Page lists as people write them: `1, 3-5`."""

import re
from collections.abc import Collection, Iterable
from itertools import groupby

from vlm_demo.core.errors import InputError

_DASH = re.compile(r" ?[-‐‑‒–—−] ?")
_SEPARATORS = re.compile(r"[,; ，、]+")
_RANGE = re.compile(r"(?P<first>[0-9]+)(?P<dash>-(?P<last>[0-9]+)?)?")
_LONGEST_QUOTE = 20


def parse_pages(text: str, page_count: int, name: str) -> tuple[int, ...]:
    """The pages that `text` names, sorted and unique. `3-` runs to the last page."""
    tidy = _DASH.sub("-", " ".join(text.split()))
    parts = [part for part in _SEPARATORS.split(tidy) if part]
    if not parts:
        raise InputError(f"No pages of {name} were given; write them like 1,3-5.")
    pages: list[int] = []
    for first, last in sorted(_parse_range(part, page_count, name) for part in parts):
        pages.extend(range(max(first, pages[-1] + 1) if pages else first, last + 1))
    return tuple(pages)


def page_runs(pages: Iterable[int]) -> list[list[int]]:
    groups = groupby(enumerate(sorted(set(pages))), key=lambda pair: pair[1] - pair[0])
    return [[page for _, page in group] for _, group in groups]


def format_pages(pages: Iterable[int]) -> str:
    """Write pages as `1, 3–5`."""
    runs = page_runs(pages)
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def name_pages(pages: Collection[int]) -> str:
    return f"{'page' if len(pages) == 1 else 'pages'} {format_pages(pages)}"


def missing_page(page: str, page_count: int, name: str) -> InputError:
    pages = "only 1 page" if page_count == 1 else f"pages 1 to {page_count}"
    return InputError(f"{name} has no page {_shorten(page)}; it has {pages}.")


def _parse_range(part: str, page_count: int, name: str) -> tuple[int, int]:
    match = _RANGE.fullmatch(part)
    if not match:
        raise InputError(
            f"{_shorten(part)!r} is not a page or range of {name}; write pages like 1,3-5."
        )
    first = _parse_page(match["first"], page_count, name)
    if not match["last"]:
        return first, page_count if match["dash"] else first
    last = _parse_page(match["last"], page_count, name)
    if last < first:
        raise InputError(f"Pages {first}-{last} of {name} run backwards; write {last}-{first}.")
    return first, last


def _parse_page(digits: str, page_count: int, name: str) -> int:
    digits = digits.lstrip("0") or "0"
    # The length comes first because int() refuses thousands of digits.
    if len(digits) > len(str(page_count)) or not 1 <= int(digits) <= page_count:
        raise missing_page(digits, page_count, name)
    return int(digits)


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"
