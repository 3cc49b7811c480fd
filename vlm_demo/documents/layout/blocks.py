"""A page as blocks, which pass from the PDF worker to the app; and blocks as Markdown."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from markdown_it import MarkdownIt

from vlm_demo.media.geometry import Box

Item = TypeVar("Item")

_NUMBERED = re.compile(r"(\d{1,3})[.)]\s")
_INDENT = 0.03
_MARK = re.compile(r"\*|(?<![^\W_])_|_(?![^\W_])")
_PARSER = MarkdownIt("zero").enable("emphasis")


@dataclass(frozen=True)
class Region:
    """What a model may write better than the page's own words can."""

    kind: Literal["formula", "inline formula", "table"]
    box: Box  # in fractions of the upright page
    text: str  # which stands if no model does
    printed: str  # the characters to hold a model's version to
    bold: str = ""  # letters among them, which a model may not see as bold
    lines: tuple[tuple[str, Box], ...] = ()  # of a table, in order, to hold a model's columns to


@dataclass(frozen=True)
class Block:
    kind: str  # PyMuPDF's class, such as "text", "table" or "section-header"; or "comment"
    box: Box  # in fractions of the upright page
    text: str  # Markdown, without a heading's marks, and with a `slot` for each region
    level: int = 0  # of a heading
    is_running: bool = False  # a page number, or a header or footer that other pages repeat
    regions: tuple[Region, ...] = ()
    cells: tuple[tuple[str, int], ...] = ()  # of a model's table: those in one column, and which

    def filled(self, written: Mapping[Region, str]) -> "Block":
        text = self.text
        for n, region in enumerate(self.regions):
            text = text.replace(slot(n), written.get(region, region.text))
        return Block(self.kind, self.box, text, self.level, self.is_running)


def slot(number: int) -> str:
    return f"\0{number}\0"  # which no page's text holds


def escaped(text: str, within: str = "") -> str:
    """Only where Markdown would swallow the marks of the passage that it is `within`: 2*3*4."""
    if not _MARK.search(text):
        return text
    tokens = _PARSER.parseInline(within or text)[0].children or ()
    return _MARK.sub(r"\\\g<0>", text) if any(token.nesting for token in tokens) else text


def assemble(blocks: Sequence[Block]) -> str:
    comments = [block for block in blocks if block.kind == "comment"]
    printed = [block for block in blocks if block.kind != "comment"]
    return "\n\n".join(map(_markdown, [*_by_section_number(printed), *comments]))


def insert_in_order(stray: Block, blocks: list[Block]) -> None:
    """After the nearest block above it in its column."""

    def is_above(box: Box) -> bool:
        return box[1] <= stray.box[1] and box[0] < stray.box[2] and stray.box[0] < box[2]

    above = [(block.box[3], n + 1) for n, block in enumerate(blocks) if is_above(block.box)]
    below = (n for n, block in enumerate(blocks) if block.box[1] > stray.box[1])
    blocks.insert(max(above)[1] if above else next(below, len(blocks)), stray)


def touching(items: Iterable[Item], touch: Callable[[Item, Item], bool]) -> list[list[Item]]:
    """Groups of those that are joined by a chain of touches, in the order of their first."""
    groups: list[list[Item]] = []
    for item in items:
        touched = [n for n, group in enumerate(groups) if any(touch(item, x) for x in group)]
        joined = [other for n in touched for other in groups[n]] + [item]
        groups = [group for n, group in enumerate(groups) if n not in touched]
        groups.insert(touched[0] if touched else len(groups), joined)
    return groups


def _by_section_number(blocks: list[Block]) -> list[Block]:
    """A grid of cards may run across or down; only their numbers tell which."""
    numbers = {b: int(found[1]) for b in blocks if b.level and (found := _NUMBERED.match(b.text))}
    ordered = sorted(numbers, key=numbers.__getitem__)
    if not ordered or any(numbers[b] != numbers[a] + 1 for a, b in itertools.pairwise(ordered)):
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


def _heading_over(block: Block, headings: list[Block]) -> Block | None:
    """The lowest one above it, in the last column that starts to its left."""
    starts = [h.box[0] for h in headings if h.box[0] < block.box[0] + _INDENT]
    column = [h for h in headings if starts and abs(h.box[0] - max(starts)) < _INDENT]
    above = [h for h in column if h.box[1] < block.box[1]]
    return max(above, key=lambda h: h.box[1], default=None)


def _markdown(block: Block) -> str:
    if block.level:
        return f"{'#' * block.level} {escaped(' '.join(block.text.split()))}"
    if block.kind in ("table", "formula", "code"):
        return block.text
    return re.sub(r"(?m)^(?=#+ |>|```|~~~|[-=]+ *$)", r"\\", block.text)  # print, not Markdown
