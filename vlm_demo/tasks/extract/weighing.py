"""A small model's reading is one vote for a value, beside what the page itself shows."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from vlm_demo.tasks.extract import spans
from vlm_demo.tasks.extract.asking import Reading
from vlm_demo.tasks.extract.document import Document
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import (
    Detail,
)
from vlm_demo.tasks.extract.signals import WEIGHTS, identity, signals
from vlm_demo.tasks.extract.sources import NEARLY, as_table, copied, misread, option
from vlm_demo.tasks.extract.spans import Span
from vlm_demo.tasks.extract.tables import adds_up, read_grids
from vlm_demo.tasks.extract.values import absent

_SURE = 0.75
_SHARING = 0.008  # the odds that two fields have their value in one place
_ROUNDS = 6


def weigh(document: Document, said: Mapping[Field, Reading]) -> dict[str, Detail]:
    details, odds = {}, {}
    for field, reading in said.items():
        if field.type in ("boolean", "choice"):
            details[field.name] = option(document, field, reading.text, is_trusted=False)
        else:
            typed = document.typed(field, reading.text)
            if typed.type == "text":  # such as a registration number after a name
                reading = replace(reading, text=spans.ASIDE.sub("", reading.text) or reading.text)
            found = signals(typed, reading, document, said.values())
            scores = (sum(WEIGHTS[name] * n for name, n in each.items()) for each in found.values())
            odds[field] = dict(zip(found, map(math.exp, scores), strict=True))
    for field, own in _shared_out(odds).items():
        details[field.name] = _best(document, field, said[field].text, own)
    return details


def read_items(document: Document, field: Field) -> Detail:
    """From the page's layout alone: a small model loses its place in a table."""
    grids = document.grids
    count = sum(len(grid.items) for grid in grids)
    if not grids or not (count > 1 or grids[0].header or adds_up(grids)):
        return absent()
    rows = read_grids(grids, field.columns, document.likeness)
    cells = [{c.name: copied(document, c, row[c.name]) for c in field.columns} for row in rows]
    # A subtotal and its tax add up too.
    is_plain = grids[0].header or (count > 2 and adds_up(grids))
    return as_table(cells, *["These lines may not be its rows."] * (not is_plain))


def _shared_out(odds: Mapping[Field, Mapping[Span, float]]) -> dict[Field, dict[Span, float]]:
    """Lower where another field has the better claim, by belief propagation.

    "Due date" is much like any date's label, but less so than "invoice date" is like its own.
    """
    left = {field: dict(each) for field, each in odds.items()}
    for _ in range(_ROUNDS):
        claims: dict[object, dict[Field, float]] = defaultdict(lambda: defaultdict(float))
        for field, each in left.items():
            total = 1 + sum(each.values())
            for span in each:
                rest = max(1, total - each[span])
                claims[span.phrase, span.end][field] += odds[field][span] / rest
        for field, each in left.items():
            for span in each:
                others = sum(n for f, n in claims[span.phrase, span.end].items() if f is not field)
                each[span] = odds[field][span] * (1 + _SHARING * others) / (1 + others)
    return left


def _best(document: Document, field: Field, reading: str, odds: Mapping[Span, float]) -> Detail:
    typed, total = document.typed(field, reading), 1 + sum(odds.values())
    if not odds:
        is_scan = any(page.is_scan for page in document.pages)
        return misread(document, typed, reading, document.phrases) if is_scan else absent()
    places: dict[object, list[Span]] = defaultdict(list)
    for span in sorted(odds, key=lambda each: -odds[each]):
        places[identity(typed, span)].append(span)
    chances: dict[Span | None, float] = {None: 1 / total}
    chances |= {own[0]: sum(odds[span] for span in own) / total for own in places.values()}
    best, rival, *_ = sorted(chances, key=lambda each: -chances[each])
    chosen = best or rival
    is_read = chosen and spans.agreement(typed, chosen.text, reading) >= NEARLY
    if not best and is_read and chances[None] < 1 / 2:  # it is more likely there than not
        best, rival = rival, best
    doubt = f"It may be “{rival.text}”." if rival else "It may not be in the document."
    reasons = [doubt] * (chances[best] < _SURE)
    reasons += [f"The model read “{reading}”."] * bool(best and not is_read)
    return copied(document, field, best, *reasons, reading=reading) if best else absent(*reasons)
