"""The labelled values of a chart or a table, from where its words stand and what colours them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np
from PIL import Image

from vlm_demo.core.numbers import SCALES, Number, decimal_mark, find_numbers
from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box, bounds, is_centred_in

Colour = tuple[int, ...]

_MOST_WORDS = 1000  # more make a page of prose, and the search for an axis is quadratic
_SAME_COLOUR = 25
YEAR = re.compile(r"(?:1[89]|20)\d\d\b(?![.,]\d)")
_THOUSANDS = re.compile(r"\d{1,3} \d{3}(?:[.,]\d+)?")
_INLINE = re.compile(r"(.{1,40}?[^\d.,<>\s])(?: |(?=\d[\d.,]*%))([-$€£]?\d[\d.,]*%?)")
_AFTER_A_VALUE = re.compile(r"\**(?: ?([^\W\d]+))?(?: \(.*\))?")  # a unit, and an aside


@dataclass(frozen=True, eq=False)
class Value:
    label: str
    series: str = ""
    number: Decimal | None = None  # None where the label has no legible value
    text: str = ""  # the number in plain digits, with any percent sign
    colour: Colour | None = None  # of its bar

    @property
    def names(self) -> list[str]:
        return [name for name in (self.label, self.series) if name]


class _Cell(NamedTuple):
    text: str
    box: Box  # in heights of a line

    def middle(self, axis: int) -> float:
        return (self.box[axis] + self.box[axis + 2]) / 2

    @property
    def number(self) -> Number | None:
        """Years are labels."""
        first = next(iter(find_numbers(self.text)), None)
        is_value = first and first.values and not first.span[0] and not YEAR.match(self.text)
        return (
            first
            if first and is_value and _AFTER_A_VALUE.fullmatch(self.text, first.span[1])
            else None
        )


_Rows = dict[_Cell, list[_Cell]]  # each label's values


def same_colour(a: Colour | None, b: Colour | None) -> bool:
    return a is not None and b is not None and math.dist(a, b) < _SAME_COLOUR


def labelled_values(words: Sequence[Word], picture: Image.Image) -> list[Value]:
    """In the order of their labels. Every label has as many, so that a missed one shows."""
    words = [word for word in words if any(map(str.isalnum, word.text))]
    if not 0 < len(words) <= _MOST_WORDS:
        return []
    line = median(word.box[3] - word.box[1] for word in words) * picture.height or 1
    scale = np.tile(picture.size, 2) / line
    cells = _cells([_Cell(word.text, tuple(scale * word.box)) for word in words])
    numbers = _without_scales([cell for cell in cells if cell.number])
    texts = _unwrapped([cell for cell in cells if not cell.number], numbers)
    _, axis, rows = max(_layouts(texts, numbers), key=lambda layout: layout[0])
    pixels = np.asarray(picture)
    paper = tuple(map(int, np.median(pixels[::8, ::8], axis=(0, 1))))

    def colour(*boxes: Box) -> Colour | None:
        """The first that fills a good part of one of these, and is not the paper's."""
        for box in boxes:
            left, top, right, bottom = (max(0, round(side * line)) for side in box)
            patch = pixels[top:bottom, left:right].reshape(-1, 3)
            inked = patch[np.linalg.norm(patch - np.array(paper), axis=1) > _SAME_COLOUR]
            for found, count in Counter(map(tuple, inked.tolist())).most_common(1):
                if count > len(patch) / 8:
                    return found
        return None

    legend = {cell: colour(_beside(cell, 1)) for cell in texts if cell not in rows}
    heads = [cell for cell in legend if axis and rows and cell.box[3] < next(iter(rows)).box[3]]
    every = [cell for row in rows.values() for cell in row]
    point = decimal_mark(number.digits for cell in every if (number := cell.number))
    is_mixed = len({_scale(cell) for cell in every}) > 1
    width = max([1, *sorted(map(len, rows.values()))[-2:][:1]])  # one label alone may have a stray

    def value(label: str, cell: _Cell) -> Value:
        left, top, right, bottom = cell.box
        fill = colour((left - 0.3, top, right + 0.3, bottom), _beside(cell, axis))
        names = [head for head in heads if head.box[0] - 1 < cell.middle(0) < head.box[2] + 1]
        names += [entry for entry, swatch in legend.items() if same_colour(fill, swatch)]
        number = find_numbers(cell.text, point)[0]
        size = number.value * _scale(cell) // 1 if is_mixed and _scale(cell) > 1 else number.value
        series = names[-1].text.rstrip("*") if names and width > 1 else ""
        return Value(label, series, size, f"{size:f}" + "%" * (number.unit == "%"), fill)

    labels = [label.text.strip("*·• ") for label in rows]
    table = [
        [value(name, cell) for cell in row] for name, row in zip(labels, rows.values(), strict=True)
    ]
    colours = Counter(each.colour for row in table for each in row if each.colour)
    usual = {colour for colour, count in colours.items() if count > 1}
    series = list(dict.fromkeys(each.series for row in table for each in row if each.series))
    return [
        each
        for pair in zip(labels, table, strict=True)
        for each in _filled(*pair, series, width, usual)
    ]


