"""A row of a run's output: what it repeats of the dataset, and how it is scored."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from vlm_demo.tasks.batch.cells import has_lost_digits, label_of
from vlm_demo.tasks.batch.metrics import DEFAULT_METRIC, as_choice, score
from vlm_demo.tasks.batch.rows import Row
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import Detail, habits_of, settle
from vlm_demo.tasks.extract.values import absent, cell, is_right, readings, type_of
from vlm_demo.tasks.resumable import Record

RESERVED = {  # no field may be named so
    *("id", "prompt", "predict", "label", "labels", "question", "files", "error", "notes"),
    *("finish_reason", "direct_answer"),
    *("field_details", "field_habits", "field_labels", "field_scores"),
}
OURS = RESERVED | {  # a field with one of these names takes its place
    *("options", "model", "pages", "found_pages", "confidence", "reasons", "evidence", "seconds"),
    *("usage", "score", "metric", "direct", "chain", "summary", "agree", "direct_score"),
    *("direct_s", "extra_s", "file", "prompt_tokens", "completion_tokens", "second_opinion"),
    "details",
}


def details_of(line: Record) -> dict[str, Detail]:
    """By field. The first releases wrote no details, but their answer names the fields."""
    if isinstance(details := line.get("field_details") or line.get("details"), dict):
        return details
    with suppress(ValueError, RecursionError):
        values = json.loads(line["predict"]) if line["predict"].startswith("{") else {}
        if "seconds" not in line.keys() - values and values.keys() <= line.keys() - RESERVED:
            return {name: {"value": line[name], "text": line[name]} for name in values}
    return {}


def with_details(line: Record, details: Mapping[str, Detail]) -> Record:
    """They make way for a field of the same name."""
    return line | {"field_details" if "details" in details else "details": details}


def own(line: Record, key: str) -> Any:
    """What we wrote under `key`, unless a field has that name."""
    return None if key in details_of(line) else line.get(key)


def others_of(line: Record) -> Record:
    """The user's own columns."""
    details = details_of(line)
    return {name: value for name, value in line.items() if not (name in OURS or name in details)}


def labels_of(line: Record) -> tuple[str, ...]:
    return tuple(filter(None, line.get("labels") or [line.get("label")]))


def repeated(row: Row, fields: Sequence[Field]) -> Record:
    """What the output repeats of the dataset."""
    taken = OURS | {each.name for each in fields}
    return {
        "id": row.id,
        "label": row.labels[0] if row.labels else "",
        **({"labels": list(row.labels)} if len(row.labels) > 1 else {}),
        "question": row.question,
        "files": row.files,
        **{f"input_{name}" if name in taken else name: v for name, v in row.others.items()},
        **({"field_labels": dict(row.expected)} if row.expected else {}),
    }


def blank(row: Row, fields: Sequence[Field]) -> Record:
    """As it stands until it is answered."""
    line = {"id": row.id, "prompt": row.question, "predict": "", **repeated(row, fields)}
    line |= {"options": dict(row.options)} if row.options else {}
    if not fields:
        return line
    details = {each.name: absent("The row failed.") for each in fields}
    return with_details(line | dict.fromkeys(details), details)


def row_scores(line: Record, metric: str) -> tuple[float, float | None] | None:
    """Of the answer, and of the direct answer beside it. None for a row that is not scored."""
    if line.get("error") or not labels_of(line) or details_of(line):
        return None
    labels = [as_choice(label, line) for label in labels_of(line)]

    def scored(key: str) -> float:
        return score(metric, as_choice(line[key], line), labels, line.get("question", ""))

    return scored("predict"), scored("direct_answer") if "direct_answer" in line else None


def label_habits(rows: Iterable[Row]) -> Counter[str]:
    """What the labels show of how 03/04/2021 and 1.250 are meant among them."""
    texts = (label for row in rows for label in row.expected.values() if isinstance(label, str))
    return Counter(habit for text in texts for habit in habits_of(text))


