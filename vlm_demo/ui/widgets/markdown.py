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
WITHOUT_MARKS = dict.fromkeys(map(ord, _INLINE + _DISPLAY))
_DOLLARS = str.maketrans(dict.fromkeys(_INLINE, "$") | dict.fromkeys(_DISPLAY, "$$"))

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


_SIGNED_VALUE = re.compile(r"(?:[-+#>]|\d+[.)]) ?[$€£]?\d.*")  # as a whole answer
_LITERAL = re.compile(
    r"""(?<=[0-9A-Za-z)%])\*(?=[0-9A-Za-z($]) | (?<=\d)\*\*(?=\d)  # 2*3*4, 2**8
    | \*{2,}(?:-\*{2,})+ | \*{4,}  # masked digits
    | _{2,}  # __init__, or a form's blank
    | (?:(?<=\b[A-Za-z]:)\\ | \\\\(?=\w))\S*?(?=\*\*|\s|$)  # a Windows path
    """,
    re.VERBOSE,
)
_BARE_VALUE = re.compile(r"\d+[.)]|[-+*#>]|>=?\s?[$€£]?\d.{0,20}")


def plain(text: str) -> str:
    """Text for an element or an attribute, shown exactly as written."""
    return _keep_spacing(escape(text.translate(WITHOUT_MARKS)))


@lru_cache(maxsize=256)  # earlier answers are redrawn with every token of the newest
def render_markdown(text: str) -> str:
    text = text.translate(WITHOUT_MARKS)
    if _SIGNED_VALUE.fullmatch(text):
        return f"<p>{_keep_spacing(_PARSER.renderInline(text))}</p>"
    parser = _PARSER_WITHOUT_TABLES if _would_lose_cells(text) else _PARSER
    return _keep_spacing(parser.render(text).strip())


def render_with_dollars(text: str) -> str:
    """For a page with no script to typeset them, formulas stay TeX between the usual signs."""
    return render_markdown(text).translate(_DOLLARS)


def _would_lose_cells(text: str) -> bool:
    """A Markdown table drops any cell beyond the width of its header."""
    if "|" not in text:
        return False
    lines = re.split(r"\r\n?|\n", text)
    for token in _PARSER.parse(text):
        if token.type == "table_open" and token.map:
            rows = (
                line.strip(" >\t").removeprefix("|").removesuffix("|")
                for line in lines[slice(*token.map)]
            )
            header, *body = (len(re.findall(r"(?<!\\)\|", row)) for row in rows)
            if max(body) > header:
                return True
    return False


def _keep_spacing(html: str) -> str:
    """Gradio dedents messages and expands their tabs, which would spoil code."""
    return html.replace("\n", "&#10;").replace("\t", "&#9;")


def _literal(state: StateInline, silent: bool) -> bool:
    match = _LITERAL.match(state.src, state.pos, state.posMax)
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


def _show_image_as_text(renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
    image = tokens[index]
    return escape(f"![{image.content}]({image.attrGet('src')})")


def _show_item(renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
    """A browser would count on from the first number, turning "2019. … 2021." into 2019, 2020."""
    number = tokens[index].info
    return f'<li value="{number}">' if number.isdecimal() else "<li>"


def _show_link(renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
    address = escape(str(tokens[index].attrGet("href")))
    return f'<a href="{address}" target="_blank" rel="noopener noreferrer">'


def _build_parser(tables: bool) -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"] if tables else ["strikethrough"])
    parser.disable(["reference", "entity"])  # both make text vanish
    parser.use(formulas)
    parser.inline.ruler.before("escape", "literal", _literal)
    parser.block.ruler.before("blockquote", "bare_value", _bare_value)
    parser.add_render_rule("image", _show_image_as_text)
    parser.add_render_rule("list_item_open", _show_item)
    parser.add_render_rule("link_open", _show_link)
    return parser


_PARSER, _PARSER_WITHOUT_TABLES = _build_parser(tables=True), _build_parser(tables=False)
