"""A page cut into passages: stretches of prose, table rows with their headers, and figures.

Only the words' boxes are used, so a scan is cut like a text layer, and in milliseconds.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vlm_demo.documents.runs import Line, Run, joined, lines_of, overlap
from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box, bounds

# Lengths are in bytes, which track a small model's tokens in any script.
_PASSAGE, _SHORT, _LONGEST_LABEL = 420, 90, 160
_PROSE_LINE = 45
_MOST_HEADER_LINES, _MOST_LINES_BETWEEN_ROWS = 5, 3
_YEAR = re.compile(r"(?:\w{1,3} ?)?(?:19|20)\d\d(?:[-–/]\d{2,4})?(?:\W+\w?\W*)?")
_SENTENCE_END = re.compile(r"(?<=[^\W\d_]{3}[.!?])\s+|(?<=[\d)%”][.!?])\s+(?=[A-Z])|(?<=[。！？])")
_BROKEN_WORD = re.compile(r"(?<=[^\W\d_])[-\xad]\n(?=[a-zà-ÿа-я])")


class Cell(NamedTuple):
    column: str  # its headers from the top down, or nothing
    text: str


@dataclass(frozen=True)
class Passage:
    kind: Literal["text", "row", "figure"]
    box: Box  # for a row, up to its headers
    body: str  # for a row, its label
    heading: str = ""  # of a row: the table's title, and the section of the table
    cells: tuple[Cell, ...] = ()

    @property
    def text(self) -> str:
        """Each value stands beside its header, so that no reader can slip a column."""
        cells = (f"{cell.column}: {cell.text}" if cell.column else cell.text for cell in self.cells)
        return f"{self.body} — {'; '.join(cells)}" if self.cells else self.body


def passages_of(words: Sequence[Word], size: tuple[float, float]) -> list[Passage]:
    lines = lines_of(words, size)
    passages: list[Passage] = []
    done = 0
    for start, end in _tables(lines):
        passages += _prose(lines[done:start])
        passages += _rows(lines, start, end)
        done = end
    return [*passages, *_prose(lines[done:])]


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _is_row(line: Line) -> bool:
    """A label and values, unless those are the years that head the columns."""
    values = [run for run in line[1:] if run.is_value]
    is_header = all(_YEAR.fullmatch(run.text) for run in values)
    return not is_header and 2 * len(values) >= len(line) - 1


def _tables(lines: Sequence[Line]) -> Iterator[tuple[int, int]]:
    """Rows belong together while nothing between them stands over their values."""
    start = last = -1
    for index, line in enumerate(lines):
        if not _is_row(line):
            continue
        between = [run for other in lines[last + 1 : index] for run in other]
        is_apart = (
            index - last > _MOST_LINES_BETWEEN_ROWS + 1
            or line[0].box[1] < lines[last][0].box[1]
            or any(overlap(run.box, line[-1].box) > 0 for run in between)
        )
        if start >= 0 and is_apart:
            yield start, last + 1
        start, last = index if start < 0 or is_apart else start, index
    if start >= 0:
        yield start, last + 1


def _rows(lines: Sequence[Line], start: int, end: int) -> Iterator[Passage]:
    rows = [line for line in lines[start:end] if _is_row(line)]
    columns = _columns(rows)
    body = joined([run for line in lines[start:end] for run in line])
    above = _lines_above(body, lines)
    names, headers = _headers(columns, above)
    over = [run for line in above[: len(headers) + 2] for run in line]
    others = [run for run in over if not any(run in line for line in headers)]
    title = " ".join(run.text for run in reversed(others))[-_LONGEST_LABEL:]
    top = [run.shown for line in headers for run in line]
    section = opening = ""
    for line in lines[start:end]:
        if not _is_row(line):
            section, opening = opening or section, joined(line).text
            continue
        label, *values = line
        if label.text[0].islower():  # it began on the line before
            label, opening = label._replace(text=f"{opening} {label.text}".strip()), ""
        section, opening = opening or section, ""
        places = [max(columns, key=lambda box: overlap(box, run.box)) for run in values]
        is_grid = len(set(places)) == len(places)  # the labels on a chart's bars are not
        cells = tuple(
            Cell(names[place] if is_grid else "", re.sub(r"(?<=[$(]) | (?=[%)])", "", run.text))
            for place, run in zip(places, values, strict=True)
        )
        box = bounds([*top, joined(line).shown])
        yield Passage("row", box, label.text, f"{title} {section}".strip(), cells)


def _columns(rows: Sequence[Line]) -> list[Box]:
    fullest = max(map(len, rows))
    columns: list[Box] = []
    for run in sorted((run for row in rows for run in row[1:]), key=lambda run: run.box[0]):
        if columns and overlap(columns[-1], run.box) > 0:
            columns[-1] = bounds([columns[-1], run.box])
        else:
            columns.append(run.box)
    if len(columns) >= fullest - 1:
        return columns
    return [run.box for run in max(rows, key=len)[1:]]  # some wide cell bridged two of them


def _lines_above(body: Run, lines: Sequence[Line]) -> list[Line]:
    """The nearest first. They go by place, as a file may draw its headers a cell at a time."""
    runs = (run for line in lines for run in line if overlap(run.box, body.box) > 0)
    above = [run for run in runs if run.box[3] - run.height / 2 < body.box[1]]
    levels: list[Line] = []
    for run in sorted(above, key=lambda run: -run.box[3]):
        if levels and levels[-1][0].box[3] - run.box[3] < run.height / 2:
            levels[-1].append(run)
        else:
            levels.append([run])
    return [sorted(level, key=lambda run: run.box[0]) for level in levels]


def _headers(columns: Sequence[Box], above: Sequence[Line]) -> tuple[dict[Box, str], list[Line]]:
    """Each column's name, and the runs that gave them."""
    names, span = dict.fromkeys(columns, ""), bounds(columns)
    used: list[Line] = []
    for line in above[: _MOST_HEADER_LINES + _MOST_LINES_BETWEEN_ROWS]:
        runs = [run for run in line if overlap(run.box, span) > -run.height]
        if any(_size(run.text) > _PROSE_LINE or run.box[0] < span[0] - _reach(run) for run in runs):
            if used:
                break
            continue
        is_far = used and runs and used[-1][0].box[1] - runs[0].box[3] > 1.5 * runs[0].height
        if is_far or len(used) == _MOST_HEADER_LINES or (used and (not runs or _is_row(line))):
            break
        # A header that is centred over several columns may touch only one of them.
        are_alike = len(set(names.values())) < len(names) and (len(runs) > 1 or not used)
        for column in columns if runs else ():
            nearest = max(runs, key=lambda run: overlap(run.box, column))
            is_own = max(columns, key=lambda other: overlap(nearest.box, other)) == column
            spreads = are_alike and names[column] and [*names.values()].count(names[column]) > 1
            if is_own or overlap(nearest.box, column) > 0 or (spreads and len(runs) > 1):
                names[column] = f"{nearest.text} {names[column]}".strip()
        used += [runs] if runs else []
    return names, used