def _filled(
    label: str, row: list[Value], series: Sequence[str], width: int, usual: Set[object]
) -> list[Value]:
    """One value for each series, with no number where there is none or more than one."""
    if len(series) > 1:
        found = [[value for value in row if value.series == name] for name in series]
        return [
            each[0] if len(each) == 1 else Value(label, name)
            for each, name in zip(found, series, strict=True)
        ]
    row = [value for value in row if len(row) <= width or value.colour in usual]
    row = row if len(row) <= width else []
    return row + [Value(label) for _ in range(width - len(row))]


def _beside(cell: _Cell, axis: int) -> Box:
    """Where its bar or swatch is: below it if labels run across (axis 0), or else to its left."""
    x, y, left, bottom = cell.middle(0), cell.middle(1), cell.box[0], cell.box[3]
    return (left - 1.3, y - 0.2, left, y + 0.2) if axis else (x - 0.2, bottom, x + 0.2, bottom + 1)


def _scale(cell: _Cell) -> int:
    return next((SCALES[word] for word in cell.text.casefold().split() if word in SCALES), 1)


def _joined(first: _Cell, second: _Cell) -> _Cell:
    return _Cell(f"{first.text} {second.text}", bounds([first.box, second.box]))


def _cells(words: Sequence[_Cell]) -> list[_Cell]:
    """Phrases and numbers, less the text that runs up the side."""
    upright = {word for pair in pairwise(words) if _runs_up(*pair) for word in pair}
    level = [word for word in words if word not in upright]
    cells = level[:1]
    for last, word in pairwise(level):
        cells[-1:] = [_joined(cells[-1], word)] if _goes_on(last, word) else [cells[-1], word]
    return cells


def _runs_up(last: _Cell, word: _Cell) -> bool:
    is_above = abs(last.box[0] - word.box[0]) + abs(last.box[2] - word.box[2]) < 0.4
    return is_above and -0.5 < last.box[1] - word.box[3] < 0.6 and not (last.number and word.number)


def _goes_on(last: _Cell, word: _Cell) -> bool:
    gap, rise = word.box[0] - last.box[2], abs(last.middle(1) - word.middle(1))
    both, height = f"{last.text} {word.text}", max(c.box[3] - c.box[1] for c in (last, word))
    if height > 1.6 and not any(map(str.isdigit, both)):  # a slanting label, or large print
        return (
            -2 < gap < 0.6 if last.box[1] - word.box[1] > 0.3 else -0.5 < gap < 0.6 and rise < 0.1
        )
    are_two = last.text[0].isdigit() and word.text[0].isdigit() and not _THOUSANDS.fullmatch(both)
    return -0.5 < gap < 0.6 and rise < 0.3 and not are_two


