"""A page cut into passages: stretches of prose, table rows with their headers, and figures.

Only the words' boxes are used, so a scan is cut like a text layer, and in milliseconds.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from vlm_demo.core.numbers import CURRENCY, SCALES
from vlm_demo.documents.grids import YEAR, Cell, tables_in
from vlm_demo.documents.runs import Line, Run, joined, lines_of, overlap
from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box

# Lengths are in bytes, which track a small model's tokens in any script.
_PASSAGE, _SHORT = 420, 90
_PROSE_LINE = 45
_LARGE = 1.08  # of the usual height of a line, for a heading
_SENTENCE_END = re.compile(r"(?<=[^\W\d_]{3}[.!?])\s+|(?<=[\d)%”][.!?])\s+(?=[A-Z])|(?<=[。！？])")
_AMOUNT = rf"(?:(?:{CURRENCY}) ?\d(?:[\d.,]*\d)?(?: (?:{'|'.join(SCALES)})\b)?|\d[\d.,]* ?%)"
_AND = r"(?: ?,? (?:and|und|y|et|e|и) | ?, )"
_AMOUNTS, _YEARS = (re.compile(f"{one}(?:{_AND}{one})+") for one in (_AMOUNT, YEAR.pattern))
_BROKEN_WORD = re.compile(r"(?<=[^\W\d_])[-\xad]\n(?=[a-zà-ÿа-я])")


@dataclass(frozen=True)
class Passage:
    kind: Literal["text", "row", "figure"]
    box: Box  # for a row, up to its headers
    body: str  # for a row, its label
    heading: str = ""  # for a row, the table's title and the section of the table
    cells: tuple[Cell, ...] = ()
    sentence: str = ""  # of a row that is printed as one

    @property
    def text(self) -> str:
        """Each value stands beside its header, so that no reader can slip a column."""
        cells = (f"{cell.column}: {cell.text}" if cell.column else cell.text for cell in self.cells)
        return f"{self.body} — {'; '.join(cells)}" if self.cells else self.body


def passages_of(words: Sequence[Word], size: tuple[float, float]) -> list[Passage]:
    lines = lines_of(words, size)
    passages: list[Passage] = []
    done, usual = 0, median([line[0].height for line in lines] or [0])
    for start, end, rows in tables_in(lines):
        passages += _prose(lines[done:start], usual)
        passages += (Passage("row", *row) for row in rows)
        done = end
    return [*passages, *_prose(lines[done:], usual)]


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _prose(lines: Sequence[Line], usual_height: float) -> Iterator[Passage]:
    """Short paragraphs, such as headings and a list's items, go with those that follow."""
    held: list[tuple[str, list[Run]]] = []
    heading = ""
    for paragraph in _paragraphs([joined(line) for line in lines]):
        first = paragraph[0]
        if first.height > _LARGE * usual_height and first.size < _PROSE_LINE and not paragraph[1:]:
            if sum(_size(text) for text, _ in held) > _SHORT / 2:
                yield _passage(held, heading)
                held = []
            heading = first.text
        for index, (sentence, runs) in enumerate(_sentences(paragraph)):
            if row := _as_row(sentence, joined(runs).shown):
                yield row
                continue
            size = sum(_size(text) for text, _ in held)
            is_break = not index and size > _SHORT and joined(paragraph).size > _SHORT / 3
            if size > _SHORT / 2 and (is_break or size + _size(sentence) > _PASSAGE):
                yield _passage(held, heading)
                held = []
            held.append((sentence, runs))
    if held:
        yield _passage(held, heading)


def _as_row(sentence: str, box: Box) -> Passage | None:
    """A sentence that lists amounts and as many years is a table's row, and as easily misread."""
    amounts, years = _AMOUNTS.search(sentence), _YEARS.search(sentence)
    if not (amounts and years) or len(YEAR.findall(sentence)) > len(YEAR.findall(years[0])):
        return None
    values, columns = re.findall(_AMOUNT, amounts[0]), YEAR.findall(years[0])
    if len(values) != len(columns) or len(re.findall(_AMOUNT, sentence)) > len(values):
        return None
    before, after = sentence[: amounts.start()], sentence[amounts.end() :]
    label = _YEARS.sub("", before).strip(" ,") or _YEARS.sub("", after).strip(" ,.")
    cells = tuple(map(Cell, columns, values))
    return Passage("row", box, label, cells=cells, sentence=sentence) if label else None


def _paragraphs(lines: Sequence[Run]) -> Iterator[list[Run]]:
    paragraph: list[Run] = []
    for line in lines:
        if paragraph:
            last = paragraph[-1]
            gap = (line.box[1] - last.box[3]) / max(min(line.height, last.height), 1e-6)
            is_next = -1 < gap < 0.7 and overlap(line.box, last.box) > 0
            if not (is_next or (line.text[0].islower() and last.size > _PROSE_LINE)):
                yield paragraph
                paragraph = []
        paragraph.append(line)
    if paragraph:
        yield paragraph


def _sentences(lines: Sequence[Run]) -> Iterator[tuple[str, list[Run]]]:
    """Each with the lines that it is on. A line ends one that has grown too long."""
    text, runs = "", list[Run]()
    for line in lines:
        for index, piece in enumerate(_SENTENCE_END.split(line.text + " ")):
            if text and (index or _size(text) > _PASSAGE):
                yield " ".join(_BROKEN_WORD.sub("", text).split()), runs
                text, runs = "", []
            if piece.strip():
                text, runs = f"{text}\n{piece.strip()}", [*runs, line]
    if text:
        yield " ".join(_BROKEN_WORD.sub("", text).split()), runs


def _passage(sentences: Sequence[tuple[str, list[Run]]], heading: str) -> Passage:
    runs = list(dict.fromkeys(run for _, lines in sentences for run in lines))
    text = " ".join(sentence for sentence, _ in sentences)
    is_scattered = len(runs) > 3 and _size(text) < len(runs) * _PROSE_LINE / 3
    return Passage("figure" if is_scattered else "text", joined(runs).shown, text, heading)
