"""PyMuPDF's HTML tables, tidied, and as Markdown where that can hold them."""

import html
import re
from dataclasses import dataclass, replace

from vlm_demo.documents.layout.paragraphs import tidy

_ROW = re.compile(r"<tr\b[^>]*>(.*?)</tr>", re.DOTALL)
_CELL = re.compile(r"<(t[hd])\b([^>]*)>(.*?)</\1>", re.DOTALL)


@dataclass(frozen=True)
class _Cell:
    text: str
    heading: bool
    columns: int = 1
    rows: int = 1


def table_text(source: str) -> str:
    rows = [[_cell(*parts) for parts in _CELL.findall(row)] for row in _ROW.findall(source)]
    if not any(cell.text for row in rows for cell in row):
        return ""
    headings = next((n for n, row in enumerate(rows) if not all(c.heading for c in row)), 1)
    spanned = any(cell.columns > 1 or cell.rows > 1 for row in rows for cell in row)
    if headings <= 1 and not spanned:
        return _as_markdown(rows)
    if headings > 1 and all(cell.text for cell in rows[1][1:]):
        rows[0] = _spread(rows[0])
    return _as_html(rows)


def _cell(tag: str, attributes: str, content: str) -> _Cell:
    spans = {name: int(n) for name, n in re.findall(r'(col|row)span="(\d+)"', attributes)}
    text = re.sub(r"<[^>]+>", "", re.sub(r"<br ?/?>", " ", content))
    return _Cell(tidy(html.unescape(text)), tag == "th", spans.get("col", 1), spans.get("row", 1))


def _spread(row: list[_Cell]) -> list[_Cell]:
    """A heading that is centred over several columns is found in only one of them."""
    filled = [index for index, cell in enumerate(row) if index and cell.text]
    if not filled or any(cell.columns > 1 or cell.rows > 1 for cell in row):
        return row
    width, rest = divmod(len(row) - 1, len(filled))
    if rest or any((index - 1) // width != n for n, index in enumerate(filled)):
        return row
    return [row[0], *(replace(row[index], columns=width) for index in filled)]


def _as_markdown(rows: list[list[_Cell]]) -> str:
    width = max(map(len, rows))
    texts = [[c.text.replace("|", "\\|") for c in row] + [""] * (width - len(row)) for row in rows]
    texts.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row)} |" for row in texts)


def _as_html(rows: list[list[_Cell]]) -> str:
    lines = (f"<tr>{''.join(map(_html_cell, row))}</tr>" for row in rows)
    return "\n".join(["<table>", *lines, "</table>"])


def _html_cell(cell: _Cell) -> str:
    tag = "th" if cell.heading else "td"
    spans = (("colspan", cell.columns), ("rowspan", cell.rows))
    attributes = "".join(f' {name}="{count}"' for name, count in spans if count > 1)
    return f"<{tag}{attributes}>{html.escape(cell.text, quote=False)}</{tag}>"
