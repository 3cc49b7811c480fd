"""What the pages show as a whole, whichever field is asked for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations

from vlm_demo.tasks.extract import spans
from vlm_demo.tasks.extract.dates import find_dates
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import currency_of, habits_of
from vlm_demo.tasks.extract.labels import ALIKE, Likeness
from vlm_demo.tasks.extract.page import Page, Phrase
from vlm_demo.tasks.extract.spans import Span
from vlm_demo.tasks.extract.tables import ROUNDING, Grid, adds_up, find_grids
from vlm_demo.tasks.extract.values import squeezed

_FEWEST_WORDS = 8  # a picture with fewer is no document
_CLEARLY = 0.08  # of likeness
_WORDY = 0.6  # the share of letters that makes a reading text
_ADDENDS = 4  # how far back they may stand


class Document:
    def __init__(self, pages: Sequence[Page], fields: Sequence[Field], likeness: Likeness) -> None:
        self.pages, self.fields, self.likeness = pages, fields, likeness
        self.phrases = [phrase for page in pages for phrase in page.phrases]
        self.has_writing = sum(len(each.words) for each in self.phrases) >= _FEWEST_WORDS
        self.text = text = "\n".join(page.text for page in pages)
        self.habits, self.currency = habits_of(text), currency_of(text)
        days = ({*each.readings.values()} for each in find_dates(text))
        self.plain_dates = {each.pop().isoformat() for each in days if len(each) == 1}

    @cached_property
    def grids(self) -> list[Grid]:
        return find_grids(self.pages)

    @cached_property
    def in_items(self) -> set[Phrase]:
        """Only those of a table that adds up, since any column of figures looks like one."""
        grids = self.grids if adds_up(self.grids) else []
        return {cell.phrase for grid in grids for item in grid.items for cell in item}

    @cached_property
    def sums(self) -> set[float]:
        """Amounts that are two of those just before them, added."""
        last = (span for p in self.phrases if not p.after for span in [*spans.numbers(p)][-1:])
        sizes = [span.size for span in last if spans.is_amount(span.text)]
        return {
            size
            for at, size in enumerate(sizes)
            for one, other in combinations(sizes[max(0, at - _ADDENDS) : at], 2)
            if one and other and abs(one + other - size) < ROUNDING
        }

    def label(self, field: Field, span: Span) -> float:
        return self.likeness(field, [span.lead, span.heading])

    def page_for(self, field: Field) -> Page:
        """The first, unless another speaks more clearly of the field. Sums come last."""
        if len(self.pages) == 1:
            return self.pages[0]
        like = {
            page: self.likeness(field, [spans.as_label(each.text) for each in page.phrases])
            for page in reversed(self.pages)
        }
        best, first = max(like, key=like.__getitem__), self.pages[0]
        is_figure = field.type in ("number", "money") or self._is_money(field)
        return best if is_figure or like[best] > like[first] + _CLEARLY else first

    def typed(self, field: Field, reading: str) -> Field:
        """A field with no type has that of the model's reading, or that which its name means."""
        if field.type != "any":
            return field
        is_figures = len(squeezed(spans.as_label(reading))) < _WORDY * len(squeezed(reading))
        lengths = [found.span[1] - found.span[0] for found in find_dates(reading)]
        is_date = lengths and (is_figures or 2 * lengths[0] > len(reading))
        if is_date or self.likeness(field, ["date"]) >= ALIKE:
            return replace(field, type="date")
        is_money = is_figures + spans.is_amount(reading) + self._is_money(field) >= 2
        return replace(field, type="money" if is_money else "text")

    def _is_money(self, field: Field) -> bool:
        like = partial(self.likeness, field)
        return like(["amount of money", "price"]) > like(["number", "name"]) + _CLEARLY
