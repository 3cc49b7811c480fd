"""A transcribed page as safe HTML. Unlike an answer, it may hold HTML tables."""

import re
from functools import lru_cache
from html import unescape

import nh3

from vlm_demo.ui.widgets.markdown import plain, render_markdown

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


@lru_cache(maxsize=64)
def transcript_html(markdown: str) -> str:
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
