"""A run's scores, and the chart that sets direct answers beside summaries."""

from typing import Any

from vlm_demo.tasks.batch.scores import TITLES, describe_counts, describe_findings
from vlm_demo.ui.widgets.markdown import plain


def scores_html(report: dict[str, Any]) -> str:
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
        f'<section class="pane scores"><h3>{title} · {describe_counts(report)}</h3>'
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