@dataclass(frozen=True)
class Marking:
    """Brings a row up to date with what is known after its answer. It needs no model."""

    fields: Sequence[Field] = ()
    metric: str | None = DEFAULT_METRIC
    label_habits: Mapping[str, int] = field(default_factory=dict)

    def restated(self, line: Record, row: Row | None, habits: Mapping[str, int]) -> Record:
        """With the dataset's present labels and columns, and the whole run's reading of dates."""
        if row:
            stale = {"labels", "field_labels", *others_of(line)} - {
                each.name for each in self.fields
            }
            fresh = repeated(row, self.fields)
            line = {key: v for key, v in line.items() if key in fresh or key not in stale} | fresh
        if "field_habits" in line:
            line = self.filled(line, settle(details_of(line), habits))
        return self.scored(line)

    def filled(self, line: Record, details: Mapping[str, Detail]) -> Record:
        cells = {each.name: cell(each, details[each.name]) for each in self.fields}
        predict = json.dumps(cells, ensure_ascii=False)
        return with_details(line | {"predict": predict} | cells, details)

    def scored(self, line: Record) -> Record:
        """From 0 to 100, so that a column's mean is the run's score."""
        details, found = details_of(line), dict[str, Any]()
        if marks := self._marks(line, details):
            found = {"score": round(sum(marks.values()) / len(marks), 2), "field_scores": marks}
        elif self.metric and (scores := row_scores(line, self.metric)):
            named = zip(("score", "direct_score"), scores, strict=True)
            found = {name: round(100 * value, 2) for name, value in named if value is not None}
            found["metric"] = self.metric
        stale = {"score", "direct_score", "field_scores", "metric"} - found.keys() - details.keys()
        kept = {key: value for key, value in line.items() if key not in stale}
        return kept | {key: value for key, value in found.items() if key not in details}

    def _marks(self, line: Record, details: Mapping[str, Detail]) -> dict[str, int]:
        expected = {} if line.get("error") else line.get("field_labels") or {}
        marks = {name: n for name, n in line.get("field_scores", {}).items() if name in expected}
        for each in self.fields:
            if has_lost_digits(label := expected.get(each.name)):
                marks.pop(each.name, None)
            elif each.name in expected and (detail := details.get(each.name)):
                marks[each.name] = 100 * self._is_right(each, detail, label)
        return marks

    def _is_right(self, field: Field, detail: Detail, label: Any) -> bool:
        values, labels = [detail["value"]], [label]
        if field.type == "table":  # a flat table holds it as text
            values = [label_of(field, values[0])]
        elif "confidence" not in detail and values != [None]:  # it was never normalised
            values = list(readings(field, str(values[0])).values()) or values
        if field.type in ("any", "text") and re.fullmatch(r"\d+[.,]0", str(label)):
            labels.append(str(label)[:-2])  # as pandas writes a code in a column that has blanks
        if field.type == "any" and type_of(str(values[0])) == "date":
            labels.append(label_of(Field(field.name, "date"), label))
        pairs = product(values, labels)
        return any(is_right(field, {"value": v}, own, self.label_habits) for v, own in pairs)


def with_labels(
    line: Record, labels: Record, fields: Sequence[Field], metric: str = DEFAULT_METRIC
) -> Record:
    """Scored by these labels, by field. That of a plain question goes under the empty name."""
    if labels.get(""):
        line = {k: v for k, v in line.items() if k != "labels"} | {"label": str(labels[""])}
    if given := {name: label for name, label in labels.items() if name}:
        line = line | {"field_labels": (line.get("field_labels") or {}) | given}
    # The other fields keep the scores that the whole column of labels gave them.
    return Marking([each for each in fields if each.name in given], metric).scored(line)


def corrected(line: Record, labels: Record) -> Record:
    """With these labels in the place of the model's values, which `details` still holds."""
    return line | {name or "predict": label for name, label in labels.items()}
