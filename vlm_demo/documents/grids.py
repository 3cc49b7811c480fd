"""The tables among a page's lines, as rows in which each value knows its column's headers."""

import re
from collections.abc import Iterator, Sequence, Set
from itertools import groupby
from typing import NamedTuple

from vlm_demo.documents.runs import Line, Run, joined, overlap
from vlm_demo.media.geometry import Box, bounds

YEAR = re.compile(r"(?<!\d)(?<!\d[.,])(?:19|20)\d\d(?![.,]?\d)")

_MOST_HEADER_LINES, _MOST_LINES_BETWEEN_ROWS, _FEWEST_ROWS_OF_WORDS = 5, 3, 5
_LONGEST_HEADER, _LONGEST_TITLE = 45, 140
_OVERHANG = 7  # in heights of the line: how far a header may stick out to the left of its values


class Cell(NamedTuple):
    column: str  # its headers from the top down, or nothing
    text: str


class Row(NamedTuple):
    box: Box  # up to its headers
    label: str
    heading: str  # the table's title, and the section of the table
    cells: tuple[Cell, ...]


def tables_in(lines: Sequence[Line]) -> Iterator[tuple[int, int, list[Row]]]:
    """The range of each one's lines. Rows belong together until text stands over their values."""
    rows = {index for index, line in enumerate(lines) if _has_values(line)} | _of_words(lines)
    tables: list[list[int]] = []
    for index in sorted(rows):
        last = tables[-1][-1] if tables else None
        if last is None or _are_apart(lines[last], lines[last + 1 : index], lines[index]):
            tables.append([])
        tables[-1].append(index)
    for table in tables:
        yield table[0], table[-1] + 1, list(_rows(lines, table))


def _has_values(line: Line) -> bool:
    """After a label; and not the years that head the columns."""
    values = [run for run in line[1:] if run.is_value]
    return not all(YEAR.search(run.text) for run in values) and 2 * len(values) >= len(line) - 1


def _of_words(lines: Sequence[Line]) -> Set[int]:
    """Many lines with as many cells each. The first of them has the headers."""
    rows = set[int]()
    for width, group in groupby(range(len(lines)), lambda index: len(lines[index])):
        if width > 2 and len(alike := list(group)) >= _FEWEST_ROWS_OF_WORDS:
            rows.update(alike[1:])
    return rows


def _are_apart(row: Line, between: Sequence[Line], next_row: Line) -> bool:
    return (
        len(between) > _MOST_LINES_BETWEEN_ROWS
        or next_row[-1].box[1] < row[-1].box[1]
        or any(overlap(run.box, next_row[-1].box) > 0 for line in between for run in line)
    )


def _rows(lines: Sequence[Line], table: Sequence[int]) -> Iterator[Row]:
    own = range(table[0], table[-1] + 1)
    columns = _columns([lines[index] for index in table])
    above = _lines_above(joined([run for index in own for run in lines[index]]), lines)
    headers = dict(_headers(bounds(columns), above))
    names = _names(columns, list(headers.values()))
    titles = [line for line in above[max(headers, default=-1) + 1 :][:2] if not _has_values(line)]
    title = " ".join(joined(line).text for line in reversed(titles))[-_LONGEST_TITLE:]
    top = [run.shown for line in headers.values() for run in line]
    section, opening = "", above[0][0].text if min(headers, default=0) and not above[0][1:] else ""
    for index in own:
        line = lines[index]
        if index not in table:
            section, opening = opening or section, joined(line).text
            continue
        label, values = line[0].text, line[1:]
        if label[0].islower():  # it began on the line before
            label, opening = f"{opening} {label}".strip(), ""
        section, opening = opening or section, ""
        places = [max(columns, key=lambda box: overlap(box, run.box)) for run in values]
        is_grid = len(set(places)) == len(places)  # the labels on a chart's bars are not
        cells = tuple(
            Cell(names[place] if is_grid else "", re.sub(r"(?<=[$(]) | (?=[%)])", "", run.text))
            for place, run in zip(places, values, strict=True)
        )
        yield Row(bounds([*top, joined(line).shown]), label, f"{title} {section}".strip(), cells)


def _columns(rows: Sequence[Line]) -> list[Box]:
    columns: list[Box] = []
    for run in sorted((run for row in rows for run in row[1:]), key=lambda run: run.box[0]):
        if columns and overlap(columns[-1], run.box) > 0:
            columns[-1] = bounds([columns[-1], run.box])
        else:
            columns.append(run.box)
    fullest = [run.box for run in max(rows, key=len)[1:]]
    return max(columns, fullest, key=len)  # a wide cell may have bridged two columns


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


def _headers(span: Box, above: Sequence[Line]) -> Iterator[tuple[int, Line]]:
    """The nearest stack of short runs over the values, past any earlier part of the table."""
    below, found, passed = None, 0, 0
    for index, line in enumerate(above):
        runs = [run for run in line if overlap(run.box, span) > -run.height]
        is_prose = any(
            run.size > _LONGEST_HEADER or run.box[0] < span[0] - _OVERHANG * run.height
            for run in runs
        )
        is_data = any(run.is_value and not YEAR.search(run.text) for run in runs)
        if below is None and (is_data or is_prose or not runs):
            passed = 0 if is_data else passed + 1
            if passed > _MOST_LINES_BETWEEN_ROWS + 1:
                return
            continue
        is_far = below and runs and below.box[1] - runs[0].box[3] > 1.5 * runs[0].height
        if is_far or is_prose or _has_values(line) or found == _MOST_HEADER_LINES:
            return
        if runs:
            below, found = runs[0], found + 1
            yield index, runs


def _names(columns: Sequence[Box], headers: Sequence[Line]) -> dict[Box, str]:
    """A header centred over several columns may touch only one; the rest share it if they must."""
    names = dict.fromkeys(columns, "")
    for runs in headers:
        so_far = list(names.values())
        for column in columns:
            nearest = max(runs, key=lambda run: overlap(run.box, column))
            is_own = max(columns, key=lambda other: overlap(nearest.box, other)) == column
            is_shared = len(runs) > 1 and names[column] and so_far.count(names[column]) > 1
            if is_own or is_shared or overlap(nearest.box, column) > 0:
                names[column] = f"{nearest.text} {names[column]}".strip()
    return names
