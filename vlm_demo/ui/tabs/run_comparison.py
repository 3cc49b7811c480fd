"""The scores of the run on view, and its comparison with another run of its dataset."""

import math
from typing import Any

from vlm_demo.tasks.batch.lines import others_of
from vlm_demo.tasks.batch.scores import TITLES
from vlm_demo.tasks.report.comparison import Report, Run, compare
from vlm_demo.tasks.report.crops import cropper
from vlm_demo.tasks.report.html import fragment
from vlm_demo.tasks.stored.runs import StoredRun
from vlm_demo.ui.tabs.batch_session import BatchSession
from vlm_demo.ui.tabs.review import Review
from vlm_demo.ui.widgets.controls import action_button
from vlm_demo.ui.widgets.pane import options_html

_NO_LABELS = "For an accuracy, check some values under Review, or add a table of labels."
_ONE_RUN = "To compare, choose another model, instruction, detail or mode, and press Run again."


def setup_of(run: StoredRun) -> str:
    own = run.options
    detail = own.chat.detail and f"{own.chat.detail} detail"
    instruction = own.instruction and f"“{own.instruction[:60]}”"
    return " · ".join(
        filter(None, [own.model, detail, own.mode.replace("direct", ""), instruction])
    )


class RunComparison:
    def __init__(self, session: BatchSession, review: Review) -> None:
        self._session, self._review = session, review
        self._runs = {run.id: run for run in session.runs()[::-1]} | {review.run.id: review.run}
        self._names = {key: f"Run {number}" for number, key in enumerate(self._runs, 1)}
        self._others = [key for key in self._runs if key != review.run.id]
        offered, chosen = ["", *self._others], review.choices.get("against")
        self._against = chosen if chosen in offered else offered[-1]
        scored = [cells[0].row for cells in review.rows if any(c.is_scored for c in cells)]
        self._columns = {name: name for row in scored for name in others_of(row)}
        self._by = self._columns.get(review.choices.get("by", ""), "")

    def report(self) -> Report:
        """The older run comes first, whichever of the two is on view."""
        metric, files, runs = self._session.metric, self._session.runtime.files, []
        for key, run in self._runs.items():
            if key in (self._against, self._review.run.id):
                rows, crop = run.scored_rows(metric), cropper(files, run.locate)
                runs.append(Run(self._names[key], rows, setup_of(run), crop))
        return compare(runs, metric, [self._by] if self._by else [])

    def html(self) -> str:
        """While a run goes on, it is drawn again for each tenth that the run grows."""
        review, count = self._review, len(self._review.rows)
        grown = int(math.log(count, 1.1)) if review.run.running else count
        others = [(key, self._runs[key].revision) for key in self._others]
        chosen = self._session.metric, self._against, self._by
        basis = grown, review.run.revision, review.version, chosen, others
        if review.comparison[0] != basis:
            review.comparison = basis, self._draw()
        return review.comparison[1]

    def _draw(self) -> str:
        report, controls = self.report(), ""
        if others := {
            key: f"{self._names[key]}: {setup_of(self._runs[key])}" for key in self._others
        }:
            controls += _select("against", "Compare with", others | {"": "Nothing"}, self._against)
        if self._columns:
            columns = {"": "Each column with groups"} | self._columns
            controls += _select("by", "Scores by", columns, self._by)
        if not self._review.run.options.fields:
            controls += _select("metric", "Metric", TITLES, report.metric)
        controls += action_button("download", "report", "Download the report")
        name = self._names[self._review.run.id]
        scores = next(each.scores for each in report.runs if each.run.name == name).report()
        advice = " ".join([_NO_LABELS] * (not scores["scored"]) + [_ONE_RUN] * (not others))
        advice = advice and f'<p class="remark">{advice}</p>'
        return (
            f'<div class="choices">{controls}</div>{advice}{fragment(report)}{_tiles(name, scores)}'
        )


def _select(name: str, label: str, options: dict[str, str], chosen: str) -> str:
    return f'<label>{label}<select name="{name}">{options_html(options, chosen)}</select></label>'


def _tiles(run: str, report: dict[str, Any]) -> str:
    """A run of questions by every metric, and in reason mode against its direct answers."""
    metric, compared = report["metric"], report.get("reasoning", {})
    direct = compared.get("direct_scores", {})
    tiles = "".join(
        f'<div class="score{" lead" * (name == metric)}"><dt>{TITLES[name]}</dt><dd>{value:.1f}'
        + (f"<small>direct {direct[name]:.1f}</small>" if direct else "")
        + "</dd></div>"
        for name, value in report["scores"].items()
    )
    chart = _chart(compared, metric, report["scored"]) if direct else ""
    return (
        tiles and f'<div class="scores"><h3>{run} by each metric</h3><dl>{tiles}</dl>{chart}</div>'
    )


def _chart(compared: dict[str, Any], metric: str, scored: int) -> str:
    sides = ("direct", "summary")
    groups = [_group("All rows", scored, [_bar(side, **compared[side]) for side in sides])]
    groups += [
        _group(f"Where they {name}", group["rows"], [_bar(side, group[side]) for side in sides])
        for name in ("agree", "differ")
        if (group := compared[name])["rows"]
    ]
    return (
        f'<figure class="chart">{"".join(groups)}<figcaption class="hint">'
        f"{TITLES[metric]}, from 0 to 100. A thin line spans the 95% interval."
        "</figcaption></figure>"
    )


def _group(title: str, rows: int, bars: list[str]) -> str:
    return f'<div class="bars"><p><b>{title}</b> ({rows:,})</p>{"".join(bars)}</div>'


def _bar(side: str, score: float, interval: list[float] | None = None) -> str:
    whisker = span = ""
    if interval:
        low, high = interval
        whisker = f'<i class="whisker" style="left:{low}%;width:{high - low:.2f}%"></i>'
        span = f" <small>({low:.0f}–{high:.0f})</small>"
    return (
        f'<span>{side.title()}</span><span class="track" aria-hidden="true">'
        f'<i class="bar of-{side}" style="width:{score}%"></i>{whisker}</span>'
        f"<span>{score:.1f}{span}</span>"
    )
