"""A run's scores, added up one row at a time."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from statistics import median
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.core.numbers import find_numbers
from vlm_demo.media.page_ranges import parse_pages
from vlm_demo.tasks.batch.cells import column_key, pages_of
from vlm_demo.tasks.batch.chance import Mean, sign_test
from vlm_demo.tasks.batch.lines import details_of, others_of, own, row_scores
from vlm_demo.tasks.batch.metrics import DEFAULT_METRIC, METRICS, score
from vlm_demo.tasks.resumable import Record

TITLES = {
    "match": "Match",
    "exact": "Exact match",
    "contains": "Holds the label",
    "relaxed": "ChartQA relaxed",
    "anls": "ANLS",
    "bleu-4": "BLEU-4",
    "rouge-1": "ROUGE-1",
    "rouge-2": "ROUGE-2",
    "rouge-l": "ROUGE-L",
}
_OTHER_NAMES = {"chartqa": "relaxed", "bleu": "bleu-4", "bleu4": "bleu-4", "rouge": "rouge-l"}
_LABELLED_PAGES = re.compile(r"(?:evidence|answer|label|labell?ed|gold|expected)pages?")
_MOST_PAGES = 100_000
_TOKENS = ("prompt_tokens", "completion_tokens")


def metric_named(name: str) -> str:
    metric = _OTHER_NAMES.get(name.lower(), name.lower())
    if metric not in METRICS:
        raise InputError(f"{name!r} is not a metric: use {', '.join(METRICS)}.")
    return metric


def document_of(row: Record) -> Hashable:
    """A row without files is a case of its own."""
    return tuple(row.get("files", ())) or (row.get("id"), row.get("question"))


def marks(row: Record, metric: str) -> dict[str, float]:
    """From 0 to 1, for each labelled field. That of a plain question goes under the empty name."""
    if scores := row_scores(row, metric):
        return {"": scores[0]}
    return {name: value / 100 for name, value in row.get("field_scores", {}).items()}


def labelled_pages(columns: Mapping[str, Any]) -> set[int]:
    """Those that hold the answer, according to the user's own columns."""
    cells = (v for name, v in columns.items() if _LABELLED_PAGES.fullmatch(column_key(name)))
    with suppress(InputError):
        return {*parse_pages(pages_of(next(cells, None), [""]).get("", ""), _MOST_PAGES, "")}
    return set()


def _doubt(row: Record) -> str:
    """For a wrong answer that another reading of its label would make right: 1250 for 1.250."""
    for label in row.get("labels") or [row["label"]]:
        for number in find_numbers(label)[:1]:
            for other in number.values[1:]:
                respelled = label.replace(number.written, f"{other.normalize():f}")
                if score("match", row["predict"], [respelled], row.get("question", "")):
                    read = f"{number.value.normalize():f}, not {other.normalize():f}"
                    return f"row {row['id']}'s was read as {read}"
    return ""


