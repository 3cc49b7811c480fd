"""A value with its source, as a row holds it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from vlm_demo.media.geometry import bounds
from vlm_demo.tasks.extract import spans
from vlm_demo.tasks.extract.document import Document
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import Detail, agreed, currency_of, settle, with_rows
from vlm_demo.tasks.extract.labels import ALIKE
from vlm_demo.tasks.extract.page import Phrase
from vlm_demo.tasks.extract.spans import Span
from vlm_demo.tasks.extract.values import absent, readings

NEARLY = 0.75  # the resemblance of two readings of one text
_TRUTHS = {"yes": True, "no": False}


def copied(
    document: Document, field: Field, span: Span | None, *reasons: str, reading: str = ""
) -> Detail:
    if span is None:
        return absent()
    text = _respaced(span.text, reading) if span.phrase.page.is_scan else span.text
    return valued(document, field, absent(*reasons) | span.source | {"text": text})


def valued(document: Document, field: Field, detail: Detail) -> Detail:
    """With the value of its text. The document's own habits come before those of any other."""
    found = readings(field, detail["text"], document.currency, document.text)
    if not found:
        return absent(f"“{detail['text']}” is not of the type {field.type}.")
    ways = [way for way in found if len(found) == 1 or way == agreed(found, document.habits)]
    ways = ways or [way for way in found if found[way] in document.plain_dates]
    if len(ways) == 1:
        return detail | {"value": found[ways[0]]}
    return settle({"": detail | {"readings": found}}, {})[""]


def misread(document: Document, field: Field, reading: str, phrases: Sequence[Phrase]) -> Detail:
    """For a reading that is no candidate. A date or number stands if OCR has nearly that."""
    scanned = [each for each in phrases if each.page.is_scan and field.type != "text"]
    near = (span for each in scanned for span in spans.most_like(each, reading))
    span = max(near, key=lambda each: spans.resemblance(each.text, reading), default=None)
    if not span or spans.resemblance(span.text, reading) < NEARLY:
        return absent(f"The model read “{reading}”, which is not on the page.")
    detail = absent(f"OCR read “{span.text}”.") | span.source | {"text": reading}
    return valued(document, field, detail)


def option(document: Document, field: Field, reading: str, *, is_trusted: bool) -> Detail:
    """A choice, or yes or no. Its source is where the page says so, in whatever words."""
    heard = next(iter(readings(field, reading).values()), None)
    support = {
        (span, value): like + (value == heard) / 2 for span, value, like in _said(document, field)
    }
    if allowed := [key for key in support if key[1] == heard or not is_trusted]:
        span, value = best = max(allowed, key=support.__getitem__)
        rivals = [s for (s, v), like in support.items() if v != value and like > support[best] - 1]
        reasons = [f"The page also says “{each.text}”." for each in rivals[:1] if each != span]
        reasons += [f"The model read “{reading}”."] * (value != heard)
        rest, is_named = re.subn(re.escape(str(value)), "", span.text, flags=re.I)
        if is_named and spans.as_label(rest) and not currency_of(f"1 {value}"):  # "not paid"
            reasons.append(f"The page says more than that: “{span.text}”.")
        return absent(*reasons) | span.source | {"value": value}
    about = {p: document.likeness(field, [spans.as_label(p.text)]) for p in document.phrases}
    phrase = max(about, key=about.__getitem__, default=None)
    source = Span.whole(phrase).source if phrase and about[phrase] >= ALIKE else {}
    if heard is None or not (source or is_trusted):
        return absent(f"The model read “{reading}”, which the page does not show.")
    return absent("Only the model says so.") | {"text": reading} | source | {"value": heard}


def _said(document: Document, field: Field) -> Iterator[tuple[Span, Any, float]]:
    """Each place that names one of the options, and how surely it does so for this field."""
    for name, value in ({str(each): each for each in field.choices} or _TRUTHS).items():
        unit, word = currency_of(f"1 {name}"), re.compile(rf"(?<!\w){re.escape(name)}(?!\w)", re.I)
        longer = [str(c).casefold() for c in field.choices if c != value and word.search(str(c))]
        for span in (span for phrase in document.phrases for span in spans.texts(phrase, "")):
            is_named = field.choices and word.search(span.text)
            if any(other in span.text.casefold() for other in longer):
                continue
            is_unit = unit and unit == currency_of(span.text)
            like = 1 if is_named or is_unit else document.likeness(Field(name), [span.text.lower()])
            label = document.label(field, span)
            if like >= ALIKE and (field.choices or label >= ALIKE):
                yield span, value, like + label


def as_table(rows: list[dict[str, Detail]], *reasons: str) -> Detail:
    rows = [row for row in rows if any(each["value"] is not None for each in row.values())]
    if not rows:
        return absent()
    cells = [each for row in rows for each in row.values() if each["box"]]
    place = [(each["file"], each["page"]) for each in cells]
    boxes = [each["box"] for each, where in zip(cells, place, strict=True) if where == place[0]]
    source = cells[0] | {"box": list(bounds(boxes))} if cells else absent()
    text = "\n".join("  ".join(filter(None, (c["text"] for c in row.values()))) for row in rows)
    keys = ("file", "page", "box")
    return with_rows(absent(*reasons) | {key: source[key] for key in keys} | {"text": text}, rows)


def _respaced(text: str, reading: str) -> str:
    """OCR often breaks a word that the model has whole."""
    words, parts = reading.casefold().split(), text.split()
    joined = parts[0]
    for part in parts[1:]:
        pair = (joined.split()[-1][-3:] + part[:3]).casefold()
        joined += part if pair.isalpha() and any(pair in word for word in words) else f" {part}"
    return joined
