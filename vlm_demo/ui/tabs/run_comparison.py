"""The scores of the run on view, and its comparison with another run of its dataset."""

import math
from typing import Any

from vlm_demo.tasks.batch.lines import others_of
from vlm_demo.tasks.batch.scores import TITLES, Scores, describe_counts, describe_findings
from vlm_demo.tasks.report.comparison import Report, Run, compare
from vlm_demo.tasks.report.crops import cropper
from vlm_demo.tasks.report.html import fragment
from vlm_demo.tasks.stored.runs import StoredRun
from vlm_demo.ui.tabs.batch_session import BatchSession
from vlm_demo.ui.tabs.review import Review
from vlm_demo.ui.widgets.controls import action_button
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.pane import options_html

_NO_LABELS = (
    "Nothing has a label yet, so there is no accuracy to show. Check some values under Review, or"
    " add a table of labels."
)
_ONE_RUN = "To compare, choose another model, instruction, detail or mode, and press Run again."


def setup_of(run: StoredRun) -> str:
    options = run.options
    parts = [options.model, f"{options.chat.detail} detail" * bool(options.chat.detail)]
    parts += [
        "reason" * (options.mode == "reason"),
        options.instruction and f"“{options.instruction[:60]}”",
    ]
    return " · ".join(filter(None, parts))


def report_of(session: BatchSession, review: Review) -> Report:
    runs = _numbered(session)
    ids = [_against(review, runs), review.run.id]
    compared = [
        Run(
            name,
            run.scored_rows(session.metric),
            setup_of(run),
            cropper(session.runtime.files, run.locate),
        )
        for name, run in (runs[each] for each in ids if each in runs)
    ]
    return compare(compared, session.metric, list(filter(None, [review.choices.get("by")])))


def comparison_html(session: BatchSession, review: Review) -> str:
    """While a run goes on, it is drawn again for each tenth that the run grows."""
    runs, count = _numbered(session), len(review.rows)
    grown = int(math.log(count, 1.1)) if review.run.running else count
    other = runs.get(_against(review, runs))
    basis = [
        grown,
        review.run.revision,
        review.version,
        session.metric,
        {**review.choices},
        [*runs],
    ]
    basis.append(other and other[1].changes)
    if review.comparison[0] != basis:
        review.comparison = basis, _draw(session, review, runs)
    return review.comparison[1]


def _numbered(session: BatchSession) -> dict[str, tuple[str, StoredRun]]:
    """The dataset's runs and their names by id, the oldest first."""
    return {run.id: (f"Run {n}", run) for n, run in enumerate(session.runs()[::-1], 1)}


def _against(review: Review, runs: dict[str, Any]) -> str:
    """The id of the run to compare with: the newest other one, unless another was chosen."""
    others = [each for each in runs if each != review.run.id]
    chosen = review.choices.get("against")
    return chosen if chosen is not None and chosen in ("", *others) else ["", *others][-1]


def _draw(session: BatchSession, review: Review, runs: dict[str, tuple[str, StoredRun]]) -> str:
    rows, scores, controls = [cells[0].row for cells in review.rows], Scores(session.metric), ""
    others = {
        key: f"{name}: {setup_of(run)}"
        for key, (name, run) in runs.items()
        if run is not review.run
    }
    if others:
        controls += _select(
            "against", "Compare with", others | {"": "Nothing"}, _against(review, runs)
        )
    if columns := {name: name for row in rows for name in others_of(row)}:
        columns = {"": "Each column with groups"} | columns
        controls += _select("by", "Scores by", columns, review.choices.get("by", ""))
    if not review.run.options.fields:
        controls += _select("metric", "Metric", TITLES, session.metric)
        for row in rows:
            scores.add(row)
    advice = [_NO_LABELS] * (not any(cell.is_checked for row in review.rows for cell in row))
    advice += [_ONE_RUN] * (not others)
    return (
        f'<div class="choices">{controls}{action_button("download", "report", "Download the report")}</div>'
        + "".join(f'<p class="remark">{each}</p>' for each in advice)
        + fragment(report_of(session, review))
        + _scores_html(scores.report())
    )


def _select(name: str, label: str, options: dict[str, str], chosen: str) -> str:
    return f'<label>{label}<select name="{name}">{options_html(options, chosen)}</select></label>'


def _scores_html(report: dict[str, Any]) -> str:
    metric, compared = report["metric"], report.get("reasoning", {})
    if not (report["scores"] or compared):
        return ""
    direct = compared.get("direct_scores", {})
    tiles = "".join(
        f'<div class="score{" lead" * (name == metric)}"><dt>{TITLES[name]}</dt><dd>{value:.1f}'
        + (f"<small>direct {direct[name]:.1f}</small>" if direct else "")
        + "</dd></div>"
        for name, value in report["scores"].items()
    )
    findings = "".join(f"<li>{plain(line)}</li>" for line in describe_findings(report))
    title = "Scores after reasoning" if direct else "Scores"
    return (
        f'<section class="scores"><h3>{title} · {describe_counts(report)}</h3>'
        f"<dl>{tiles}</dl>{_chart(compared, metric, report['scored']) if direct else ''}"
        + (findings and f'<ul class="findings">{findings}</ul>')
        + "</section>"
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
