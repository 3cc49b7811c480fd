"""How likely each of the page's own candidates is to be a field's value."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from vlm_demo.tasks.extract import spans
from vlm_demo.tasks.extract.asking import Reading
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.labels import Likeness, spelling
from vlm_demo.tasks.extract.page import Phrase
from vlm_demo.tasks.extract.spans import Span
from vlm_demo.tasks.extract.tables import Grid, adds_up
from vlm_demo.tasks.extract.values import readings, squeezed

# What each signal adds to the log-odds against the field being absent.
WEIGHTS = {
    "agrees": -0.1,
    "agrees surely": 3.1,
    "label": 4.3,
    "label says more than the type": 2.7,
    "label spelt alike": 0.7,
    "repeated": -1.2,
    "in a line item": -3.6,
    "number": -8.3,
    "written as expected": 4.7,
    "ends its row": 1.8,
    "a sum": 1.3,
    "date": -1.6,
    "any date will do": 4.1,
    "in order": 2.1,
    "long and alike": 5.0,
    "text": -5.8,
    "closest": 1.2,
    "digits as named": 1.5,
    "digits as read": 1.1,
    "cut short": -3.7,
    "ends in an aside": -1.3,
    "is a label": -1.1,
    "is a date or an amount": -1.9,
    "one short word": -1.7,
    "name at the head": 3.1,
    "name above figures": 1.0,
    "after a colon": 1.2,
}
_SHARING = 0.02  # the odds that two fields have their value in one place
_ROUNDS = 6
_LONG = 50  # characters
_SAME, _CLOSE, _CLEAR_LEAN = 0.9, 0.6, 0.15

Signals = dict[str, float]


@dataclass(frozen=True)
class Candidate:
    span: Span
    chance: float  # of its value, wherever that is printed
    agreement: float  # with the model's reading, from 0 to 1


@dataclass
class Document:
    phrases: Sequence[Phrase]
    fields: Sequence[Field]
    likeness: Likeness
    grids: Sequence[Grid]

    @cached_property
    def in_items(self) -> set[Phrase]:
        """Only those of a table that adds up, since any column of figures looks like one."""
        grids = self.grids if adds_up(self.grids) else ()
        return {cell.phrase for grid in grids for item in grid.items for cell in item}

    @cached_property
    def sums(self) -> set[object]:
        """Amounts that are two of those just before them, added."""
        found = (s for p in self.phrases if not p.after for s in [*spans.numbers(p)][-1:])
        sizes = [_key(Field("", "money"), span) for span in found if spans.is_amount(span.text)]
        return {
            size
            for at, size in enumerate(sizes)
            for a, b in combinations(sizes[max(0, at - 4) : at], 2)
            if a and b and abs(a + b - size) < 0.025
        }


def agreement(field: Field, text: str, reading: str) -> float:
    if field.type in ("text", "any"):
        return spans.resemblance(text, reading)
    return float(
        not {*readings(field, text).values()}.isdisjoint(readings(field, reading).values())
    )


def candidates(field: Field, reading: str, phrases: Sequence[Phrase]) -> Iterator[Span]:
    for phrase in phrases:
        if field.type == "date":
            yield from spans.dates(phrase)
        elif field.type in ("number", "money"):
            yield from spans.numbers(phrase)
        else:
            yield from spans.texts(phrase, reading)


def signals(field: Field, reading: Reading, document: Document) -> dict[Span, Signals]:
    """For each candidate. None of them knows a field's name, a label or a language."""
    likeness = document.likeness
    found = list(candidates(field, reading.text, document.phrases))
    of_type = {"text": _of_texts, "date": _of_dates}.get(field.type, _of_numbers)
    plain, own = of_type(field, reading, found, document)
    counts = Counter(keys := [_key(field, span) for span in found])
    for span, key, each in zip(found, keys, own, strict=True):
        agrees, labels = agreement(field, span.text, reading.text) ** 3, [span.lead, span.heading]
        each |= {
            "agrees": agrees,
            "agrees surely": agrees * reading.chance,
            "label": (like := likeness(field, labels)),
            "label says more than the type": like - likeness(Field(plain), labels),
            "label spelt alike": spelling(field, labels),
            "repeated": math.log(counts[key]),  # so that its places do not simply add up
            "in a line item": span.phrase in document.in_items,
        }
    return dict(zip(found, own, strict=True))


