"""From what the model says to values that are copied from the page, with any reason for doubt."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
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
from vlm_demo.tasks.extract.values import absent, readings, type_of
from vlm_demo.tasks.extract.weighing import Scales, agreement, candidates

_FEWEST_WORDS = 8  # a picture with fewer is no document
_SURE = 0.8
_SAME_TEXT, _LIKE_TEXT = 0.9, 0.75
_LIKE_LABEL = 0.7
_BETTER_LABEL = 0.25


class Chooser:
    def __init__(self, pages: Sequence[Page], fields: Sequence[Field], likeness: Likeness) -> None:
        self._pages, self._fields, self._likeness = pages, fields, likeness
        self._phrases = [phrase for page in pages for phrase in page.phrases]
        self._scales = Scales(self._phrases, fields, likeness)
        text = "\n".join(page.text for page in pages)
        self.habits, self._currency = habits_of(text), currency_of(text)
        self.has_writing = sum(len(each.words) for each in self._phrases) >= _FEWEST_WORDS

    @cached_property
    def grids(self) -> list[Grid]:
        return find_grids(self._pages)

    def page_for(self, field: Field) -> Page:
        """The last that has the field's best label, as sums come last; or else the first."""

        def like(page: Page) -> float:
            found = candidates(field, "", page.phrases)
            return max((self._scales.label(field, span) for span in found), default=0)

        best = max(reversed(self._pages), key=like)
        return best if like(best) >= _LIKE_LABEL else self._pages[0]

    def weighed(self, said: Mapping[str, Reading]) -> dict[str, Detail]:
        """A small model's reading is one vote, beside the labels on the page."""
        return {f.name: self._weighed(f, said.get(f.name, Reading())) for f in self._fields}

    def followed(self, said: Mapping[str, Any]) -> dict[str, Detail]:
        """Any other model decides, and the page only confirms."""
        return {f.name: self._followed(f, said.get(f.name), self._phrases) for f in self._fields}

    def _weighed(self, field: Field, reading: Reading) -> Detail:
        if field.columns:
            rows = read_grids(self.grids, field.columns, self._likeness) if self.grids else []
            return _table(
                [{c.name: self._copied(c, row[c.name]) for c in field.columns} for row in rows]
            )
        if field.type in ("boolean", "choice"):
            return self._option(field, reading.text, may_overrule=True)
        found = self._scales.weigh(self._typed(field, reading.text), reading)
        if not found or (nothing := 1 - sum(each.chance for each in found)) > found[0].chance:
            is_unsure = found and nothing < _SURE
            return absent(*[f"It may be “{each.span.text}”." for each in found[:1] if is_unsure])
        best, reasons = found[0], []
        if best.chance < _SURE:
            is_rivalled = found[1:] and found[1].chance > nothing
            other = f"be “{found[1].span.text}”" if is_rivalled else "not be in the document"
            reasons.append(f"It may also {other}.")
            reasons += [f"The model read “{reading.text}”."] * (best.agreement < _SAME_TEXT)
        return self._copied(field, best.span, *reasons)

    def _typed(self, field: Field, reading: str) -> Field:
        """A field with no type has that of the model's reading."""
        if field.type != "any":
            return field
        is_date = find_dates(reading) and len(spans.as_label(reading)) < len(reading) / 2
        return replace(field, type="date" if is_date else type_of(reading))

    def _followed(self, field: Field, said: Any, phrases: Sequence[Phrase]) -> Detail:
        if said is None or not str(said).strip():
            return absent()
        if field.columns:
            return _table(self._followed_rows(field, said if isinstance(said, list) else []))
        if field.type in ("boolean", "choice"):
            return self._option(field, str(said), may_overrule=False)
        text = str(said).strip()
        typed = self._typed(field, text)
        label = {s: self._scales.label(field, s) for s in candidates(typed, text, phrases)}
        match = {span: agreement(typed, span.text, text) for span in label}
        best = max(match, key=lambda span: (match[span], label[span]), default=None)
        reasons = [f"It was cut at {LONGEST_VALUE} characters."] * (len(text) == LONGEST_VALUE)
        if best is None or match[best] < _LIKE_TEXT:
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
        return self._copied(field, best, *reasons)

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
            label = self._scales.label(field, span)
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

    def _copied(self, field: Field, span: Span | None, *reasons: str) -> Detail:
        return (
            self._valued(field, judged({"value": None, **span.source}, reasons))
            if span
            else absent()
        )

    def _valued(self, field: Field, detail: Detail) -> Detail:
        """The document's own habits come before those of any other."""
        found = readings(field, detail["text"], self._currency)
        if not found:
            return absent(f"“{detail['text']}” is not of the type {field.type}.")
        way = agreed(found, self.habits) if len(found) > 1 else next(iter(found))
        if way is not None:
            return detail | {"value": found[way]}
        return settle({"": detail | {"readings": found}}, Counter())[""]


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