class Scores:
    """`metric` is the one by which direct answers and summaries are compared."""

    def __init__(self, metric: str = DEFAULT_METRIC) -> None:
        self.metric = metric
        self.rows = self.failed = self._fixed = self._broken = 0
        self._doubts: list[str] = []
        self._means: defaultdict[str, Mean] = defaultdict(Mean)
        self.overall, self.fields = Mean(), defaultdict[str, Mean](Mean)
        self._lost = 0  # the values of failed rows
        self._seconds: list[float] = []

    def add(self, row: Record) -> None:
        self.rows += 1
        if row.get("error"):
            self.failed += 1
            self._lost += len(row.get("field_labels") or ()) or 1
            return
        self._add_marks(row)
        self._add_costs(row)
        for name in METRICS:
            if (scores := row_scores(row, name)) is not None:
                self._add_scores(row, name, *scores)
        if "direct_answer" in row:
            self._means["agreement"].add(bool(row["agree"]))
            self._means["direct_s"].add(row["direct_s"])
            self._means["extra_s"].add(row["extra_s"])

    def _add_marks(self, row: Record) -> None:
        found, details = marks(row, self.metric), details_of(row)
        self.overall.add(*found.values(), document=document_of(row))
        for name, mark in found.items():
            if name:
                self.fields[name].add(mark, document=document_of(row))
            if (confidence := details.get(name, row).get("confidence")) in ("high", "low"):
                self._means[confidence].add(mark)

    def _add_costs(self, row: Record) -> None:
        if isinstance(seconds := own(row, "seconds"), int | float):
            self._seconds.append(seconds)
        if isinstance(usage := own(row, "usage"), dict):
            for kind in _TOKENS:
                self._means[kind].add(usage.get(kind) or 0)
        if (wanted := labelled_pages(others_of(row))) and (found := own(row, "found_pages")):
            for top in (1, 3):
                self._means[f"top_{top}"].add(not wanted.isdisjoint(found[:top]))

    def _add_scores(self, row: Record, name: str, final: float, direct: float | None) -> None:
        document = document_of(row) if name == self.metric else None  # the rest get no interval
        self._means[name].add(final, document=document)
        if name == self.metric == "match" and not final and (doubt := _doubt(row)):
            self._doubts.append(doubt)
        if direct is None:
            return
        self._means[f"direct {name}"].add(direct, document=document)
        if name == self.metric:
            self._fixed += final > direct
            self._broken += final < direct
            group = "agree" if row["agree"] else "differ"
            self._means[f"{group} direct"].add(direct)
            self._means[f"{group} summary"].add(final)

    def report(self) -> dict[str, Any]:
        """Scores are percentages, over the rows that have a label and did not fail."""
        means, overall, scored = self._means, self.overall, self.overall.rows
        report: dict[str, Any] = {"metric": self.metric}
        report |= {"rows": self.rows, "failed": self.failed, "scored": scored}
        report["scores"] = {name: means[name].percent for name in METRICS if means[name].count}
        if scored:
            report |= {"score": overall.percent, "interval": overall.interval}
            report["fields"] = {name: mean.percent for name, mean in self.fields.items()}
        if scored and self.failed:
            report["failed_as_wrong"] = Mean(overall.total, overall.count + self._lost).percent
        report |= self._measures()
        if self._doubts:
            report["ambiguous_labels"] = {"rows": len(self._doubts), "first": self._doubts[0]}
        if count := means["agreement"].count:
            report["reasoning"] = {
                "agreed": round(means["agreement"].total),
                "direct_s": round(means["direct_s"].total / count, 2),
                "extra_s": round(means["extra_s"].total / count, 2),
                **(self._comparison() if scored else {}),
            }
        return report

    def _measures(self) -> dict[str, Any]:
        means, overall, found = self._means, self.overall, dict[str, Any]()
        for level in (each for each in ("high", "low") if means[each].count):
            found.setdefault("confidence", {})[level] = {
                "count": means[level].count,
                "score": means[level].percent,
                "coverage": Mean(means[level].count, overall.count).percent,
                "share_of_right": round(100 * means[level].total / (overall.total or 1), 2),
            }
        if rows := means["top_1"].count:
            found["search"] = {"rows": rows, **{k: means[k].percent for k in ("top_1", "top_3")}}
        if self._seconds:
            found["median_s"] = round(median(self._seconds), 2)
        if count := means[_TOKENS[0]].count:
            found["tokens"] = {kind: round(means[kind].total / count) for kind in _TOKENS}
        return found

    def _comparison(self) -> dict[str, Any]:
        means = self._means
        sides = {"direct": means[f"direct {self.metric}"], "summary": means[self.metric]}
        return {
            "metric": self.metric,
            **{side: {"score": m.percent, "interval": m.interval} for side, m in sides.items()},
            "fixed": self._fixed,
            "broken": self._broken,
            "p_value": round(sign_test(self._fixed, self._broken), 4),
            **{
                group: {
                    "rows": means[f"{group} direct"].count,
                    **{side: means[f"{group} {side}"].percent for side in sides},
                }
                for group in ("agree", "differ")
            },
            "direct_scores": {name: means[f"direct {name}"].percent for name in METRICS},
        }


def describe_counts(report: dict[str, Any]) -> str:
    rows, failed, scored = report["rows"], report["failed"], report["scored"]
    parts = [f"{rows:,} row{'s' * (rows != 1)}"]
    parts += [f"{scored:,} scored"] if scored else []
    parts += [f"{failed:,} failed" + " and not scored" * bool(scored)] if failed else []
    return ", ".join(parts)


def describe_costs(report: dict[str, Any]) -> str:
    if "median_s" not in report or "tokens" not in report:
        return ""
    return (
        f"A row took a median of {report['median_s']:.1f} s, and on average"
        " {:,} tokens of prompt and {:,} of answer.".format(*report["tokens"].values())
    )


def describe_findings(report: dict[str, Any]) -> list[str]:
    """What the scores hide, what reasoning changed and what it cost, a line each."""
    lines = []
    if "failed_as_wrong" in report:
        title = "the score" if report["fields"] else TITLES[report["metric"]]
        lines.append(
            f"With failed rows counted as wrong, {title} is {report['failed_as_wrong']:.1f}."
        )
    for level, group in report.get("confidence", {}).items():
        lines.append(
            f"With {level} confidence, {group['score']:.1f}% of {group['count']:,} are right: they"
            f" are {group['coverage']:.1f}% of all, and hold {group['share_of_right']:.1f}% of the"
            " right ones."
        )
    if search := report.get("search"):
        lines.append(
            f"Search put a labelled page first in {search['top_1']:.1f}% of {search['rows']:,}"
            f" rows, and in the top 3 in {search['top_3']:.1f}%."
        )
    if doubts := report.get("ambiguous_labels"):
        lines.append(
            f"An ambiguous label makes {doubts['rows']:,} of the answers wrong: {doubts['first']}."
            " If that is not meant, write such labels without a thousands mark or a third decimal."
        )
    if not (found := report.get("reasoning")):
        return lines
    if "fixed" in found:
        verdict = "beyond chance" if found["p_value"] < 0.05 else "within chance"
        chance = "p < 0.01" if found["p_value"] < 0.01 else f"p = {found['p_value']:.2f}"
        change = f": a difference {verdict} ({chance})" * (found["fixed"] != found["broken"])
        lines.append(f"Reasoning fixed {found['fixed']:,} and broke {found['broken']:,}{change}.")
    answered = report["rows"] - report["failed"]
    return [
        *lines,
        f"The two answers agree on {found['agreed']:,} of {answered:,}.",
        f"Reasoning took an extra {found['extra_s']:.1f} s a row,"
        f" after {found['direct_s']:.1f} s for the direct answer.",
    ]
