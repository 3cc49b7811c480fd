"""A batch run as HTML: its progress, its files, and a table whose rows open."""

from collections.abc import Sequence
from typing import Any

from vlm_demo.tasks.batch.finding import is_table
from vlm_demo.tasks.batch.runner import Result
from vlm_demo.tasks.batch.scores import (
    TITLES,
    describe_counts,
    describe_findings,
    is_reasoned,
    row_scores,
)
from vlm_demo.tasks.resumable import Record
from vlm_demo.ui.tabs.batch_session import WINDOW, BatchRun, BatchSession, Links
from vlm_demo.ui.widgets.controls import (
    action_button,
    action_form,
    actions_html,
    download_link,
    notes_html,
    notice_html,
    original_html,
    pager_html,
    progress_line,
)
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.tray import FileCard

_FILES_LISTED = 12
_PICTURES_SHOWN = 4
_CELL_CHARS = 140


def uploads_html(uploads: Sequence[FileCard]) -> str:
    cards = sorted(uploads, key=lambda card: (not is_table(card.name), not card.problem, card.name))
    if not cards:
        return (
            '<h2>Files</h2><p class="hint">A table is CSV, JSONL or JSON, with the columns image,'
            " question and, to get scores, answer.</p>"
        )
    items = "".join(map(_upload, cards[:_FILES_LISTED]))
    more = len(cards) - _FILES_LISTED
    rest = f'<p class="hint">and {more:,} more</p>' if more > 0 else ""
    return f'<h2>Files</h2><ul class="uploads">{items}</ul>{rest}'


def _upload(card: FileCard) -> str:
    remove = action_button("remove", card.id, "Remove", hint=f"Remove {card.name}")
    problem = f'<p class="problem">{plain(card.problem)}</p>' if card.problem else ""
    unlock = action_form("unlock", card.id, "Password", "Unlock", kind="password") * card.locked
    return f"<li><span>{plain(card.name)}</span>{remove}{problem}{unlock}</li>"


def progress_html(session: BatchSession) -> str:
    run = session.latest
    if run is None:
        tables = [name for name in session.uploads if is_table(name)]
        count = len(session.uploads) - len(tables)
        held = " and ".join([*tables, f"{count:,} file{'s' * (count != 1)}"])
        return f'<p class="hint">Ready to run: {plain(held)}</p>' if session.uploads else ""
    pace = run.pace
    if session.busy:
        doing = " · ".join(filter(None, [pace.time_left, run.status or "Starting"]))
        after = f'<p class="working">{plain(doing)}</p>'
    else:
        after = _downloads(session.links(run))
    earlier = "".join(
        f'<div class="progress-line"><p class="hint">Earlier: {plain(title)}</p>'
        f"{_downloads(links)}</div>"
        for title, links in session.earlier
    )
    setup = f"{plain(run.options.model)} · {run.options.mode}"
    done = f'<b>{pace.count} done</b> <span class="hint">{setup}</span>'
    line = progress_line(done, after, pace.done, pace.total, "Rows done")
    return line + notice_html(run.problem) + notes_html(run.notes) + earlier


def _downloads(links: Links) -> str:
    return actions_html([download_link(*link) for link in links])


def table_html(session: BatchSession, run: BatchRun) -> str:
    shown = list(enumerate(run.results))[run.first_shown : run.first_shown + WINDOW]
    if not shown:
        return ""
    columns = _columns(run)
    head = "".join(f'<th scope="col">{plain(title)}</th>' for _, title in columns)
    body = []
    for number, result in shown:
        row, is_open = result.row, number == run.opened
        cells = "".join(
            f'<td data-title="{plain(title)}">{_brief(row.get(key))}</td>' for key, title in columns
        )
        body.append(
            f'<tr class="result"><th scope="row"><button type="button" data-action="open"'
            f' data-id="row-{number}" data-value="{number}" aria-expanded="{str(is_open).lower()}">'
            f"{_brief(row['id'])}</button></th>{cells}<td>{_outcome(row, session.metric)}</td></tr>"
        )
        if is_open:
            detail = _detail(session, result)
            body.append(f'<tr class="opened"><td colspan="{len(columns) + 2}">{detail}</td></tr>')
    return (
        '<section class="pane results"><h3>Rows · choose one to open it</h3><div class="scroller">'
        f'<table><thead><tr><th scope="col">Row</th>{head}<th scope="col">Result</th></tr></thead>'
        f"<tbody>{''.join(body)}</tbody></table></div>{_pager(run)}</section>"
    )


def _columns(run: BatchRun) -> list[tuple[str, str]]:
    if run.options.fields:
        return [(name, name) for name in run.options.field_names]
    columns = [("question", "Question")] if run.has_table else []
    if run.options.mode == "reason":
        columns += [("direct_answer", "Direct"), ("predict", "Summary")]
    else:
        columns.append(("predict", "Answer"))
    has_labels = any(result.row["label"] for result in run.results)
    return columns + [("label", "Expected")] * has_labels


def _brief(value: object) -> str:
    text = "" if value is None else " ".join(str(value).split())
    return plain(text if len(text) <= _CELL_CHARS else f"{text[:_CELL_CHARS]}…")


def _outcome(row: Record, metric: str) -> str:
    scores = row_scores(row, metric)
    if row.get("error"):
        text, kind = "Failed", "bad"
    elif scores is None and is_reasoned(row):
        text, kind = ("Agree", "") if row["agree"] else ("Differ", "caution")
    elif scores is None:
        text, kind = "Done", ""
    elif scores[1] is not None and scores[0] != scores[1]:
        text, kind = ("Fixed", "good") if scores[0] > scores[1] else ("Broken", "bad")
    elif metric in ("match", "exact", "relaxed"):
        text, kind = ("Right", "good") if scores[0] else ("Wrong", "caution")
    else:
        text, kind = f"{100 * scores[0]:.0f}", ""
    return f'<span class="badge {kind}">{text}</span>'


def _detail(session: BatchSession, result: Result) -> str:
    row, pictures = result.row, []
    for name, file in list(result.attachments.items())[:_PICTURES_SHOWN]:
        if large := session.tray.large_page(file, 1):
            pictures.append(original_html(large, name))
    texts = {"Question": row["question"]}
    if is_reasoned(row):
        texts |= {"Direct answer": row["direct"], "Chain": row["chain"], "Summary": row["summary"]}
    else:
        texts["Answer"] = row["predict"]
    texts["Expected"] = "\n".join(row.get("labels") or [row["label"]])
    sections = "".join(
        f'<h4>{title}</h4><p class="as-written">{plain(text)}</p>'
        for title, text in texts.items()
        if text
    )
    about = notice_html(row.get("error", "")) + sections + notes_html(row.get("notes", []))
    shown = f"<div>{''.join(pictures)}</div>" if pictures else ""
    return f'<div class="row-detail">{shown}<div>{about}</div></div>'


def _pager(run: BatchRun) -> str:
    first, count = run.first_shown, len(run.results)
    if count <= WINDOW:
        return ""
    end = min(first + WINDOW, count)
    back = action_button("show", "earlier", "‹ Earlier", first - 1, enabled=first > 0)
    on = action_button("show", "later", "Later ›", end, enabled=end < count)
    return pager_html("Rows", back, f"{first + 1:,}–{end:,}", on)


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
