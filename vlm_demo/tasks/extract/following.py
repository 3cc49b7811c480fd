"""A capable model decides each value, and the page confirms it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rapidfuzz import fuzz

from vlm_demo.tasks.extract import spans
from vlm_demo.tasks.extract.asking import LONGEST_VALUE
from vlm_demo.tasks.extract.document import Document
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import Detail
from vlm_demo.tasks.extract.labels import ALIKE
from vlm_demo.tasks.extract.page import Phrase
from vlm_demo.tasks.extract.sources import NEARLY, as_table, copied, misread, option, valued
from vlm_demo.tasks.extract.values import absent, readings

_SAME = 0.9  # resemblance
_BETTER_LABEL = 0.25


def follow(document: Document, field: Field, said: Any) -> Detail:
    if field.columns:
        return as_table(list(_rows(document, field, said if isinstance(said, list) else [])))
    return _value(document, field, said, document.phrases)


def _value(document: Document, field: Field, said: Any, phrases: Sequence[Phrase]) -> Detail:
    if said is None or not (text := str(said).strip()):
        return absent()
    if field.type in ("boolean", "choice"):
        return option(document, field, text, is_trusted=True)
    typed, is_cell = document.typed(field, text), phrases is not document.phrases
    found = spans.candidates(typed, text, phrases)
    label = {span: 0 if is_cell else document.label(field, span) for span in found}
    match = {span: spans.agreement(typed, span.text, text) for span in label}
    if typed.type in ("number", "money") and not any(match.values()):  # models drop the sign
        sizes = [abs(each) for each in readings(typed, text).values()]
        match = {span: NEARLY * (abs(span.size) in sizes) for span in label}
    best = max(match, key=lambda span: (match[span], label[span]), default=None)
    reasons = [f"It was cut at {LONGEST_VALUE} characters."] * (len(text) == LONGEST_VALUE)
    if best is None or match[best] < NEARLY:
        if document.has_writing:
            return misread(document, typed, text, phrases)
        unchecked = absent(*reasons, "The page has no words to check it against.")
        return valued(document, field, unchecked | {"text": text})
    # One letter may be the model's slip, but one digit makes another code.
    is_recoded = typed.type == "text" and re.findall(r"\d", text) != re.findall(r"\d", best.text)
    is_other = match[best] < _SAME or is_recoded or (match[best] < 1 and best.is_cut_short)
    reasons += [f"The model read “{text}”."] * is_other
    rival = max(label, key=label.__getitem__)
    if label[rival] > max(ALIKE, label[best] + _BETTER_LABEL):
        reasons.append(f"The label of “{rival.text}” is more like the field's name.")
    return copied(document, field, best, *reasons, reading=text)


def _rows(document: Document, field: Field, said: list[Any]) -> Iterator[dict[str, Detail]]:
    """Each is looked for around the line most like it, and no line serves twice."""
    lines = [row for page in document.pages for row in page.rows]
    texts = {at: " ".join(each.text for each in line) for at, line in enumerate(lines)}
    for row in said:
        cells = row if isinstance(row, dict) else {"": row}
        words = " ".join(str(each) for each in cells.values() if each is not None)
        likeness = fuzz.token_sort_ratio if len(cells) > 1 else fuzz.token_set_ratio
        at = max(texts, key=lambda n: likeness(words, texts[n]), default=0)
        if len(cells) > 1:  # a plain list may be all on one line
            texts.pop(at, None)
        near = [p for n in (at, at + 1, at - 1) if 0 <= n < len(lines) for p in lines[n]]
        yield {c.name: _value(document, c, cells.get(c.name), near) for c in field.columns}
