"""Lines that stand side by side, and the order in which groups of lines are read."""

import heapq
import re
from collections import Counter
from collections.abc import Sequence

from vlm_demo.media.geometry import Box
from vlm_demo.media.pdf.bidi import leans_right
from vlm_demo.media.pdf.lines import Line

TICKED, UNTICKED = "[x]", "[ ]"

_MOST_TO_COMPARE = 1500  # pairs cost its square; a page with more is a map or a plot
_PROSE_WORDS = 4
_SHORTEST_PROSE, _LONGEST_LABEL = 20, 70  # characters
_AMOUNT = re.compile(r"(?:\S{1,4} )?[^\d\s]{0,4}\d[\d\s.,'’:/%)–-]*(?:\S{1,7})?(?: [A-Z*])?")
_AMOUNT_SHARE = 0.6  # of a column, which may have a heading or say "free"


def rows_of(lines: Sequence[Line]) -> list[list[Line]]:
    """From the top down, each in the order in which it is read."""
    rows: list[list[Line]] = []
    for line in sorted(lines, key=_middle):
        if rows and share_a_row(max(rows[-1], key=lambda x: x.box[2] - x.box[0]), line):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [along_the_row(row) for row in rows]


def along_the_row(row: Sequence[Line]) -> list[Line]:
    from_the_right = len(row) > 1 and leans_right("".join(line.text for line in row))
    return sorted(row, key=lambda line: line.box[0], reverse=from_the_right)


def share_a_row(first: Line, second: Line) -> bool:
    a, b = first.box, second.box
    stacked = min(a[2], b[2]) - max(a[0], b[0]) > min(a[2] - a[0], b[2] - b[0]) / 2
    reach = min(a[3] - a[1], b[3] - b[1]) / 4 if stacked else max(a[3] - a[1], b[3] - b[1]) / 2
    return abs(_middle(first) - _middle(second)) <= reach


def gap(first: Line, second: Line) -> float:
    return max(second.box[0] - first.box[2], first.box[0] - second.box[2])


def are_amounts(lines: Sequence[Line]) -> bool:
    return sum(bool(_AMOUNT.fullmatch(line.text)) for line in lines) >= _AMOUNT_SHARE * len(lines)


def beside_labels(groups: Sequence[Sequence[Line]], from_the_right: bool) -> list[list[Line]]:
    """The same groups, with each value moved in behind its label.

    A form's entries, and a list's column of prices, are often drawn or found apart from the rest.
    """
    result = [list(group) for group in groups]
    home = {id(line): n for n, group in enumerate(groups) for line in group}
    lines = [line for group in groups for line in group if line.is_level]
    if len(lines) > _MOST_TO_COMPARE:
        return result
    side = -1 if from_the_right else 1
    filled = [n for n, group in enumerate(groups) if group]
    prose = {id(line) for group in groups if _is_prose(group) for line in group}
    for n in sorted(filled, key=lambda n: side * groups[n][0].box[0]):
        is_column = are_amounts(groups[n]) or len(groups[n]) == 1
        for line in groups[n]:
            is_amount = are_amounts([line])
            if not line.is_level or not (
                line.is_field or (id(line) not in prose and (is_amount or is_column))
            ):
                continue
            label = _label_of(line, lines, from_the_right)
            if not label or home[id(label)] == n:
                continue
            is_asked_for = is_amount or len(groups[n]) > 1 or label.text.endswith(":")
            is_listed = is_asked_for and id(label) not in prose
            if line.is_field or (is_listed and not _ends_a_paragraph(line, label, lines)):
                result[n].remove(line)
                home[id(line)] = home[id(label)]
                target = result[home[id(line)]]
                target.insert(target.index(label) + 1, line)
    return result


def _label_of(value: Line, lines: Sequence[Line], from_the_right: bool) -> Line | None:
    """The nearest line before it on its row; for a tick, the nearest on either side."""
    side, is_tick = -1 if from_the_right else 1, value.text.startswith((TICKED, UNTICKED))
    _, top, _, bottom = value.box
    near = [x for x in lines if x.box[1] < bottom and top < x.box[3] and x is not value]
    if not value.is_field and any(gap(x, value) < 0 and top < _middle(x) < bottom for x in near):
        return None  # it is part of that line, as an exponent is
    beside = [
        line
        for line in near
        if share_a_row(line, value)
        and (not line.is_field if is_tick else side * (value.box[0] - line.box[0]) > 0)
    ]
    return min(beside, key=lambda line: gap(line, value), default=None)


def reading_order(boxes: Sequence[Box]) -> list[int]:
    """The given order, except that a box waits for every box above it.

    Files nearly always draw one column after another; sorting by height alone would mix them.
    """
    if len(boxes) > _MOST_TO_COMPARE:
        return list(range(len(boxes)))
    below = [[i for i, other in enumerate(boxes) if _is_above(box, other)] for box in boxes]
    waiting_for = Counter(index for indices in below for index in indices)
    ready = [index for index in range(len(boxes)) if not waiting_for[index]]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for index in below[order[-1]]:
            waiting_for[index] -= 1
            if not waiting_for[index]:
                heapq.heappush(ready, index)
    return order


def _is_prose(lines: Sequence[Line]) -> bool:
    """Sentences run on from line to line. A list's entries are short, or start afresh."""
    long = [line for line in lines if len(line.words) >= _PROSE_WORDS]
    runs_on = sum(line.words[0].text[0].islower() for line in long) >= len(lines) / 3
    return runs_on or any(len(line.text) > _LONGEST_LABEL for line in lines)


def _ends_a_paragraph(line: Line, label: Line, lines: Sequence[Line]) -> bool:
    """Of the next column, as a year or an index's page number may."""
    left, top, right, _ = line.box
    return any(
        top - 1.5 * line.size < _middle(other) < top
        and other.box[0] < right
        and left < other.box[2]
        and gap(other, label) > 0
        and len(other.text) > max(_SHORTEST_PROSE, len(line.text))
        for other in lines
    )


def _is_above(box: Box, other: Box) -> bool:
    shares_a_column = box[0] < other[2] and other[0] < box[2]
    return shares_a_column and box[1] < other[1] and box[3] <= (other[1] + other[3]) / 2


def _middle(line: Line) -> float:
    return (line.box[1] + line.box[3]) / 2