def _aligned(cells: Sequence[_Cell], edge: Callable[[_Cell], float]) -> list[list[_Cell]]:
    groups: list[list[_Cell]] = []
    for cell in sorted(cells, key=edge):
        if not groups or edge(cell) - edge(groups[-1][0]) > 0.6:
            groups.append([])
        groups[-1].append(cell)
    return [group for group in groups if len(group) > 1]


def _without_scales(numbers: list[_Cell]) -> list[_Cell]:
    """The numbers of an axis stand in a line and rise in even steps."""
    for axis, edge in ((0, lambda cell: cell.middle(1)), (1, lambda cell: cell.box[2])):
        for group in _aligned(numbers, edge):
            sizes = [
                n.value for cell in sorted(group, key=lambda c: c.box[axis]) if (n := cell.number)
            ]
            ((step, count),) = Counter(b - a for a, b in pairwise(sizes)).most_common(1)
            if count >= max(2, len(group) / 2) and abs(step) * len(sizes) * 4 > max(sizes):
                numbers = [cell for cell in numbers if cell not in group]
    return numbers


def _unwrapped(texts: Sequence[_Cell], numbers: Sequence[_Cell]) -> list[_Cell]:
    """Joins the lines of a label, unless each has a value abreast."""
    labels: list[_Cell] = []
    for cell in sorted(texts, key=lambda cell: cell.box[1]):
        has_value = any(abs(n.middle(1) - cell.middle(1)) < 0.2 for n in numbers)
        for index, last in enumerate(labels):
            offset = min(abs(last.middle(0) - cell.middle(0)), abs(last.box[2] - cell.box[2]))
            if abs(cell.box[1] - last.box[3] + 0.2) < 0.35 and offset < 0.4 and not has_value:
                labels[index] = _joined(last, cell)
                break
        else:
            labels.append(cell)
    return labels


def _layouts(
    texts: list[_Cell], numbers: list[_Cell]
) -> Iterator[tuple[tuple[int, int], int, _Rows]]:
    """Each way to pair labels with values: how well it fits, the labels' axis, and the pairs."""
    inline: _Rows = {}  # as round a pie: "Tea 12%"
    for cell in texts:
        found = _INLINE.fullmatch(cell.text)
        if found and (value := cell._replace(text=found[2])).number:
            inline[cell._replace(text=found[1])] = [value]
    yield (len(inline), 0), 1, inline if len(inline) > 1 else {}
    for axis, side in ((0, 1), (1, 2), (1, 0)):  # along the foot, or flush right or left
        for group in _aligned(texts, partial(_edge, side)):
            places = {cell: _anchor(cell, axis) for cell in group}
            rows: _Rows = {cell: [] for cell in sorted(group, key=places.__getitem__)}
            reach = median(b - a for a, b in pairwise(sorted(places.values()))) / 2
            for value in sorted(numbers, key=lambda cell: cell.middle(0)):
                label = min(group, key=lambda cell: abs(places[cell] - value.middle(axis)))
                is_beyond = value.box[0] > label.box[2] if axis else value.box[1] < label.box[1]
                if is_beyond and abs(places[label] - value.middle(axis)) < (
                    min(reach, 0.6) if side == 0 else reach
                ):
                    rows[label].append(value)
            filled = {label: row for label, row in rows.items() if row}
            area = bounds(
                cell.box for label in filled or rows for cell in (label, *rows[label][:1])
            )
            strays = sum(is_centred_in(cell.box, area) for cell in texts if cell not in rows)
            rows = filled if side == 0 else rows  # titles and notes are flush left too
            yield (len(filled) - strays, len(rows)), axis, rows


def _edge(side: int, cell: _Cell) -> float:
    return cell.box[side]


def _anchor(label: _Cell, axis: int) -> float:
    """A slanting label points at its bar with its end."""
    left, top, right, bottom = label.box
    is_slanting = not axis and bottom - top > 1.5 and 0.7 < (right - left) / (bottom - top) < 1.3
    return right - 0.4 if is_slanting else label.middle(axis)
