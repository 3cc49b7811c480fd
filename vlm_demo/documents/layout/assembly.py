"""Blocks to Markdown: without the page's furniture, and with numbered sections in order."""

import itertools
import re
from collections.abc import Sequence

from vlm_demo.documents.layout.blocks import Block

_NUMBERED = re.compile(r"(\d{1,3})[.)]\s")
_INDENT = 0.03


def assemble(blocks: Sequence[Block], is_page: bool = True) -> str:
    """What is not a page, such as a screenshot or a receipt, has no headers or footers."""
    body = [block for block in blocks if not (is_page and block.is_running)]
    comments = [block for block in body if block.kind == "comment"]
    printed = [block for block in body or blocks if block.kind != "comment"]
    return "\n\n".join(map(_markdown, [*_by_section_number(printed), *comments]))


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
