"""How likely each of the page's own candidates is to be a field's value."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from rapidfuzz import fuzz

from vlm_demo.tasks.extract import spans
from vlm_demo.tasks.extract.asking import Reading
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.labels import Likeness
from vlm_demo.tasks.extract.page import Phrase
from vlm_demo.tasks.extract.spans import Span
from vlm_demo.tasks.extract.values import readings, squeezed

WEIGHTS = {
    "agrees": 4,
    "sure": 3,
    "label": 6,
    "labelled": -2,
    "taken": -40,
    "amount": 2,
    "text": -3,
    "figure": -3,
    "date": 0,
    "large": 1,
}


@dataclass(frozen=True)
class Candidate:
    span: Span
    chance: float  # of its value, wherever that is printed
    agreement: float  # with the model's reading, from 0 to 1


def agreement(field: Field, text: str, reading: str) -> float:
    if field.type in ("text", "any"):
        return fuzz.ratio(squeezed(text), squeezed(reading)) / 100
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


class Scales:
    def __init__(
        self, phrases: Sequence[Phrase], fields: Sequence[Field], likeness: Likeness
    ) -> None:
        self._phrases, self._fields, self._likeness = phrases, fields, likeness
        self._usual_height = median([each.height for each in phrases] or [1])

    def weigh(self, field: Field, reading: Reading) -> list[Candidate]:
        """The best first. What their chances leave is the chance that the field is absent."""
        odds: dict[object, dict[Span, float]] = defaultdict(dict)
        for span in candidates(field, reading.text, self._phrases):
            signals = self.signals(field, span, reading)
            score = sum(WEIGHTS[name] * value for name, value in signals.items())
            odds[_key(field, span)][span] = math.exp(score)
        total = 1 + sum(sum(each.values()) for each in odds.values())
        best = ((max(each, key=each.__getitem__), sum(each.values())) for each in odds.values())
        found = [Candidate(s, n / total, agreement(field, s.text, reading.text)) for s, n in best]
        return sorted(found, key=lambda each: -each.chance)

    def label(self, field: Field, span: Span) -> float:
        return self._likeness(field, [span.lead or span.heading])

    def signals(self, field: Field, span: Span, reading: Reading) -> dict[str, float]:
        agrees, label = agreement(field, span.text, reading.text) ** 3, self.label(field, span)
        others = max(self.label(each, span) for each in self._fields)
        return {
            "agrees": agrees,
            "sure": agrees * reading.chance,
            "label": label,
            "labelled": bool(span.lead),
            "taken": max(0, others - label),
            "amount": field.type == "money" and spans.is_amount(span.text),
            {"date": "date", "text": "text"}.get(field.type, "figure"): 1,
        }


def _key(field: Field, span: Span) -> object:
    value = next(iter(readings(field, span.text).values()), None)
    return squeezed(value) if isinstance(value, str) else value
