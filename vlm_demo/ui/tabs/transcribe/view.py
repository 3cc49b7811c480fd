"""Transcribed pages as HTML: the progress, the downloads, and a few pages beside their text."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from html import unescape
from itertools import count
from pathlib import PurePath

import nh3

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Attachment
from vlm_demo.tasks.stored.transcriptions import wanted
from vlm_demo.tasks.transcribe.result import PageResult, as_dolma, as_markdown
from vlm_demo.ui.saved_work import NOT_OPEN
from vlm_demo.ui.tabs.transcribe.session import WINDOW, TranscribeSession, Transcript
from vlm_demo.ui.widgets.controls import (
    action_button,
    action_form,
    actions_html,
    copy_button,
    notes_html,
    notice_html,
    original_html,
    pager_html,
    progress_line,
    thumbnail_html,
)
from vlm_demo.ui.widgets.files_view import describe_file
from vlm_demo.ui.widgets.markdown import plain, render_markdown
from vlm_demo.ui.widgets.tray import Tray

_TABLE_START = re.compile(
    r"(?:```\w*\s*)?(<table\b[^<>]*>)(?=\s*<(?:t[rhd]|thead|tbody|caption|col))", re.IGNORECASE
)
_TABLE_TAG = re.compile(r"<(/?)table\b[^<>]*>", re.IGNORECASE)
_SPANS = {"colspan", "rowspan"}
_CLEANER = nh3.Cleaner(
    tags={"table", "caption", "thead", "tbody", "tfoot", "tr", "th", "td", "p", "ul", "ol", "li"}
    | {"br", "b", "strong", "i", "em", "u", "sub", "sup"},
    attributes={"*": set(), "th": _SPANS, "td": _SPANS},
    attribute_filter=lambda tag, name, value: value if re.fullmatch(r"\d{1,3}", value) else None,
)
# Markdown has no other way to write these, so transcribers use them outside HTML tables too.
_BREAK = re.compile(r"&lt;br ?/?&gt;")
_INLINE_PAIR = re.compile(r"&lt;(sup|sub|u)&gt;((?:[^<>]|</?(?:em|strong)>){0,500}?)&lt;/\1&gt;")
_CODE = re.compile(r"(<code.*?</code>)")


def progress_html(session: TranscribeSession) -> str:
    transcripts, job = session.transcripts(), session.job
    if job is None:
        return _waiting(session)
    notes = [note for each in transcripts for note in job.notes.get(each.file.digest, ())]
    if any(card.locked for card in session.tray.cards):
        notes.append("A locked file's pages are shown once you enter its password under Files.")
    problems = notice_html(job.problem) + notes_html(notes)
    if not (job.running or any(each.pages for each in transcripts)):
        return _waiting(session) + problems
    left = sum(each.left for each in transcripts)
    total = max(1, sum(len(wanted(each.file)) for each in transcripts))
    done = f"{total - left:,} of {total:,} page{'s' * (total > 1)} done"
    if job.running:
        doing = " · ".join(filter(None, [job.pace.time_left, job.status]))
        after = f'<p class="working">{plain(doing)}</p>'
    else:
        stems = list(_by_stem(transcripts))
        labels = {n: f"{stem}.md" if len(stems) > 1 else "Markdown" for n, stem in enumerate(stems)}
        forms = [*labels.items(), ("dolma", "Dolma JSONL")]
        after = actions_html(
            [action_button("download", w, f"Download {name}") for w, name in forms]
        )
    return progress_line(f"<b>{done}</b>", after, total - left, total, "Pages done") + problems


def _waiting(session: TranscribeSession) -> str:
    """On a phone the Files panel is out of sight."""
    files = ", ".join(
        f"{card.name} ({describe_file(card.attachment) if card.attachment else 'locked'})"
        for card in session.tray.sent
    )
    return files and f'<p class="hint">To transcribe: {plain(files)}</p>'


def download(session: TranscribeSession, what: str, page_markers: bool) -> tuple[str, str]:
    """The name and text of one file's Markdown, by its place, or else of Dolma's JSONL."""
    if not (done := _by_stem(session.transcripts())):
        raise InputError(NOT_OPEN)
    for number, (stem, each) in enumerate(done.items()):
        if what == str(number):
            return f"{stem}.md", as_markdown(each.pages, page_markers)
    dolma = "".join(as_dolma(each.file.name, each.pages) for each in done.values())
    return f"{next(iter(done)) if len(done) == 1 else 'transcripts'}.jsonl", dolma


def _by_stem(transcripts: Sequence[Transcript]) -> dict[str, Transcript]:
    """Files that share a stem keep their endings, and those that share a name get numbers."""
    done = [(PurePath(each.file.name), each) for each in transcripts if each.pages]
    sharing = Counter(path.stem.casefold() for path, _ in done)
    stems: dict[str, Transcript] = {}
    for path, transcript in done:
        own = path.stem if sharing[path.stem.casefold()] == 1 else path.name
        choices = (own if number == 1 else f"{own}-{number}" for number in count(1))
        taken = {stem.casefold() for stem in stems}  # as some file systems have no case
        stems[next(each for each in choices if each.casefold() not in taken)] = transcript
    return stems


def pages_html(session: TranscribeSession) -> str:
    rows = session.rows()
    if session.first_shown >= len(rows):
        session.show_row(len(rows) - 1)
    first = session.first_shown
    blocks = [_page(session.tray, *row) for row in rows[first : first + WINDOW]]
    if len(rows) > WINDOW:
        jump = action_form("jump", "", "Page number", "Go")
        pager = _pager(first, len(rows))
        blocks = [pager, f'<div class="jump">{jump}</div>', *blocks, pager]
    return "\n\n".join(blocks)


def _pager(first: int, total: int) -> str:
    """It names no total, so that pages finishing out of view redraw nothing under the reader."""
    end = min(first + WINDOW, total)
    back = action_button("show", "", "‹ Earlier", first - 1, enabled=first > 0)
    on = action_button("show", "", "Later ›", end, enabled=end < total)
    last = action_button("last", "", "Last »", enabled=end < total)
    return pager_html("Transcribed pages", back, f"{first + 1:,}–{end:,}", on, last)


def _page(tray: Tray, file: Attachment, result: PageResult) -> str:
    title = f"{file.name}, page {result.page}" if file.page_count > 1 else file.name
    large = tray.large_page(file, result.page, result.rotation)
    picture = original_html(large, title) if large else thumbnail_html(None)
    text = notice_html(result.error or "") + notes_html(result.notes)
    if result.markdown:
        text += (
            f'<div class="answer-text">{transcript_html(result.markdown)}</div>'
            '<details class="seen"><summary>Markdown source</summary>'
            f"<pre>{plain(result.markdown)}</pre></details>"
        )
    return (
        f'<section class="pane transcript"><header><h3>{plain(title)}</h3>{_marks(result)}'
        f"{actions_html(copy_button(result.markdown))}</header>"
        f"{picture}<div>{text}</div></section>"
    )


def _marks(result: PageResult) -> str:
    marks = {
        f"Made by {result.method.replace('+', ' and ')}": (
            "",
            not (result.error or result.blank or result.no_text),
        ),
        "Blank page": ("", result.blank),
        "No text found": (" caution", result.no_text),
        f"Turned {result.rotation}°": ("", bool(result.rotation)),
        "Fallback: the model failed": (" caution", result.fallback),
        "Cut short": (" caution", result.cut_short),
    }
    return "".join(
        f'<span class="badge{kind}">{text}</span>' for text, (kind, holds) in marks.items() if holds
    )


@lru_cache(maxsize=64)
def transcript_html(markdown: str) -> str:
    """Safe HTML. Unlike an answer, a page may hold HTML tables."""
    html, position = "", 0
    while start := _TABLE_START.search(markdown, position):
        end = _end_of_table(markdown, start.start(1))
        html += _prose(markdown[position : start.start()]) + _table(markdown[start.start(1) : end])
        fence = start.start() < start.start(1) and re.match(r"\s*```", markdown[end:])
        position = end + (fence.end() if fence else 0)
    return html + _prose(markdown[position:])


def _end_of_table(text: str, start: int) -> int:
    depth = 0
    for tag in _TABLE_TAG.finditer(text, start):
        depth += -1 if tag[1] else 1
        if not depth:
            return tag.end()
    return len(text)  # cut short; the cleaner closes it


def _prose(markdown: str) -> str:
    pieces = _CODE.split(render_markdown(markdown.strip()))
    pieces[::2] = [_INLINE_PAIR.sub(r"<\1>\2</\1>", _BREAK.sub("<br>", p)) for p in pieces[::2]]
    return "".join(pieces)


def _table(html: str) -> str:
    pieces = re.split(r"(<[^>]*>)", _CLEANER.clean(html))
    pieces[::2] = [_cell_text(unescape(piece)) for piece in pieces[::2]]
    return "".join(pieces)


def _cell_text(text: str) -> str:
    text = re.sub(r"\s+", " ", text)
    if re.search(r"\$|\\[(\[]", text):
        rendered = render_markdown(text.strip())
        if 'class="formula"' in rendered:
            return f" {rendered.removeprefix('<p>').removesuffix('</p>')} "
    return plain(text)
