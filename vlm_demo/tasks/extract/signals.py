"""The evidence for and against each of the page's candidates for a field."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from vlm_demo.tasks.extract import spans
from vlm_demo.tasks.extract.asking import Reading
from vlm_demo.tasks.extract.document import Document
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.labels import spelling
from vlm_demo.tasks.extract.spans import Span
from vlm_demo.tasks.extract.values import readings, squeezed

# What each signal adds to a candidate's log-odds against the field being absent. They were fitted
# by logistic regression to SmolVLM-500M's readings; docs/extract.md says on what.
WEIGHTS = {
    "agrees surely": 2.5,
    "read more surely for another field": -2.0,
    "label": 4.9,
    "label says more than the type": 3.0,
    "label spelt alike": 0.5,
    "repeated": -0.9,
    "in a line item": -3.5,
    "number": -8.2,
    "written as expected": 4.5,
    "ends its row": 1.6,
    "a sum": 1.3,
    "date": -1.4,
    "any date will do": 3.8,
    "in order": 1.5,
    "text": -5.6,
    "unread and unlabelled": -0.8,
    "closest": 0.3,
    "long and alike": 3.2,
    "digits as named": 1.0,
    "digits as read": 1.6,
    "cut short": -3.1,
    "ends in an aside": -1.2,
    "is a label": -1.5,
    "is a date or an amount": -1.7,
    "one short word": -2.2,
    "name at the head": 2.5,
    "name above figures": 1.1,
    "after a colon": 0.5,
}
_SHORT, _LONG = 12, 32  # characters
_HEAD = 4  # rows
_SAME, _CLOSE, _CLEAR_LEAN = 0.9, 0.6, 0.15

Signals = dict[str, float]


def signals(
    field: Field, reading: Reading, document: Document, others: Iterable[Reading]
) -> dict[Span, Signals]:
    """For each candidate. None of them looks for any particular word on the page."""
    likeness = document.likeness
    found = list(spans.candidates(field, reading.text, document.phrases))
    of_type = {"text": _of_texts, "date": _of_dates}.get(field.type, _of_numbers)
    plain, own = of_type(field, reading, found, document)
    surer = (each.text for each in others if each.chance > reading.chance)
    is_echo = any(spans.agreement(field, text, reading.text) > _SAME for text in surer)
    counts = Counter(keys := [identity(field, span) for span in found])
    for span, key, each in zip(found, keys, own, strict=True):
        agrees = spans.agreement(field, span.text, reading.text) ** 3
        labels = [span.lead, span.heading]
        like = likeness(field, labels)
        beyond = like - likeness(Field(plain), labels)
        each |= {
            "agrees surely": agrees * reading.chance,
            "read more surely for another field": agrees * is_echo,
            "label": like,
            # A bare "No." or "Name" may be all that a text's label says.
            "label says more than the type": max(0, beyond) if field.type == "text" else beyond,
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
            "a sum": span.size in document.sums,
        }
        for span in found
    ]


def _of_dates(
    field: Field, reading: Reading, found: Sequence[Span], document: Document
) -> tuple[str, list[Signals]]:
    """People list dates in the order of time: issued, then due."""
    peers = [each.name for each in document.fields if document.typed(each, "").type == "date"]
    days = sorted({str(identity(field, span)) for span in found})
    expected = dict(zip(peers, days, strict=False)).get(field.name)
    is_plain = document.likeness(field, ["date"]) > _SAME
    return "date", [
        {
            "date": 1,
            "any date will do": is_plain,
            "in order": (len(peers) > 1) * (1 if identity(field, span) == expected else -1),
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
        alike = spans.resemblance(text, reading.text)
        is_short = not is_code and " " not in text and len(text.encode()) < _SHORT
        return {
            "text": 1,
            "unread and unlabelled": alike < _CLOSE and not span.follows_colon,
            "closest": alike == closest > _CLOSE,
            "long and alike": alike**3 * min(1, len(text) / _LONG),
            "digits as named": max(-1, min(1, lean / _CLEAR_LEAN)) * (2 * is_code - 1),
            "digits as read": is_code == _is_code(reading.text),
            "cut short": span.is_cut_short,
            "ends in an aside": bool(spans.ASIDE.search(text)),
            "is a label": text.endswith((":", "：")) or spelling(field, [text.lower()]),
            "is a date or an amount": bool(spans.dates(phrase)) or spans.is_amount(text),
            "one short word": is_short and not span.follows_colon,
            "name at the head": is_name and any(phrase in row for row in phrase.page.rows[:_HEAD]),
            "name above figures": is_name and _is_code(rest),
            "after a colon": span.follows_colon,
        }

    return "number" if lean > 0 else "name", list(map(of, found))


def _is_code(text: str) -> bool:
    return len(re.findall(r"\d", text)) > 1


def identity(field: Field, span: Span) -> object:
    """The same for each place that prints one value."""
    value = next(iter(readings(field, span.text).values()), None)
    return squeezed(value) if isinstance(value, str) else value
