"""Reading steps from lines or JSON, whole or cut short. Only structural markers are dropped."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from vlm_demo.core.numbers import CURRENCY, DIGITS

ANSWER_TITLE = re.compile(r"(?:the |my )?(?:final[ _]?|correct |short )?answer(?: is)?", re.I)

_MARKER = re.compile(
    r"(?P<heading>#{1,6} +)?(?P<bullet>[-*•–] +)?(?P<bold>\*\*)?"
    r"(?:(?P<step>(?i:step) ?\d{1,3}(?: ?[:)]|\.(?!\d)| [-–—](?= |$)|(?=\*)|$))"
    r"|(?P<number>\(?\d{1,2}[.)](?= |\*\*)))?"
)
_TITLE = re.compile(
    r"\*\*([^*:]{1,100})(?::\*\*|\*\*:|: |[:*]{0,2}$)"
    r"|([^\W\d_][^:.!?=<>{}\[\]*|]{0,60})(?::(?=\s|$)|：)"
)
_INLINE_MARKER = re.compile(r"(?<=[^\d\s][.!?]) (?=Step \d{1,2}[:.]|\d[.)] [A-Z])")
_DECORATION = re.compile(
    r"[-*_]{3,}|```(?:jsonl?|te?xt|markdown|md)|[#* ]*(?i:reasoning|reason process|steps)[:*]*"
)
_CUT_MARKER = re.compile(
    r"^ *(?:`+[a-z]*|[-#* ]*(?:St?e?p? ?|(?<=[*# ])\d\.? ?)?)\Z|(?<= )\*+\Z", re.M
)
_VALUE = re.compile(rf"[-−+~]?(?:{CURRENCY} ?)?{DIGITS} ?%?(?: ?[^\W\d]{{1,20}}){{0,2}}+[.,;]?")

_JSON_START = re.compile(
    r"""\A\s*(?:\[\s*)?(?:\{\s*(?:["']|\Z)|\Z)"""
    r"""|(?:\[\s{0,20})?\{\s{0,20}["'](?:title|content|steps?|answer|final_answer)["']"""
)
# A quote ends a string only before punctuation, because models forget to escape the others.
_JSON_TOKEN = re.compile(
    r"""[\s,]*+(?:```\w*|(?P<mark>[][{}])|(?:(?P<quote>["'])"""
    r"""(?P<string>(?:\\.|(?!(?P=quote)(?:\s*+(?:[]}:,]|\Z)|[ ]*+\n))[^\\])*+)"""
    r"""(?:(?P=quote)|\\?\Z)|(?P<bare>[^][{},\n]+))(?P<colon>\s*+:)?)""",
    re.S,
)
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\(?!times|text|right|neq)[nrt"/\\]""")
_CONTENT_KEYS = ("content", "description", "explanation", "text", "thought", "reasoning", "steps")


@dataclass(frozen=True)
class Step:
    """`title` is empty where the chain gave none."""

    title: str
    content: str


def read_steps(text: str) -> Iterator[Step]:
    text = re.sub(r"^```jsonl?\n(.*?)(?:^`{1,3}$|\Z)", r"\1", text, flags=re.M | re.S)
    done = 0
    while (start := _JSON_START.search(text, done)) and done < len(text):
        yield from _from_lines(text[done : start.start()])
        steps, done = _from_json(text, start.start())
        yield from steps
    yield from _from_lines(text[done:])


def _from_json(text: str, position: int) -> tuple[list[Step], int]:
    """With where it ends. A strict parser would refuse a chain that is still arriving."""
    steps, depth, key = [Step("", "")], 0, ""
    while token := _JSON_TOKEN.match(text, position):
        if not depth and len(steps) > 1 and token["mark"] != "{":
            break
        position, last = token.end(), steps[-1]
        value = _ESCAPE.sub(_unescape, token["string"] or token["bare"] or "").strip()
        if token["mark"]:
            depth += 1 if token["mark"] in "[{" else -1
            steps += [Step("", "")] * (token["mark"] == "}" or not depth)
        elif token["colon"] and not key:
            key = value
        elif not key and token.end() == len(text) and "next_action".startswith(value):
            break  # a key that is still arriving
        elif value in ("", "null") or key == "next_action" or (key == "step" and value.isdecimal()):
            key = ""
        elif key in ("title", "heading") and not last.title:
            steps[-1], key = Step(value, last.content), ""
        elif key == "steps" or ANSWER_TITLE.fullmatch(key) or not (key or last.title):
            steps[-1:], key = [last, Step(key * (key != "steps"), value), Step("", "")], ""
        else:
            line = f"{key}: {value}" if key and key not in _CONTENT_KEYS else value
            steps[-1], key = Step(last.title, f"{last.content}\n{line}".strip()), ""
        if token["mark"] == "{" and key:
            steps[-1:], key = [steps[-1], Step("", key * (key != "steps"))], ""
    return [step for step in steps if step.title or step.content], position if token else len(text)


def _unescape(escape: re.Match[str]) -> str:
    return str(json.loads(f'"{escape[0]}"')).encode("utf-8", "ignore").decode()


def _from_lines(text: str) -> Iterator[Step]:
    """The first marker sets the style; lines with lesser markers stay inside their step."""
    drafts: list[tuple[str, list[str]]] = []
    style, after_blank = "", False
    text = re.sub(r"^```(?:te?xt|markdown|md)\n(.*?)^```$", r"\1", text, flags=re.M | re.S)
    text = _CUT_MARKER.sub("", textwrap.dedent(text)) if text.count("```") != 2 else text
    for line in _INLINE_MARKER.sub("\n", text).split("\n"):
        if not line.strip() or _DECORATION.fullmatch(line.strip()):
            after_blank = True
            continue
        marker, title, content = _read_line(line.strip())
        last = drafts[-1][1] if drafts else [""]
        is_inside = line.startswith("  ") or sum(each.startswith("```") for each in last) % 2
        is_listed = not after_blank if marker in ("", "label") else not last[0] or marker != style
        is_entry = is_listed and is_value(content if title else content.rpartition(": ")[2])
        is_loose = style in ("", "label")  # then a paragraph is a step too
        is_peer = is_loose or marker == style if marker else is_loose and after_blank and any(last)
        is_peer &= not is_entry
        opens = is_peer or marker in ("step", "heading") or ANSWER_TITLE.fullmatch(title)
        if not drafts or (opens and not is_inside):
            drafts.append((title, [content]))
            style = marker if is_loose or marker in ("step", "heading") else style
        else:
            last += [""] * after_blank + [line.rstrip()]
        after_blank = False
    for title, (first, *rest) in drafts:
        content = "\n".join([first, textwrap.dedent("\n".join(rest))]).strip()
        yield from [Step(title, content)] if title or content else []


def _read_line(line: str) -> tuple[str, str, str]:
    """The kind of its marker, its title and its content."""
    found = _MARKER.match(line)
    assert found  # every part is optional
    marker = next((kind for kind in ("step", "heading", "number", "bullet") if found[kind]), "")
    rest = line[found.end() :].strip()
    if found["bold"]:
        rest = (
            rest[2:].lstrip(": ") if rest.startswith("**") else f"**{rest}" * bool(rest.strip("*"))
        )
    if titled := _TITLE.match(rest):
        content = rest[titled.end() :].strip()
        is_bold = titled[0].count("**") == 1
        return (
            marker or "label",
            titled[1] or titled[2],
            content.rstrip("*") if is_bold else content,
        )
    is_heading = found["heading"] or (
        found["step"] and re.fullmatch(r"[^\W\d]+(?: [^\W\d]+){0,4}", rest)
    )
    return (marker, rest, "") if is_heading else (marker, "", rest)


def is_value(text: str) -> bool:
    """Whether this is a bare reading, such as "45%" or "120 bikes", rather than a thought."""
    return bool(_VALUE.fullmatch(text))