def _reach(run: Run) -> float:
    """How far a header may stick out to the left of its values."""
    return 7 * run.height


def _prose(lines: Sequence[Line]) -> Iterator[Passage]:
    """Short paragraphs, such as headings and a list's items, go with those that follow."""
    held: list[tuple[str, list[Run]]] = []
    for paragraph in _paragraphs([joined(line) for line in lines]):
        for index, (sentence, runs) in enumerate(_sentences(paragraph)):
            size = sum(_size(text) for text, _ in held)
            is_break = not index and size > _SHORT and _size(joined(paragraph).text) > _SHORT / 3
            if size > _SHORT / 2 and (is_break or size + _size(sentence) > _PASSAGE):
                yield _passage(held)
                held = []
            held.append((sentence, runs))
    if held:
        yield _passage(held)


def _paragraphs(lines: Sequence[Run]) -> Iterator[list[Run]]:
    paragraph: list[Run] = []
    for line in lines:
        if paragraph:
            last = paragraph[-1]
            gap = (line.box[1] - last.box[3]) / max(min(line.height, last.height), 1e-6)
            is_next = -1 < gap < 0.7 and overlap(line.box, last.box) > 0
            if not (is_next or (line.text[0].islower() and _size(last.text) > _PROSE_LINE)):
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


def _passage(sentences: Sequence[tuple[str, list[Run]]]) -> Passage:
    runs = list(dict.fromkeys(run for _, lines in sentences for run in lines))
    text = " ".join(sentence for sentence, _ in sentences)
    is_scattered = len(runs) > 3 and _size(text) < len(runs) * _PROSE_LINE / 3
    return Passage("figure" if is_scattered else "text", joined(runs).shown, text)
