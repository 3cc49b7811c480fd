"""A model's Markdown as safe HTML: formulas render, but no HTML runs and no image is fetched."""

import re
from collections.abc import Sequence
from functools import lru_cache
from html import escape

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# The browser typesets only what lies between these private-use marks, so it never sees a
# dollar sign as a delimiter.
_INLINE, _DISPLAY = "\ue000\ue001", "\ue002\ue003"
LATEX_DELIMITERS = [
    {"left": _INLINE[0], "right": _INLINE[1], "display": False},
    {"left": _DISPLAY[0], "right": _DISPLAY[1], "display": True},
]
_WITHOUT_MARKS = dict.fromkeys(map(ord, _INLINE + _DISPLAY))

_FORMULAS = (
    (re.compile(r"\$\$([^$]{1,4000}?)\$\$"), True),
    (re.compile(r"\\\[(.{1,4000}?)\\\]", re.DOTALL), True),
    (re.compile(r"\\\((.{1,1000}?)\\\)", re.DOTALL), False),
    # Pandoc's rule, which spares "$5 or $6" and "$5-$6": no space inside, no digit outside.
    (re.compile(r"(?<![\w$])\$(?=\S)((?:\\\$|[^$\n]){1,500}?)(?<=[^\s\\])\$(?![\w$])"), False),
)
_FORMULA_BLOCK = re.compile(r"(?:\$\$([^$]{1,4000}?)\$\$|\\\[(.{1,4000}?)\\\])[ \t]*(?=\n|$)", re.S)
_TEX = re.compile(r"[\\^_=]")
_PROSE = re.compile(r"[^\W\d]{2,}\s|\s[^\W\d]{2,}")
_TIMES = re.compile(r"(?<=[0-9A-Za-z)%])\*(?=[0-9A-Za-z($])|(?<=\d)\*\*(?=\d)")
_BARE_VALUE = re.compile(r"\d+[.)]|[-+*#>]|>=?\s?[$€£]?\d.{0,20}")


def plain(text: str) -> str:
    """Text for an element or an attribute, shown exactly as written."""
    return _keep_spacing(escape(text.translate(_WITHOUT_MARKS)))


@lru_cache(maxsize=256)  # earlier answers are redrawn with every token of the newest
def render_markdown(text: str) -> str:
    return _keep_spacing(_PARSER.render(text.translate(_WITHOUT_MARKS)).strip())


def _keep_spacing(html: str) -> str:
    """Gradio dedents messages and expands their tabs, which would spoil code."""
    return html.replace("\n", "&#10;").replace("\t", "&#9;")


def _inline_formula(state: StateInline, silent: bool) -> bool:
    for pattern, display in _FORMULAS:
        match = pattern.match(state.src, state.pos, state.posMax)
        if not match or (match[0][0] == "$" and not _is_formula(match[1])):
            continue
        if not silent:
            state.push("formula", "", 0).content = _mark(match[1], display)
        state.pos = match.end()
        return True
    return False


def _is_formula(content: str) -> bool:
    """Between two dollar signs, words with no TeX among them are a sentence about money."""
    return bool(content.strip()) and bool(_TEX.search(content) or not _PROSE.search(content))


def _block_formula(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Claims the lines first, since one that starts with - or = would end a paragraph."""
    match = _FORMULA_BLOCK.match(state.src, state.bMarks[line] + state.tShift[line])
    last_line = line + match[0].count("\n") if match else end_line
    if not match or last_line >= end_line or re.search(r"\\\]|\n\s*>", match[1] or match[2]):
        return False
    if match[1] and not _is_formula(match[1]):
        return False
    if not silent:
        state.push("formula", "", 0).content = _mark(match[1] or match[2], display=True)
        state.line = last_line + 1
    return True


def _mark(tex: str, display: bool) -> str:
    marks = _DISPLAY if display else _INLINE
    return f"{marks[0]}{tex}{marks[1]}"


def _times_sign(state: StateInline, silent: bool) -> bool:
    """2*3*4 is a product, not 2, an italic 3 and 4."""
    match = _TIMES.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _bare_value(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """The answers "42." and "> 50%" are values, not an empty list and a quotation."""
    text = state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].strip()
    next_is_indented = line + 1 < end_line and state.sCount[line + 1] > state.sCount[line]
    if silent or next_is_indented or not _BARE_VALUE.fullmatch(text):
        return False
    state.push("paragraph_open", "p", 1)
    state.push("text", "", 0).content = text
    state.push("paragraph_close", "p", -1)
    state.line = line + 1
    return True


def _show_formula(renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
    return f'<span class="formula">{escape(tokens[index].content)}</span>'


def _show_image_as_text(renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
    image = tokens[index]
    return escape(f"![{image.content}]({image.attrGet('src')})")


def _build_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"])
    parser.disable(["reference", "entity"])  # both make text vanish
    parser.inline.ruler.before("escape", "formula", _inline_formula)
    parser.inline.ruler.before("emphasis", "times_sign", _times_sign)
    parser.block.ruler.after("fence", "formula", _block_formula, {"alt": ["paragraph"]})
    parser.block.ruler.before("blockquote", "bare_value", _bare_value)
    parser.add_render_rule("formula", _show_formula)
    parser.add_render_rule("image", _show_image_as_text)
    return parser


_PARSER = _build_parser()
