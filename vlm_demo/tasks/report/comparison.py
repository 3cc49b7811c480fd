"""The scores of some runs, and a paired test of each two of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import isclose
from pathlib import PureWindowsPath
from typing import Any

from PIL import Image

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.batch.cells import column_key, text_of
from vlm_demo.tasks.batch.chance import FEWEST_DOCUMENTS, Mean, sign_test
from vlm_demo.tasks.batch.lines import details_of, labels_of, others_of, own
from vlm_demo.tasks.batch.metrics import DEFAULT_METRIC, METRICS, normalise
from vlm_demo.tasks.batch.scores import Scores, document_of, marks
from vlm_demo.tasks.resumable import Record

Crop = Callable[[str, int, Sequence[float] | None], Image.Image | None]  # by file, page and box

_CHANCE = 0.05
_MOST_GROUPS = 12  # in a column that nobody asked for


@dataclass
class Run:
    name: str
    rows: Iterable[Record]
    about: str = ""
    crop: Crop | None = None


@dataclass
class Marked:
    row: Record
    marks: dict[str, float]

    @property
    def is_wrong(self) -> bool:
        return any(mark < 1 for mark in self.marks.values())

    def label(self, name: str) -> Any:
        return (
            self.row.get("field_labels", {}).get(name) if name else " or ".join(labels_of(self.row))
        )

    @cached_property
    def values(self) -> Record:
        """By field. The answer to a plain question goes under the empty name."""
        names = () if self.row.get("error") else details_of(self.row) or [""]
        return {name: self.row.get(name or "predict") for name in names}

    def differs(self, other: "Marked", name: str) -> bool:
        """In its score or, without one, in what it says."""
        if name in self.marks and name in other.marks:
            return not isclose(self.marks[name], other.marks[name])
        said = (normalise(text_of(each.values[name])) for each in (self, other))
        return name in other.values and len({text.removesuffix(".0") for text in said}) > 1

    def source(self, name: str) -> Record:
        """With the `file`, `page`, `box` and `confidence` that are known."""
        evidence = details_of(self.row).get(name) if name else next(iter(self._evidence), None)
        found = {"confidence": None if name else self.row.get("confidence"), **(evidence or {})}
        return found | {"file": found.get("file") or next(iter(self.row.get("files", ())), "")}

    @property
    def _evidence(self) -> list[Record]:
        return [each for each in self.row.get("evidence") or () if isinstance(each, dict)]


@dataclass(eq=False)
class Scored:
    run: Run
    letter: str
    rows: list[Marked]
    scores: Scores


@dataclass
class Comparison:
    """Of `b` against `a`. A row counts once, since its fields stand or fall together."""

    a: Scored
    b: Scored
    threshold: float

    def __post_init__(self) -> None:
        self.rows = self.better = self.worse = 0  # of those that both have scored
        self.changed: list[tuple[Marked, Marked, list[str]]] = []
        self.sides = Mean(), Mean()
        self.fields: defaultdict[str, Counter[bool]] = defaultdict(Counter)
        self.documents: Counter[Hashable] = Counter()  # better rows less worse ones
        for first, second in _paired(self.a, self.b):
            if names := [name for name in first.values if first.differs(second, name)]:
                self.changed.append((first, second, names))
            if not (names := [name for name in first.marks if name in second.marks]):
                continue
            for side, marked in zip(self.sides, (first, second), strict=True):
                side.add(*(marked.marks[name] for name in names))
            gains = {name: round(second.marks[name] - first.marks[name], 9) for name in names}
            gain = sum(gains.values())
            self.rows += 1
            self.better += gain > 0
            self.worse += gain < 0
            self.documents[document_of(first.row)] += (gain > 0) - (gain < 0)
            for name in (name for name in names if name and gains[name]):
                self.fields[name][gains[name] > 0] += 1

    @property
    def p_value(self) -> float:
        return sign_test(self.better, self.worse)

    @property
    def by_document(self) -> Record:
        nets = self.documents.values()
        better, worse = sum(net > 0 for net in nets), sum(net < 0 for net in nets)
        chance = sign_test(better, worse)
        return {"count": len(nets), "better": better, "worse": worse, "p_value": chance}

    @property
    def verdict(self) -> str:
        a, b, count = self.a.letter, self.b.letter, self.rows
        if not count:
            return f"{a} and {b} have no scored row in common, so neither can be called better."
        if not self.better + self.worse:
            return f"{a} and {b} score the same on each of the {count:,} rows that they share."
        counts = (
            f"{b} does better than {a} on {self.better:,} and worse on {self.worse:,}"
            f" of the {count:,} rows that they share"
        )
        if self.p_value >= self.threshold:
            return f"The difference could be chance ({_chance(self.p_value)}): {counts}."
        documents, better, worse, p_value = self.by_document.values()
        is_b = self.better > self.worse
        ahead = f"{b if is_b else a} is ahead by more than chance ({_chance(self.p_value)})"
        if documents < FEWEST_DOCUMENTS:
            few = f"{documents} document{'s' * (documents > 1)}"
            return f"{ahead}: {counts}. They are about {few}, too few to speak for others."
        if p_value >= self.threshold or is_b != (better > worse):
            return (
                f"The difference could be chance in the choice of documents: {counts}, but better"
                f" on {better:,} and worse on {worse:,} of the {documents:,} documents."
            )
        return f"{ahead}: {counts}."

    def as_json(self) -> Record:
        return {
            **{"a": self.a.run.name, "b": self.b.run.name, "rows": self.rows},
            **{"better": self.better, "worse": self.worse, "p_value": self.p_value},
            "fields": {n: {"better": c[True], "worse": c[False]} for n, c in self.fields.items()},
            "documents": self.by_document,
            "changed": [second.row["id"] for _, second, _ in self.changed],
            "verdict": self.verdict,
        }


@dataclass
class Report:
    metric: str
    runs: list[Scored]
    comparisons: list[Comparison]
    groups: dict[str, dict[str, list[Mean]]]  # by column, then by value: one for each run

    def as_json(self) -> Record:
        runs = [self._run_json(place, each) for place, each in enumerate(self.runs)]
        return {"runs": runs, "comparisons": [each.as_json() for each in self.comparisons]}

    def _run_json(self, place: int, scored: Scored) -> Record:
        scores, overall = scored.scores, scored.scores.overall
        return {
            **{"file": scored.run.name, "rows": scores.rows, "accuracy": _share(overall)},
            "interval": _interval(overall),
            "fields": {name: _share(mean) for name, mean in scores.fields.items()},
            "field_intervals": {name: _interval(mean) for name, mean in scores.fields.items()},
            "by": {
                column: {value: _share(means[place]) for value, means in values.items()}
                for column, values in self.groups.items()
            },
            "batch": scores.report(),
        }


def compare(runs: Sequence[Run], metric: str | None = None, by: Sequence[str] = ()) -> Report:
    """With no `metric`, that of the first run which names one scores them all."""
    held = [[row | {"prompt": ""} for row in run.rows] for run in runs]
    named = (own(row, "metric") for rows in held for row in rows)
    metric = metric or next((name for name in named if name in [*METRICS]), DEFAULT_METRIC)
    scored = []
    for place, (run, rows) in enumerate(zip(runs, held, strict=True)):
        letter = chr(ord("A") + place % 26) + str(place // 26 or "")
        marked, scores = [Marked(row, marks(row, metric)) for row in rows], Scores(metric)
        for row in rows:
            scores.add(row)
        scored.append(Scored(run, letter, marked, scores))
    twos = list(combinations(scored, 2))  # and the more there are, the likelier a fluke among them
    comparisons = [Comparison(a, b, _CHANCE / len(twos)) for a, b in twos]
    return Report(metric, scored, comparisons, _groups(scored, by))


def _paired(a: Scored, b: Scored) -> list[tuple[Marked, Marked]]:
    """An id may be only a row's number, and a question or a folder may differ between runs."""

    def files(row: Record) -> tuple[str, ...]:
        return tuple(PureWindowsPath(name).name for name in row.get("files", ()))

    def asked(row: Record) -> Hashable:
        return row.get("question"), text_of(row.get("input_pages")), labels_of(row)

    keys: list[Callable[[Record], Hashable]] = [
        lambda row: (str(row["id"]), files(row), asked(row)),
        lambda row: (tuple(row.get("files", ())), asked(row)),
        lambda row: (files(row), asked(row)),
        lambda row: (str(row["id"]), files(row), row.get("question")),
        lambda row: (str(row["id"]), files(row), labels_of(row)),
    ]
    partners: dict[int, Marked] = {}
    for key in keys:
        taken = {*partners, *map(id, partners.values())}
        groups: defaultdict[Hashable, tuple[list[Marked], list[Marked]]]
        groups = defaultdict(lambda: ([], []))
        for side, run in enumerate((a, b)):
            for marked in (each for each in run.rows if id(each) not in taken):
                groups[key(marked.row)][side].append(marked)
        for firsts, seconds in groups.values():
            is_known = firsts and (firsts[0].row.get("question") or files(firsts[0].row))
            if key is keys[0] or (is_known and len(firsts) == len(seconds) == 1):
                partners |= zip(map(id, firsts), seconds, strict=False)
    return [(first, partners[id(first)]) for first in a.rows if id(first) in partners]


