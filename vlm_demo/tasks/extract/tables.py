"""Line items: rows whose figures stand one under another, and whether they add up."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vlm_demo.core.numbers import find_numbers
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import Detail, judged
from vlm_demo.tasks.extract.labels import Likeness
from vlm_demo.tasks.extract.page import Page, Phrase
from vlm_demo.tasks.extract.spans import Span, as_label, is_amount, numbers
from vlm_demo.tasks.extract.values import readings, squeezed

_MOST_WRAPPED = 4  # lines between two items
_WRAP_REACH = 1.9  # heights of a word
_ROWS_TO_TOTAL = 8
_ROUNDING = 0.0251  # some shops round to five cents
_LEAST_LIKE = 0.45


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
        return [_size(figures[-1]) for row in rows if (figures := _figures(_cells(row)))]

    @property
    def header(self) -> list[Phrase]:
        above = reversed(self.page.rows[max(0, self.first - _MOST_WRAPPED) : self.first])
        return next((row for row in above if row[1:] and not _figures(_cells(row))), [])

    @property
    def worth(self) -> float:
        """Above all, items add up to something that is printed after them."""
        figures = [_figures(item) for item in self.items]
        total = sum(_size(each[-1]) for each in figures)
        adds_up = any(abs(total - each) < _ROUNDING for each in self.amounts_below)
        amounts = sum(is_amount(cell.text) for each in figures for cell in each)
        return (amounts + len(self.header) + len(figures) / 2) * (3 if adds_up else 1)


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
    found: list[dict[int, Span]] = []
    for index, item in enumerate(items):
        for cell in item:
            free = (each for each in found if index not in each)
            alike = (c for c in free if _is_figure(cell) == _is_figure(next(iter(c.values()))))
            if not (home := next((c for c in alike if _aligned([cell], [*c.values()])), {})):
                found.append(home)
            home[index] = cell
    found.sort(key=lambda cells: next(iter(cells.values())).extent)
    titles = _titles(found, grids[0].header)
    fits = [
        (likeness(column, names), -abs(place - at), column.name, at)
        for place, column in enumerate(columns)
        for at, names in enumerate(titles)
        if _suits(column, [*found[at].values()])
    ]
    chosen: dict[str, int] = {}
    for like, _, name, at in sorted(fits, reverse=True):
        if like >= _LEAST_LIKE and name not in chosen and at not in chosen.values():
            chosen[name] = at
    return [
        {c.name: found[chosen[c.name]].get(index) if c.name in chosen else None for c in columns}
        for index in range(len(items))
    ]


def checked(
    details: Mapping[str, Detail], fields: Sequence[Field], table: Field, grids: Sequence[Grid]
) -> dict[str, Detail]:
    """The table and the total, with a doubt if the items do not lead to it.

    The total is the largest amount that was asked for. Those printed below the items, such as
    tax and discounts, may come between.
    """
    rows, name = details[table.name]["rows"], table.name
    below = grids[-1].amounts_below if grids else []
    columns = [[row[c.name]["value"] for row in rows] for c in table.columns]
    sums = [sum(filter(_is_number, each)) for each in columns if any(map(_is_number, each))]
    amounts = {
        f.name: details[f.name]["value"]
        for f in fields
        if _is_number(details[f.name]["value"])
        and (f.type == "money" or is_amount(details[f.name]["text"] or ""))
    }
    if not sums or not (amounts or below):
        return {}
    total = max(amounts, key=lambda each: abs(amounts[each]), default=None)
    figures = [[each for each in row if _is_number(each)] for row in zip(*columns, strict=True)]
    sums.append(sum(row[0] * row[1] for row in figures if row[1:]))  # quantities and prices
    wanted, steps = [amounts[total]] if total else below, {0.0}
    for step in {*below, *amounts.values()} - {*wanted}:
        steps |= {each + sign * step for each in steps for sign in (1, -1)}
    pairs = list(itertools.product(filter(None, sums), steps))
    if any(abs(start + step - end) < _ROUNDING for start, step in pairs for end in wanted):
        return {name: details[name] | {"adds_up": True}}
    goal = f"{total}, {amounts[total]:.2f}" if total else "any amount below them"
    reached = max(sums[:-1], key=abs)
    doubt = f"The rows of {name} add up to {reached:.2f}, which does not lead to {goal}."
    doubted = {name: details[name] | {"adds_up": False}} | (
        {total: details[total]} if total else {}
    )
    return {key: judged(each, [*each["reasons"], doubt]) for key, each in doubted.items()}


def _grow(page: Page, first: int) -> Grid:
    grid, pattern = Grid(page, first), _figures(_cells(page.rows[first]))
    loose: list[Span] = []  # words between two items
    for index in range(first, len(page.rows) if pattern else 0):
        cells = _cells(page.rows[index])
        if not _aligned((figures := _figures(cells))[-1:], pattern[-1:]):
            loose += cells[:1]
            if index - grid.last > _MOST_WRAPPED:
                break
            continue
        total = sum(_size(_figures(item)[-1]) for item in grid.items)
        is_sum = grid.items[1:] and abs(total - _size(figures[-1])) < _ROUNDING
        is_full = _aligned(figures, pattern) >= max(2, len(pattern) - 1)
        # A fee has an amount and no quantity, but it is named where the items are.
        is_named = (
            grid.items and abs(cells[0].extent[0] - _name(grid.items[0])) < cells[0].phrase.height
        )
        if grid.items and not is_full and (is_sum or not is_named or _size(figures[-1]) == total):
            break
        if len(figures) == len(cells) and (above := loose or _cells(page.rows[index - 1])):
            cells, loose = [above[-1], *cells], loose[:-1]  # a till prints the name above
        _wrap(grid, loose)
        grid.items.append(cells)
        grid.last, loose = index, []
    _wrap(grid, loose)
    return grid


def _name(item: Sequence[Span]) -> float:
    return max(item, key=lambda cell: len(as_label(cell.text))).extent[0]


def _wrap(grid: Grid, lines: Sequence[Span]) -> None:
    """Adds to the last item's cells the lines that follow them closely."""
    for line, item in itertools.product(lines, grid.items[-1:]):
        for index, cell in enumerate(item):
            last = (cell, *cell.further)[-1].phrase
            is_close = line.phrase.middle - last.middle < _WRAP_REACH * last.height
            if line.phrase.above is last and is_close and not _is_figure(cell):
                item[index] = replace(cell, further=(*cell.further, line))


