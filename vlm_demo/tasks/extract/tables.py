"""Line items: rows whose figures stand one under another."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product, takewhile

from vlm_demo.core.amounts import find_amounts
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.labels import Likeness
from vlm_demo.tasks.extract.page import Page, Phrase
from vlm_demo.tasks.extract.spans import Span, as_label, is_amount, numbers
from vlm_demo.tasks.extract.values import readings, squeezed

_MOST_WRAPPED = 4  # lines between two items
_WRAP = 1.9  # heights of a word
_ROWS_TO_TOTAL = 8
ROUNDING = 0.0251  # some shops round to five cents
_LEAST_LIKE, _SUITS, _PLACE, _ORDER = 0.45, 0.5, 0.3, 0.15  # what matches a column to a field
_BEAM = 50

Column = dict[int, Span]  # by item


@dataclass
class Grid:
    """A run of items on one page."""

    page: Page
    first: int  # of the page's rows
    last: int = 0
    items: list[list[Span]] = field(default_factory=list)

    @property
    def amounts_below(self) -> list[float]:
        rows = self.page.rows[self.last + 1 : self.last + 1 + _ROWS_TO_TOTAL]
        return [figures[-1].size for row in rows if (figures := _figures(_cells(row)))]

    @property
    def header(self) -> list[Phrase]:
        above = reversed(self.page.rows[max(0, self.first - _MOST_WRAPPED) : self.first])
        return next((row for row in takewhile(_is_words, above) if row[1:]), [])

    @property
    def worth(self) -> float:
        """Above all, items add up to something that is printed after them."""
        figures = sum(1 + is_amount(cell.text) for item in self.items for cell in _figures(item))
        return (figures + len(self.header)) * (3 if adds_up([self]) else 1)


def adds_up(grids: Sequence[Grid]) -> bool:
    below = grids[-1].amounts_below if grids else []
    return any(abs(_sum(grids) - each) < ROUNDING for each in below)


def find_grids(pages: Sequence[Page]) -> list[Grid]:
    """The likeliest table of items, with the parts of it that are on other pages."""
    grids = [_grow(page, first) for page in pages for first in range(len(page.rows))]
    grids = sorted((grid for grid in grids if grid.items), key=lambda grid: -grid.worth)
    parts: dict[Page, Grid] = {}
    for grid in grids:
        ours, theirs = (_figures(each.items[0]) for each in (grid, grids[0]))
        if len(ours) == len(theirs) == _aligned(ours, theirs):
            parts.setdefault(grid.page, grid)
    return [parts[page] for page in pages if page in parts]


def read_grids(
    grids: Sequence[Grid], columns: Sequence[Field], likeness: Likeness
) -> list[dict[str, Span | None]]:
    """Each item's cell for each of the columns that were asked for."""
    items = [item for grid in grids for item in grid.items]
    found: list[Column] = []
    for index, item in enumerate(items):
        for cell in item:
            free = (each for each in found if index not in each)
            alike = (c for c in free if _is_figure(cell) == _is_figure(next(iter(c.values()))))
            if not (home := next((c for c in alike if _aligned([cell], [*c.values()])), {})):
                found.append(home)
            home[index] = cell
    found.sort(key=lambda cells: next(iter(cells.values())).extent)
    chosen = _matched(columns, found, grids[0].header, likeness)
    return [
        {column.name: cells.get(index) for column, cells in zip(columns, chosen, strict=True)}
        for index in range(len(items))
    ]


def _grow(page: Page, first: int) -> Grid:
    grid, pattern = Grid(page, first), _figures(_cells(page.rows[first]))
    loose: list[Span] = []  # lines of words since the last item
    # A till prints an item's name on the line above its figures, or on the one below.
    if first and page.rows[first - 1] is not grid.header:
        loose.append(_name(_cells(page.rows[first - 1])))
    names_lead = bool(loose)
    for index in range(first, len(page.rows) if pattern else 0):
        cells = _cells(page.rows[index])
        if not _aligned(_figures(cells)[-1:], pattern[-1:]):
            loose.append(_name(cells))
            if index - max(first, grid.last) > _MOST_WRAPPED:
                break
        elif grid.items and _ends(grid, cells, pattern):
            break
        else:
            if names_lead and loose and not _is_named(cells):
                cells.insert(0, loose.pop())
            _wrap(grid, loose)
            grid.items.append(cells)
            grid.last, loose = index, []
    _wrap(grid, loose)
    return grid