def _groups(runs: Sequence[Scored], by: Sequence[str]) -> dict[str, dict[str, list[Mean]]]:
    groups: dict[str, dict[str, list[Mean]]] = {}
    wanted = {column_key(name): name for name in by}
    for place, scored in enumerate(runs):
        for marked in (each for each in scored.rows if each.marks):
            row, cells = marked.row, others_of(marked.row)
            cells |= {"file": row.get("files"), **row.get("field_labels", {})} if by else {}
            for column, cell in cells.items():
                if by and column_key(column.removeprefix("input_")) not in wanted:
                    continue
                for value in (cell or [""]) if isinstance(cell, list) else [cell]:
                    values = groups.setdefault(column, {})
                    means = values.setdefault(text_of(value), [Mean() for _ in runs])
                    means[place].add(*marked.marks.values(), document=document_of(row))
    found = {column_key(column.removeprefix("input_")) for column in groups}
    if missing := [name for key, name in wanted.items() if key not in found]:
        raise InputError(f"No scored row has a column named {missing[0]}.")
    most = min(_MOST_GROUPS, max(each.scores.overall.rows for each in runs) - 1)
    return {
        column: dict(sorted(values.items(), key=lambda pair: -sum(m.rows for m in pair[1])))
        for column, values in groups.items()
        if by or 1 < len(values) <= most
    }


def _chance(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def _share(mean: Mean) -> float | None:
    return round(mean.total / mean.count, 4) if mean.count else None


def _interval(mean: Mean) -> list[float] | None:
    return [round(end / 100, 4) for end in mean.interval] if mean.count else None
