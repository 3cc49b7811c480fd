"""Blocks to Markdown: without the page's furniture, and with numbered sections in order."""

import itertools
import re
from collections.abc import Sequence

from vlm_demo.documents.layout.blocks import Block

# Shares of the page's height:
_OUTER = 0.2  # further in, what the layout model calls a header is more often a title or a total
_MARGIN = 0.1
_PAGE_NUMBER = re.compile(r"(?i)[-–— ]*(page )?(\d{1,4}|[ivx]{1,6})( ?(/|of) ?\d{1,4})?[-–— ]*")
_NUMBERED = re.compile(r"(\d{1,3})[.)]\s")
_INDENT = 0.03


def assemble(blocks: Sequence[Block], is_page: bool = True) -> str:
    """What is not a page, such as a screenshot or a receipt, has no headers or footers."""
    body = [block for block in blocks if not (is_page and _is_furniture(block))]
    return "\n\n".join(map(_markdown, _by_section_number(body or list(blocks))))


def _is_furniture(block: Block) -> bool:
    _, top, _, bottom = block.box
    at_foot, at_head = top > 1 - _MARGIN, bottom < _MARGIN
    is_number = bool(_PAGE_NUMBER.fullmatch(block.text))
    if block.kind in ("page-header", "page-footer"):
        is_sideways = bottom - top > _OUTER > block.box[2] - block.box[0]
        return is_number or is_sideways or bottom < _OUTER or top > 1 - _OUTER
    return (at_foot or at_head) and not block.level and (is_number or block.recurs)


def _by_section_number(blocks: list[Block]) -> list[Block]:
    """A grid of cards may run across or down; only their numbers tell which."""
    numbers = {b: int(found[1]) for b in blocks if b.level and (found := _NUMBERED.match(b.text))}
    ordered = sorted(numbers, key=numbers.__getitem__)
    if not ordered or sorted(numbers.values()) != _counting_from(numbers[ordered[0]], len(ordered)):
        return blocks
    pairs = itertools.pairwise(blocks)
    abreast = any(a in numbers and b in numbers and a.box[2] < b.box[0] for a, b in pairs)
    if ordered == list(numbers) and not abreast:
        return blocks
    sections: dict[Block | None, list[Block]] = {heading: [] for heading in (None, *ordered)}
    heading = None
    for block in blocks:
        heading = block if block in numbers else _heading_over(block, ordered) or heading
        sections[heading].append(block)
    return [block for section in sections.values() for block in section]


def _counting_from(first: int, count: int) -> list[int]:
    return list(range(first, first + count))


def _heading_over(block: Block, headings: list[Block]) -> Block | None:
    """The lowest one above it, in the last column that starts to its left."""
    starts = [h.box[0] for h in headings if h.box[0] < block.box[0] + _INDENT]
    column = [h for h in headings if starts and abs(h.box[0] - max(starts)) < _INDENT]
    above = [h for h in column if h.box[1] < block.box[1]]
    return max(above, key=lambda h: h.box[1], default=None)


def _markdown(block: Block) -> str:
    if block.level:
        return f"{'#' * block.level} {' '.join(block.text.split())}"
    if block.kind == "table":
        return block.text
    return re.sub(r"(?m)^(?=#+ |>|```|~~~|[-=]+ *$)", r"\\", block.text)  # print, not Markdown