def _ends(grid: Grid, cells: Sequence[Span], pattern: Sequence[Span]) -> bool:
    """A fee has no quantity, as a subtotal has none, but it is named where the items are."""
    figures, name = _figures(cells), _name(cells)
    if _aligned(figures, pattern) >= max(2, len(pattern) - 1):
        return False
    is_sum = abs(_sum([grid]) - figures[-1].size) < ROUNDING
    return is_sum or abs(name.extent[0] - _name(grid.items[0]).extent[0]) > name.phrase.height


def _name(cells: Sequence[Span]) -> Span:
    return max(cells, key=lambda cell: len(as_label(cell.text)))


def _is_named(cells: Sequence[Span]) -> bool:
    return len(as_label(_name(cells).text).encode()) > 2  # more than a tax code


def _wrap(grid: Grid, lines: Sequence[Span]) -> None:
    """Adds to the last item's name the lines that follow it closely."""
    for line, item in product(lines, grid.items[-1:]):
        name = _name(item)
        last = (name, *name.further)[-1].phrase
        if not _is_named(item):
            item.insert(0, line)
        elif line.phrase.above is last and line.phrase.middle - last.middle < _WRAP * last.height:
            item[item.index(name)] = replace(name, further=(*name.further, line))


def _is_words(row: Sequence[Phrase]) -> bool:
    return not _figures(_cells(row))


def _sum(grids: Sequence[Grid]) -> float:
    return sum(_figures(item)[-1].size for grid in grids for item in grid.items)


def _cells(row: Sequence[Phrase]) -> list[Span]:
    return [cell for phrase in row for cell in _split(phrase)]


def _split(phrase: Phrase) -> Iterator[Span]:
    """Figures that stand alone or end the phrase come apart, without a unit or tax code."""
    figures, end = list(numbers(phrase)), len(phrase.text)
    kept: list[Span] = []
    is_bare = len(squeezed(as_label(phrase.text)).encode()) < 4
    for figure in reversed(figures):
        if not (is_bare or (is_amount(figure.text) and end - figure.end < 4)):
            break
        kept, end = [figure, *kept], figure.start
    if not kept or (not is_bare and squeezed(phrase.text[:end])):
        yield Span(phrase, 0, end)
    yield from kept


def _is_figure(cell: Span) -> bool:
    return any(n.values and n.written == cell.text for n in find_amounts(cell.text))


def _figures(cells: Sequence[Span]) -> list[Span]:
    return [cell for cell in cells if _is_figure(cell) and "%" not in cell.text]


def _aligned(cells: Sequence[Span], others: Sequence[Span]) -> int:
    """How many of the cells have one of the others above or below them."""
    return sum(
        any(
            min(cell.extent[1], other.extent[1]) - max(cell.extent[0], other.extent[0])
            > -cell.phrase.height / 2
            for other in others
        )
        for cell in cells
    )


def _matched(
    columns: Sequence[Field], found: Sequence[Column], header: Sequence[Phrase], likeness: Likeness
) -> list[Column]:
    """The printed column for each that was asked for: by its title, its cells and its order."""

    def fit(column: Field, cells: Column) -> float:
        own, wants_figures = [*cells.values()], column.type in ("number", "money")
        if not readings(column, own[0].text) or wants_figures > _is_figure(own[0]):
            return -math.inf
        if wants_figures:
            suits = likeness.means_money(column) == is_amount(own[0].text)
        else:
            suits = column.type != "text" or not _is_figure(own[0])
        is_numbering = cells is found[0] and own[0].text == "1" and own[-1].text == str(len(own))
        place = (cells is found[-1]) - is_numbering  # the last column is the one that is added up
        titles = [as_label(p.text) for p in header if _aligned([Span.whole(p)], own)]
        return likeness(column, titles) - _LEAST_LIKE + _SUITS * suits + _PLACE * place

    def worth(places: Sequence[int | None]) -> float:
        taken = [at for at in places if at is not None]
        turns = sum(a > b for a, b in pairwise(taken))
        return sum(fits[n][at] for n, at in enumerate(places) if at is not None) - _ORDER * turns

    fits = [[fit(column, cells) for cells in found] for column in columns]
    beam: list[tuple[int | None, ...]] = [()]
    for _ in columns:
        free = (None, *reversed(range(len(found))))
        longer = [(*each, at) for each in beam for at in free if at is None or at not in each]
        beam = sorted(longer, key=worth, reverse=True)[:_BEAM]
    return [{} if at is None else found[at] for at in beam[0]]