def _cells(row: Sequence[Phrase]) -> list[Span]:
    return [cell for phrase in row for cell in _split(phrase)]


def _split(phrase: Phrase) -> Iterator[Span]:
    """Figures that stand alone or end the phrase come apart, without a unit or tax code."""
    figures, end = list(numbers(phrase)), len(phrase.text)
    kept: list[Span] = []
    is_bare = len(squeezed(as_label(phrase.text))) < 4
    for figure in reversed(figures):
        if not (is_bare or (is_amount(figure.text) and end - figure.end < 4)):
            break
        kept, end = [figure, *kept], figure.start
    if not kept or (not is_bare and squeezed(phrase.text[:end])):
        yield Span(phrase, 0, end)
    yield from kept


def _is_figure(cell: Span) -> bool:
    return any(n.values and n.written == cell.text for n in find_numbers(cell.text))


def _figures(cells: Sequence[Span]) -> list[Span]:
    return [cell for cell in cells if _is_figure(cell) and "%" not in cell.text]


def _size(cell: Span) -> float:
    return next(iter(readings(Field("", "number"), cell.text).values()), 0)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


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


def _suits(column: Field, cells: Sequence[Span]) -> bool:
    wants_figure = column.type in ("number", "money")
    return all(readings(column, c.text) and _is_figure(c) >= wants_figure for c in cells[:1])


def _titles(found: Sequence[Mapping[int, Span]], header: Sequence[Phrase]) -> list[list[str]]:
    """Each column's printed title, and what its cells show it to be."""
    titles = [
        [as_label(p.text) for p in header if _aligned([Span.whole(p)], [*cells.values()])]
        for cells in found
    ]
    figures = [at for at, cells in enumerate(found) if _figures([*cells.values()])]
    words = [at for at in range(len(found)) if at not in figures]
    if words:
        longest = max(words, key=lambda at: sum(len(as_label(c.text)) for c in found[at].values()))
        titles[longest] += ["description", "item name", "product"]
    if figures:
        *others, last = figures
        titles[last] += ["amount", "line total"]
        for pair in itertools.combinations(reversed(others), 2):
            rows = set(found[last]).intersection(*(found[at] for at in pair))
            sizes = ([_size(found[at][row]) for at in (*pair, last)] for row in rows)
            if sum(abs(a * b - c) < _ROUNDING for a, b, c in sizes) > len(found[last]) / 2:
                price, count = sorted(pair, key=lambda at: not is_amount(found[at][min(rows)].text))
                titles[count], titles[price] = ["quantity", "qty"], ["unit price", "rate"]
                break
    return titles
