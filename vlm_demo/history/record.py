"""A piece of finished work, and its export as Markdown or as a web page."""

import base64
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Literal

from PIL import Image

from vlm_demo.core.messages import Attachment

# What would run, fetch, or pass for one of our own headings in a Markdown viewer.
_ACTIVE = re.compile(r"<|!\[|^ {0,3}(?:#|```|~~~|[=-]+\s*$)", re.MULTILINE)
_PUNCTUATION = re.compile(r"([\\`*_\[\]<>#])")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --page: #f8fafc; --card: #fff; --text: #0f172a;
  --faint: #5b677a; --line: #e2e8f0; --asked: #eef2ff; --accent: #4f46e5; }
@media screen and (prefers-color-scheme: dark) { :root { --page: #020617; --card: #0f172a;
  --text: #f1f5f9; --faint: #94a3b8; --line: #334155; --asked: #1e1b4b; --accent: #a5b4fc; } }
* { box-sizing: border-box; }
body { max-width: 60rem; margin: 0 auto; padding: 28px 16px; background: var(--page);
  color: var(--text); font: 16px/1.55 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.5rem; line-height: 1.25; letter-spacing: -0.02em; }
.heading { margin: 0 0 6px; color: var(--faint); font-size: 0.85rem; }
header p, figcaption, .remarks { color: var(--faint); font-size: 0.8rem; }
header p { margin: 4px 0 20px; }
section { min-width: 0; margin: 12px 0; padding: 12px 16px; border: 1px solid var(--line);
  border-radius: 12px; background: var(--card); }
section section:not(.turn > *) { padding: 0 0 0 12px; border-width: 0 0 0 2px; border-radius: 0; }
.turn { display: flex; flex-wrap: wrap; gap: 10px; margin: 26px 0; padding: 0; border: 0;
  background: none; }
.turn > * { flex: 1 1 18rem; margin: 0; }
.turn > .heading, .turn > .question { flex-basis: 100%; }
.question { border-color: transparent; background: var(--asked); }
.question > .text { font-weight: 550; white-space: pre-wrap; }
.text > * { margin: 0 0 0.6em; }
.text :is(h1, h2, h3, h4) { font-size: 1.08em; }
.remarks { margin: 8px 0 0; padding: 0; list-style: none; }
.pictures { display: flex; flex-wrap: wrap; gap: 10px; margin: 8px 0; }
figure { max-width: 100%; margin: 0; }
.text + figure img { max-width: min(100%, 40rem); }
img { display: block; max-width: 100%; max-height: 30rem; border: 1px solid var(--line);
  border-radius: 8px; }
a { color: var(--accent); }
pre { padding: 8px 10px; overflow: auto; border: 1px solid var(--line); border-radius: 8px; }
table { display: block; overflow-x: auto; border-collapse: collapse; overflow-wrap: normal; }
th, td { padding: 4px 10px; border: 1px solid var(--line); }
blockquote { padding-left: 10px; border-left: 3px solid var(--line); }
.marked { position: relative; white-space: pre-wrap; }
mark { border-bottom: 2px solid var(--accent); background: rgb(99 102 241 / 22%); color: inherit; }
.token-shade { border-radius: 3px; background: rgb(249 115 22 / calc(var(--doubt) * 0.7)); }
.token-shade:hover::after { content: attr(data-tip); position: absolute; top: 100%; left: 0;
  padding: 8px 10px; border: 1px solid var(--line); border-radius: 8px; background: var(--card);
  font: 0.8rem ui-monospace, monospace; white-space: pre; z-index: 1; }
.formula { font-family: ui-monospace, monospace; font-size: 0.9em; }
"""

Figure = tuple[str, Image.Image | None]  # without a picture, the caption says what is missing
Figures = Callable[[Attachment], Sequence[Figure]]


@dataclass(frozen=True)
class Section:
    heading: str
    text: str = ""  # a user's or a model's, exported unchanged
    remarks: tuple[str, ...] = ()
    children: tuple["Section", ...] = ()
    files: tuple[Attachment, ...] = ()
    role: Literal["", "turn", "question"] = ""  # a turn is a question and its answers
    html: str = ""  # escaped, and shown in place of `text` on a web page
    crops: Callable[[], Sequence[Figure]] = tuple  # follow the text, on a web page only

    def markdown_blocks(self, depth: int) -> Iterator[str]:
        yield f"{'#' * depth} {_literal(self.heading)}"
        if self.text:
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
            yield f"{fence}\n{self.text}\n{fence}" if _ACTIVE.search(self.text) else self.text
        if remarks := [*(f"File: {file.name}" for file in self.files), *self.remarks]:
            yield "\n".join(f"> - {_literal(remark)}" for remark in remarks)
        for child in self.children:
            yield from child.markdown_blocks(depth + 1)

    def as_html(self, depth: int, render: Callable[[str], str], figures: Figures) -> str:
        parts = [f'<h{depth} class="heading">{escape(self.heading)}</h{depth}>']
        if pictures := "".join(_figure(*each) for file in self.files for each in figures(file)):
            parts.append(f'<div class="pictures">{pictures}</div>')
        if self.text:
            show = escape if self.role == "question" else render
            parts.append(f'<div class="text" dir="auto">{self.html or show(self.text)}</div>')
        parts += [_figure(*each) for each in self.crops()]
        parts += [child.as_html(depth + 1, render, figures) for child in self.children]
        if remarks := "".join(f"<li>{escape(remark)}</li>" for remark in self.remarks):
            parts.append(f'<ul class="remarks">{remarks}</ul>')
        return f'<section class="{self.role}">{"".join(parts)}</section>'


@dataclass(frozen=True)
class Record:
    outline: Section
    data: dict[str, Any]  # the same, for JSON

    def as_markdown(self) -> str:
        return "\n\n".join(self.outline.markdown_blocks(1)) + "\n"

    def as_html(
        self, title: str, byline: str, render: Callable[[str], str], figures: Figures
    ) -> str:
        """One file that runs and fetches nothing. `render` makes a model's Markdown safe HTML."""
        sections = "\n".join(child.as_html(2, render, figures) for child in self.outline.children)
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
            '<meta http-equiv="x-dns-prefetch-control" content="off">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
            f"<body><header><h1>{escape(title)}</h1>"
            f"<p>{escape(self.outline.heading)} · {escape(byline)}</p></header>\n"
            f"<main>{sections}</main></body></html>\n"
        )


def data_url(image: Image.Image) -> str:
    data = io.BytesIO()
    image.save(data, "JPEG", quality=85, subsampling=0, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"


def _figure(caption: str, image: Image.Image | None) -> str:
    picture = f'<img src="{data_url(image)}" alt="{escape(caption)}">' if image else ""
    return f"<figure>{picture}<figcaption>{escape(caption)}</figcaption></figure>"


def _literal(text: str) -> str:
    return _PUNCTUATION.sub(r"\\\1", " ".join(text.split()))
