"""From what the model says to values that are copied from the page, with any reason for doubt."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from rapidfuzz import fuzz

from vlm_demo.media.geometry import bounds
from vlm_demo.tasks.extract import spans
from vlm_demo.tasks.extract.asking import LONGEST_VALUE, Reading
from vlm_demo.tasks.extract.dates import find_dates
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import (
    Detail,
    agreed,
    currency_of,
    habits_of,
    judged,
    settle,
    with_rows,
)
from vlm_demo.tasks.extract.labels import Likeness
from vlm_demo.tasks.extract.page import Page, Phrase
from vlm_demo.tasks.extract.spans import Span
from vlm_demo.tasks.extract.tables import Grid, find_grids, read_grids
from vlm_demo.tasks.extract.values import absent, readings, squeezed
from vlm_demo.tasks.extract.weighing import Candidate, Document, agreement, candidates, weigh

_FEWEST_WORDS = 8  # a picture with fewer is no document
_SURE = 0.8
_SAME_TEXT, _LIKE_TEXT = 0.9, 0.75
_LIKE_LABEL = 0.7
_CLEARLY, _BETTER_LABEL = 0.08, 0.25
_WORDY = 0.6  # the share of letters that makes a reading text


class Chooser:
    def __init__(self, pages: Sequence[Page], fields: Sequence[Field], likeness: Likeness) -> None:
        self._pages, self._fields, self._likeness = pages, fields, likeness
        self._phrases = [phrase for page in pages for phrase in page.phrases]
        text = "\n".join(page.text for page in pages)
        self.habits, self._currency = habits_of(text), currency_of(text)
        days = ({*each.readings.values()} for each in find_dates(text))
        self._plain_dates = {each.pop().isoformat() for each in days if len(each) == 1}
        self.has_writing = sum(len(each.words) for each in self._phrases) >= _FEWEST_WORDS

    @cached_property
    def grids(self) -> list[Grid]:
        return find_grids(self._pages)

    def page_for(self, field: Field) -> Page:
        """The first, unless another speaks more clearly of the field. Sums come last."""
        if len(self._pages) == 1:
            return self._pages[0]
        like = {
            page: self._likeness(field, [spans.as_label(each.text) for each in page.phrases])
            for page in reversed(self._pages)
        }
        best, first = max(like, key=like.__getitem__), self._pages[0]
        is_figure = field.type in ("number", "money") or self._is_money(field)
        return best if is_figure or like[best] > like[first] + _CLEARLY else first

    def weighed(self, said: Mapping[str, Reading]) -> dict[str, Detail]:
        """A small model's reading is one vote, beside the labels on the page."""
        plain = [f for f in self._fields if f.type not in ("table", "boolean", "choice")]
        heard = {f: said.get(f.name, Reading()) for f in self._fields}
        typed = {f: self._typed(f, heard[f].text) for f in plain}
        document = Document(self._phrases, [*typed.values()], self._likeness, self.grids)
        found = weigh({typed[f]: heard[f] for f in plain}, document)
        return {
            f.name: self._best(f, typed[f], heard[f].text, found[typed[f]])
            if f in typed
            else self._grid(f)
            if f.columns
            else self._option(f, heard[f].text, may_overrule=True)
            for f in self._fields
        }

    def followed(self, said: Mapping[str, Any]) -> dict[str, Detail]:
        """Any other model decides, and the page only confirms."""
        return {f.name: self._followed(f, said.get(f.name), self._phrases) for f in self._fields}

    def _label(self, field: Field, span: Span) -> float:
        return self._likeness(field, [span.lead, span.heading])

    def _grid(self, field: Field) -> Detail:
        rows = read_grids(self.grids, field.columns, self._likeness) if self.grids else []
        return _table([{c.name: self._copied(c, r[c.name]) for c in field.columns} for r in rows])

    def _best(self, field: Field, typed: Field, reading: str, found: Sequence[Candidate]) -> Detail:
        if not found and (misread := self._misread(typed, reading, self._phrases)):
            return misread
        if not found or (nothing := 1 - sum(each.chance for each in found)) > found[0].chance:
            is_unsure = found and nothing < _SURE
            return absent(*[f"It may be “{each.span.text}”." for each in found[:1] if is_unsure])
        best = found[0]
        reasons = [f"The model read “{reading}”."] * (best.agreement < _LIKE_TEXT)
        if best.chance < _SURE:
            is_rivalled = found[1:] and found[1].chance > nothing
            other = f"be “{found[1].span.text}”" if is_rivalled else "not be in the document"
            reasons.append(f"It may also {other}.")
        return self._copied(field, best.span, *reasons, reading=reading)

    def _typed(self, field: Field, reading: str) -> Field:
        """A field with no type has that of the model's reading, or that which its name means."""
        if field.type != "any":
            return field
        is_figures = len(squeezed(spans.as_label(reading))) < _WORDY * len(squeezed(reading))
        lengths = [found.span[1] - found.span[0] for found in find_dates(reading)]
        is_date = lengths and (is_figures or 2 * lengths[0] > len(reading))
        if is_date or self._likeness(field, ["date"]) >= _LIKE_LABEL:
            return replace(field, type="date")
        is_money = is_figures and (spans.is_amount(reading) or self._is_money(field))
        return replace(field, type="money" if is_money else "text")

    def _is_money(self, field: Field) -> bool:
        like = partial(self._likeness, field)
        return like(["amount of money", "price"]) > like(["number", "name"]) + _CLEARLY

    def _misread(self, field: Field, reading: str, phrases: Sequence[Phrase]) -> Detail | None:
        """The model's own date or number, where OCR has something that is nearly it."""
        scanned = [each for each in phrases if each.page.is_scan and field.type != "text"]
        near = (span for each in scanned for span in spans.most_like(each, reading))
        span = max(near, key=lambda each: spans.resemblance(each.text, reading), default=None)
        if (
            not (span and readings(field, reading))
            or spans.resemblance(span.text, reading) < _LIKE_TEXT
        ):
            return None
        source = span.source | {"text": reading}
        return self._valued(field, absent(f"OCR read “{span.text}”.") | source)

    def _followed(self, field: Field, said: Any, phrases: Sequence[Phrase]) -> Detail:
        if said is None or not str(said).strip():
            return absent()
        if field.columns:
            return _table(self._followed_rows(field, said if isinstance(said, list) else []))
        if field.type in ("boolean", "choice"):
            return self._option(field, str(said), may_overrule=False)
        text = str(said).strip()
        typed = self._typed(field, text)
        label = {s: self._label(field, s) for s in candidates(typed, text, phrases)}
        match = {span: agreement(typed, span.text, text) for span in label}
        best = max(match, key=lambda span: (match[span], label[span]), default=None)
        reasons = [f"It was cut at {LONGEST_VALUE} characters."] * (len(text) == LONGEST_VALUE)
        if best is None or match[best] < _LIKE_TEXT:
            if misread := self._misread(typed, text, phrases):
                return misread
            if self.has_writing:
                return absent(f"The model read “{text}”, which is not on the page.")
            unchecked = "The page has no words to check it against."
            return self._valued(field, absent(*reasons, unchecked) | {"text": text})
        reasons += [f"The model read “{text}”."] * (match[best] < _SAME_TEXT)
        rival = max(label, key=label.__getitem__)
        own = max(label[span] for span in label if match[span] == match[best])
        if len(phrases) == len(self._phrases) and label[rival] > max(
            _LIKE_LABEL, own + _BETTER_LABEL
        ):
            reasons.append(f"The label of “{rival.text}” is more like the field's name.")
        return self._copied(field, best, *reasons, reading=text)

    def _followed_rows(self, field: Field, said: list[Any]) -> list[dict[str, Detail]]:
        """Each is looked for around the line most like it, and no line serves twice."""
        lines, rows = [row for page in self._pages for row in page.rows], []
        texts = {at: " ".join(each.text for each in line) for at, line in enumerate(lines)}
        for row in said:
            cells = row if isinstance(row, dict) else {"": row}
            words = " ".join(str(each) for each in cells.values() if each is not None)
            at = max(texts, key=lambda n: fuzz.token_sort_ratio(words, texts[n]), default=0)
            texts.pop(at, None)
            near = [p for n in (at, at + 1, at - 1) if 0 <= n < len(lines) for p in lines[n]]
            rows.append({c.name: self._followed(c, cells.get(c.name), near) for c in field.columns})
        return rows

    def _option(self, field: Field, said: str, may_overrule: bool) -> Detail:
        """A choice, or yes or no. Its source is where the page says so, in whatever words."""
        names: dict[str, Any] = {str(each): each for each in field.choices} or {
            "yes": True,
            "no": False,
        }
        heard = next(iter(readings(field, said).values()), None)
        support: dict[tuple[Span, str], float] = {}
        for span in candidates(field, "", self._phrases):
            label = self._label(field, span)
            for name, value in names.items():
                like = self._likeness(Field(name), [span.text.lower()])
                is_in = re.search(rf"(?<!\w){re.escape(name)}(?!\w)", span.text, re.I)
                is_unit = self._currency and self._currency == currency_of(
                    f"1 {name}"
                ) == currency_of(span.text)
                like = 1 if is_unit or (is_in and field.choices) else like
                if like >= _LIKE_LABEL and (field.choices or label >= _LIKE_LABEL):
                    support[span, name] = like + label + (value == heard) / 2
        allowed = [key for key in support if may_overrule or names[key[1]] == heard]
        if allowed:
            span, name = max(allowed, key=support.__getitem__)
            others = [
                n
                for (_, n), like in support.items()
                if n != name and like > support[span, name] - 1
            ]
            reasons = [f"The page may also say {other}." for other in others[:1]]
            reasons += [f"The model read “{said}”."] * (names[name] != heard)
            return judged({"value": names[name], **span.source}, reasons)
        about = {p: self._likeness(field, [spans.as_label(p.text)]) for p in self._phrases}
        phrase = max(about, key=about.__getitem__, default=None)
        source = Span.whole(phrase).source if phrase and about[phrase] >= _LIKE_LABEL else {}
        if heard is None or (may_overrule and not source):
            return absent(f"The model read “{said}”, which the page does not show.")
        return absent("Only the model says so.") | source | {"value": heard}

    def _copied(self, field: Field, span: Span | None, *reasons: str, reading: str = "") -> Detail:
        if span is None:
            return absent()
        text = _respaced(span.text, reading) if span.phrase.page.is_scan else span.text
        return self._valued(field, judged({"value": None, **span.source, "text": text}, reasons))

    def _valued(self, field: Field, detail: Detail) -> Detail:
        """The document's own habits come before those of any other."""
        found = readings(field, detail["text"], self._currency)
        if not found:
            return absent(f"“{detail['text']}” is not of the type {field.type}.")
        spelt_out = [way for way, value in found.items() if value in self._plain_dates]
        ways = (
            [*found]
            if len(found) == 1
            else [*filter(None, [agreed(found, self.habits)])] or spelt_out
        )
        if len(ways) == 1:
            return detail | {"value": found[ways[0]]}
        return settle({"": detail | {"readings": found}}, Counter())[""]


def _respaced(text: str, reading: str) -> str:
    """OCR often breaks a word that the model has whole."""
    words, parts = reading.casefold().split(), text.split()
    joined = parts[0]
    for part in parts[1:]:
        pair = (joined.split()[-1][-3:] + part[:3]).casefold()
        joined += part if pair.isalpha() and any(pair in word for word in words) else f" {part}"
    return joined


def _table(rows: list[dict[str, Detail]]) -> Detail:
    rows = [row for row in rows if any(each["value"] is not None for each in row.values())]
    if not rows:
        return absent()
    cells = [each for row in rows for each in row.values() if each["box"]]
    place = [(each["file"], each["page"]) for each in cells]
    boxes = [each["box"] for each, where in zip(cells, place, strict=True) if where == place[0]]
    source = cells[0] | {"box": list(bounds(boxes))} if cells else absent()
    text = "\n".join("  ".join(filter(None, (c["text"] for c in row.values()))) for row in rows)
    keys = ("file", "page", "box")
    return with_rows(absent() | {key: source[key] for key in keys} | {"text": text}, rows)
