"""A run's scores, added up one row at a time."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.core.numbers import find_numbers
from vlm_demo.tasks.batch.metrics import METRICS, as_choice, score
from vlm_demo.tasks.resumable import Record

TITLES = {
    "match": "Match",
    "exact": "Exact match",
    "relaxed": "ChartQA relaxed",
    "anls": "ANLS",
    "bleu-4": "BLEU-4",
    "rouge-1": "ROUGE-1",
    "rouge-2": "ROUGE-2",
    "rouge-l": "ROUGE-L",
}
DEFAULT_METRIC = "match"
_OTHER_NAMES = {"chartqa": "relaxed", "bleu": "bleu-4", "bleu4": "bleu-4", "rouge": "rouge-l"}
_Z = 1.959964  # for 95%


def metric_named(name: str) -> str:
    metric = _OTHER_NAMES.get(name.lower(), name.lower())
    if metric not in METRICS:
        raise InputError(f"{name!r} is not a metric: use {', '.join(METRICS)}.")
    return metric


def is_reasoned(row: Record) -> bool:
    return "direct_answer" in row


def row_scores(row: Record, metric: str) -> tuple[float, float | None] | None:
    """Of the answer, and of the direct answer beside it. None for a row that is not scored."""
    if row.get("error") or not row["label"]:
        return None
    labels = [as_choice(label, row) for label in row.get("labels") or [row["label"]]]

    def scored(key: str) -> float:
        return score(metric, as_choice(row[key], row), labels, row.get("question", ""))

    return scored("predict"), scored("direct_answer") if is_reasoned(row) else None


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


@dataclass
class Mean:
    total: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1

    @property
    def percent(self) -> float | None:
        return round(100 * self.total / self.count, 2) if self.count else None

    @property
    def interval(self) -> list[float]:
        """Wilson's, at 95%. It errs on the wide side for scores between 0 and 1."""
        share, weight = min(1, self.total / self.count), _Z**2 / self.count
        spread = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
        ends = ((share + weight / 2 + sign * spread) / (1 + weight) for sign in (-1, 1))
        return [round(100 * abs(end), 2) for end in ends]


class Scores:
    """`metric` is the one by which direct answers and summaries are compared."""

    def __init__(self, metric: str = DEFAULT_METRIC) -> None:
        self.metric = metric
        self.rows = self.failed = self._fixed = self._broken = 0
        self._doubts: list[str] = []
        self._means: defaultdict[str, Mean] = defaultdict(Mean)

    def add(self, row: Record) -> None:
        self.rows += 1
        self.failed += bool(row.get("error"))
        for name in METRICS:
            if (scores := row_scores(row, name)) is not None:
                self._add_scores(row, name, *scores)
        if is_reasoned(row):
            self._means["agreement"].add(bool(row["agree"]))
            self._means["direct_s"].add(row["direct_s"])
            self._means["extra_s"].add(row["extra_s"])

    def _add_scores(self, row: Record, name: str, final: float, direct: float | None) -> None:
        self._means[name].add(final)
        if name == self.metric == "match" and not final and (doubt := _doubt(row)):
            self._doubts.append(doubt)
        if direct is None:
            return
        self._means[f"direct {name}"].add(direct)
        if name == self.metric:
            self._fixed += final > direct
            self._broken += final < direct
            group = "agree" if row["agree"] else "differ"
            self._means[f"{group} direct"].add(direct)
            self._means[f"{group} summary"].add(final)

    def report(self) -> dict[str, Any]:
        """Scores are percentages, over the rows that have a label and did not fail."""
        means, scored = self._means, self._means[self.metric].count
        report: dict[str, Any] = {"metric": self.metric}
        report |= {"rows": self.rows, "failed": self.failed, "scored": scored}
        report["scores"] = {name: means[name].percent for name in METRICS if scored}
        if scored and self.failed:
            report["failed_as_wrong"] = Mean(means[self.metric].total, scored + self.failed).percent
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


def sign_test(fixed: int, broken: int) -> float:
    """The chance of a split this uneven if reasoning made no difference (McNemar's, exact)."""
    count = fixed + broken
    whole = math.lgamma(count + 1) - count * math.log(2)
    tail = (
        math.exp(whole - math.lgamma(k + 1) - math.lgamma(count - k + 1))
        for k in range(min(fixed, broken) + 1)
    )
    return min(1.0, 2 * sum(tail))


def describe_counts(report: dict[str, Any]) -> str:
    rows, failed, scored = report["rows"], report["failed"], report["scored"]
    parts = [f"{rows:,} row{'s' * (rows != 1)}"]
    parts += [f"{scored:,} scored"] if scored else []
    parts += [f"{failed:,} failed" + " and not scored" * bool(scored)] if failed else []
    return ", ".join(parts)


def describe_findings(report: dict[str, Any]) -> list[str]:
    """What the scores hide, what reasoning changed and what it cost, a line each."""
    lines = []
    if "failed_as_wrong" in report:
        lines.append(
            f"With failed rows counted as wrong, {TITLES[report['metric']]}"
            f" is {report['failed_as_wrong']:.1f}."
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