def _of_numbers(
    field: Field, reading: Reading, found: Sequence[Span], document: Document
) -> tuple[str, list[Signals]]:
    """Like the next two: a plain word for the type, and the signals that only this type has."""
    is_money = document.likeness.means_money(field) or spans.is_amount(reading.text)
    return "amount" if is_money else "number", [
        {
            "number": 1,
            "written as expected": spans.is_amount(span.text) or not is_money,
            "ends its row": not (span.phrase.after or span.phrase.text[span.end :][4:]),
            "a sum": _key(field, span) in document.sums,
        }
        for span in found
    ]


def _of_dates(
    field: Field, reading: Reading, found: Sequence[Span], document: Document
) -> tuple[str, list[Signals]]:
    """People list dates in the order of time: issued, then due."""
    peers = [each for each in document.fields if each.type == "date"]
    days = sorted({str(_key(field, span)) for span in found})
    expected = dict(zip(peers, days, strict=False)).get(field)
    return "date", [
        {
            "date": 1,
            "any date will do": spelling(field, ["date"]) == 1
            or document.likeness(field, ["date"]) > _SAME,
            "in order": (len(peers) > 1) * (1 if _key(field, span) == expected else -1),
        }
        for span in found
    ]


def _of_texts(
    field: Field, reading: Reading, found: Sequence[Span], document: Document
) -> tuple[str, list[Signals]]:
    lean = document.likeness(field, ["number"]) - document.likeness(field, ["name"])
    closest = max((spans.resemblance(span.text, reading.text) for span in found), default=0)

    def of(span: Span) -> Signals:
        phrase, text, is_code = span.phrase, span.text, _is_code(span.text)
        rest = phrase.text[span.end :] + (phrase.below.text if phrase.below else "")
        is_name = not (is_code or _is_code(reading.text))
        return {
            "text": 1,
            "closest": spans.resemblance(text, reading.text) == closest > _CLOSE,
            "long and alike": spans.resemblance(text, reading.text) ** 3
            * min(1, len(text) / _LONG),
            "digits as named": max(-1, min(1, lean / _CLEAR_LEAN)) * (2 * is_code - 1),
            "digits as read": is_code == _is_code(reading.text),
            "cut short": span.is_cut_short,
            "ends in an aside": bool(spans.ASIDE.search(text)),
            "is a label": text.endswith((":", "：")) or spelling(field, [text.lower()]),
            "is a date or an amount": bool(spans.dates(phrase)) or spans.is_amount(text),
            "one short word": not is_code
            and " " not in text
            and len(text.encode()) < 12
            and not span.follows_colon,
            "name at the head": is_name and any(phrase in row for row in phrase.page.rows[:4]),
            "name above figures": is_name and _is_code(rest),
            "after a colon": span.follows_colon,
        }

    return "number" if lean > 0 else "name", list(map(of, found))


def _is_code(text: str) -> bool:
    return len(re.findall(r"\d", text)) > 1


def weigh(said: Mapping[Field, Reading], document: Document) -> dict[Field, list[Candidate]]:
    """The best first. What their chances leave is the chance that the field is absent."""
    odds = {
        field: {
            span: math.exp(sum(WEIGHTS[name] * value for name, value in own.items()))
            for span, own in signals(field, reading, document).items()
        }
        for field, reading in said.items()
    }
    return {f: _ranked(f, said[f], each) for f, each in _shared_out(odds).items()}


def _shared_out(odds: Mapping[Field, Mapping[Span, float]]) -> dict[Field, dict[Span, float]]:
    """Lower where another field has the better claim, by belief propagation.

    "Due date" is much like any date's label, but less so than "invoice date" is like its own.
    """
    left = {field: dict(each) for field, each in odds.items()}
    for _ in range(_ROUNDS):
        claims: dict[object, Counter[Field]] = defaultdict(Counter)
        for field, each in left.items():
            total = 1 + sum(each.values())
            for span in each:
                claims[span.phrase, span.end][field] += odds[field][span] / max(
                    1, total - each[span]
                )
        for field, each in left.items():
            for span in each:
                others = sum(n for f, n in claims[span.phrase, span.end].items() if f is not field)
                each[span] = odds[field][span] * (1 + _SHARING * others) / (1 + others)
    return left


def _ranked(field: Field, reading: Reading, odds: Mapping[Span, float]) -> list[Candidate]:
    places: dict[object, list[Span]] = defaultdict(list)
    for span in sorted(odds, key=lambda each: -odds[each]):
        places[_key(field, span)].append(span)
    total = 1 + sum(odds.values())
    found = (
        Candidate(
            own[0], sum(odds[s] for s in own) / total, agreement(field, own[0].text, reading.text)
        )
        for own in places.values()
    )
    return sorted(found, key=lambda each: -each.chance)


def _key(field: Field, span: Span) -> object:
    value = next(iter(readings(field, span.text).values()), None)
    return squeezed(value) if isinstance(value, str) else value
