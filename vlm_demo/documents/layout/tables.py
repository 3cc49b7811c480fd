"""PyMuPDF's grids filled with the page's words: as Markdown where that can hold them, or HTML."""

import html
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlm_demo.documents.layout.blocks import escaped
from vlm_demo.media.geometry import Box, bounds
from vlm_demo.media.pdf.bidi import leans_right
from vlm_demo.media.pdf.lines import Line
from vlm_demo.media.pdf.rows import are_amounts, rows_of

_ROW = re.compile(r"<tr\b[^>]*>(.*?)</tr>", re.DOTALL)
_CELL = re.compile(r"<(t[hd])\b([^>]*)>")
_WHOLE_TABLE = 0.9  # of its words


@dataclass(frozen=True)
class Cell:
    box: Box
    heading: bool = False
    columns: int = 1
    rows: int = 1
    text: str = ""


Grid = list[list[Cell]]


def grids_of(table: dict[str, Any]) -> list[Grid]:
    """Only the shape is taken: PyMuPDF's text for a cell includes what the page does not show."""
    if found := table.get("html_tables"):
        return [list(_rows(each["html"], each["cells"])) for each in found]
    return [[[Cell(tuple(box)) for box in row] for row in table["cells"]]] if table["cells"] else []


def table_text(
    grids: Sequence[Grid], lines: Sequence[Line], joined: Callable[[list[Line]], str]
) -> str:
    """Empty if the grids miss much of the text. `joined` makes a cell's text from its lines."""
    cells = [cell for grid in grids for row in grid for cell in row]
    if not cells:
        return ""
    held: dict[Cell, list[Line]] = defaultdict(list)
    strays = 0
    for line in lines:
        parts = defaultdict(list)
        for word in line.words:
            cell = min(cells, key=lambda cell: _distance(word.box, cell.box))
            strays += _distance(word.box, cell.box) > line.size
            parts[cell].append(word)
        for cell, words in parts.items():
            held[cell].append(line.part(words))
    if strays > (1 - _WHOLE_TABLE) * sum(len(line.words) for line in lines):
        return ""
    texts = []
    for grid in grids:
        rows = [
            [replace(cell, text=_cell_text(held[cell], part, joined)) for cell in row]
            for row in grid
            for part in _true_rows(row, held, can_part=all(cell.rows == 1 for cell in cells))
        ]
        texts.append(formatted(rows))
    return "\n\n".join(filter(None, texts))


def _true_rows(row: list[Cell], held: dict[Cell, list[Line]], can_part: bool) -> list[list[Line]]:
    """Without rules between them, a whole list of items and prices is found as one row."""
    lines = [line for cell in row for line in held[cell]]
    stacks = [held[cell] for cell in row if len(rows_of(held[cell])) > 1 + cell.heading]
    is_list = can_part and len(stacks) > 1 and any(map(are_amounts, stacks))
    return rows_of(lines) if is_list else [lines]


def _cell_text(lines: list[Line], row: list[Line], joined: Callable[[list[Line]], str]) -> str:
    lines = [line for line in lines if line in row]
    return " ".join(joined(lines).split()) if lines else ""


def _rows(source: str, boxes: list[list[Any]]) -> Iterator[list[Cell]]:
    for markup, slots in zip(_ROW.findall(source), boxes, strict=True):
        tags, areas = _CELL.findall(markup), [tuple(box) for box in slots if box]
        if len(tags) == 1 < len(areas):  # a section's heading, across the table
            areas = [bounds(areas)]
        row = []
        for (tag, attributes), area in zip(tags, areas, strict=False):
            spans = {name: int(n) for name, n in re.findall(r'(col|row)span="(\d+)"', attributes)}
            row.append(Cell(area, tag == "th", spans.get("col", 1), spans.get("row", 1)))
        yield row


def _distance(word: Box, cell: Box) -> float:
    x, y = (word[0] + word[2]) / 2, (word[1] + word[3]) / 2
    return max(cell[0] - x, x - cell[2], cell[1] - y, y - cell[3], 0)


def formatted(rows: Grid) -> str:
    cells = [cell for row in rows for cell in row]
    if not any(cell.text for cell in cells):
        return ""
    if all(cell.rows == 1 for cell in cells):
        rows = [row for row in rows if any(cell.text for cell in row)]
    if leans_right("".join(cell.text for cell in cells)):
        rows = [row[::-1] for row in rows]
    headings = next((n for n, row in enumerate(rows) if not all(c.heading for c in row)), 1)
    if headings <= 1 and all(cell.columns == cell.rows == 1 for cell in cells):
        return _as_markdown(rows)
    if headings > 1 and all(cell.text for cell in rows[1][1:]):
        rows[0] = _spread(rows[0])
    return _as_html(rows)


def _spread(row: list[Cell]) -> list[Cell]:
    """A heading that is centred over several columns is found in only one of them."""
    filled = [index for index, cell in enumerate(row) if index and cell.text]
    if not filled or any(cell.columns > 1 or cell.rows > 1 for cell in row):
        return row
    width, rest = divmod(len(row) - 1, len(filled))
    if rest or any((index - 1) // width != n for n, index in enumerate(filled)):
        return row
    return [row[0], *(replace(row[index], columns=width) for index in filled)]


def _as_markdown(rows: Grid) -> str:
    width = max(map(len, rows))
    texts = [[escaped(cell.text).replace("|", "\\|") for cell in row] for row in rows]
    texts = [row + [""] * (width - len(row)) for row in texts]
    texts.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row)} |" for row in texts)


def _as_html(rows: Grid) -> str:
    lines = (f"<tr>{''.join(map(_html_cell, row))}</tr>" for row in rows)
    return "\n".join(["<table>", *lines, "</table>"])


def _html_cell(cell: Cell) -> str:
    tag = "th" if cell.heading else "td"
    spans = (("colspan", cell.columns), ("rowspan", cell.rows))
    attributes = "".join(f' {name}="{count}"' for name, count in spans if count > 1)
    return f"<{tag}{attributes}>{html.escape(cell.text, quote=False)}</{tag}>"
