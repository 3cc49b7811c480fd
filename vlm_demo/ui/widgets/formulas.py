"""A Markdown plugin that tells formulas from money, and marks them for the browser's KaTeX."""

import re
from collections.abc import Sequence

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
WITHOUT_MARKS = dict.fromkeys(map(ord, _INLINE + _DISPLAY))

_TEX_WITHOUT_HTML = str.maketrans({"<": r"\lt ", ">": r"\gt ", "&": "& ", "\n": " ", "\t": " "})

_FORMULAS = (
    (re.compile(r"\$\$([^$]{1,4000}?)\$\$"), True),
    (re.compile(r"\\\[(.{1,4000}?)\\\]", re.DOTALL), True),
    (re.compile(r"\\\((.{1,1000}?)\\\)", re.DOTALL), False),
    # Pandoc's rule, which spares "$5 or $6" and "$5-$6": no space inside, no digit outside.
    (re.compile(r"(?<![\w$])\$(?=\S)((?:\\\$|[^$\n]){1,500}?)(?<=[^\s\\])\$(?![\w$])"), False),
)
_FORMULA_BLOCK = re.compile(r"(?:\$\$([^$]{1,4000}?)\$\$|\\\[(.{1,4000}?)\\\])[ \t]*(?=\n|$)", re.S)
_PRICES = re.compile(r"\A\d.*(?:[;,] |[-–—=+*/(]\Z)")
_TEX = re.compile(r"[\\^_=]")
_PROSE = re.compile(r"[^\W\d]{2,}\s|\s[^\W\d]{2,}")


def formulas(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _inline_formula)
    parser.block.ruler.after("fence", "formula", _block_formula, {"alt": ["paragraph"]})
    parser.add_render_rule("formula", _show_formula)


def _inline_formula(state: StateInline, silent: bool) -> bool:
    for pattern, display in _FORMULAS:
        match = pattern.match(state.src, state.pos, state.posMax)
        if not match or not _is_formula(match[1], dollars=match[0][0] == "$"):
            continue
        if not silent:
            state.push("formula", "", 0).content = _mark(match[1], display)
        state.pos = match.end()
        return True
    return False


def _is_formula(content: str, dollars: bool) -> bool:
    braces = re.sub(r"\\.", "", content)
    if braces.count("{") != braces.count("}") or not re.search(r"\w", content):
        return False
    if not dollars or "\\" in content:
        return True
    # Between two dollar signs, words with no TeX among them are a sentence about money.
    return not _PRICES.search(content) and bool(_TEX.search(content) or not _PROSE.search(content))


def _block_formula(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Claims the lines first, since one that starts with - or = would end a paragraph."""
    match = _FORMULA_BLOCK.match(state.src, state.bMarks[line] + state.tShift[line])
    last_line = line + match[0].count("\n") if match else end_line
    if not match or last_line >= end_line or re.search(r"\\\]|\n\s*>", match[1] or match[2]):
        return False
    if not _is_formula(match[1] or match[2], dollars=bool(match[1])):
        return False
    if not silent:
        state.push("formula", "", 0).content = _mark(match[1] or match[2], display=True)
        state.line = last_line + 1
    return True


def _mark(tex: str, display: bool) -> str:
    marks = _DISPLAY if display else _INLINE
    tex = re.sub(r"(?<!\\)%", r"\\%", tex)  # a model means per cent, and TeX would hide the rest
    return f"{marks[0]}{tex}{marks[1]}"


def _show_formula(renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
    """Spelt without HTML entities, which gr.Markdown would escape a second time."""
    return f'<span class="formula">{tokens[index].content.translate(_TEX_WITHOUT_HTML)}</span>'
