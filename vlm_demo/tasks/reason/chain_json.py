"""Reading steps written as JSON. A strict parser would refuse a chain that is still arriving."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from vlm_demo.tasks.reason.steps import ANSWER_TITLE, Step

_TITLE_KEYS = ("title", "heading")
_CONTENT_KEYS = ("content", "description", "explanation", "text", "thought", "reasoning")
_COUNTER_KEYS = ("step", "step_number", "number", "id", "index")
_LIST_KEYS = ("steps", "reasoning_steps", "reasoning", "chain", "thoughts", "analysis", "solution")
_ACTIONS = ("continue", "final_answer", "summary")
_STEP_KEYS = (*_TITLE_KEYS, "content", "next_action", "steps", "final_answer", "answer")
_KNOWN_KEYS = (*_STEP_KEYS, *_CONTENT_KEYS, *_COUNTER_KEYS, *_LIST_KEYS)
_MAX_DEPTH = 20

_START = re.compile(r"""(?:\[\s*)?\{\s*(?:["']|\Z)|\[\s*(?:"|\Z)""")
_NOTHING_YET = re.compile(r"\s*(?:```\w*\s*)?")
_SEPARATOR = re.compile(r"[\s,]*")
# A quote ends a string only before punctuation, because models forget to escape the others.
_TOKEN = re.compile(
    r"""\s*+(?:(?P<mark>[][{}:,])
    |(?P<quote>["'])
     (?P<string>(?:\\.|(?!(?P=quote)(?:\s*+(?:[]}:,]|\Z)|[ ]*+\n))[^\\])*+)
     (?:(?P=quote)|\\?\Z)
    |(?P<bare>[^][{}:,\n]+))""",
    re.X | re.S,
)
_ESCAPE = re.compile(
    r"""(?:\\u[0-9a-fA-F]{4})+|\\u[0-9a-fA-F]{0,3}\Z|\\(?!times|text|right|neq)[nrt"'/\\]"""
)


@dataclass
class _Container:
    """An object or an array; an array's items, and an object's stray words, have no key."""

    is_object: bool
    items: list[tuple[str, "_Container | str"]] = field(default_factory=list)

    def add(self, value: "_Container | str", after_colon: bool) -> None:
        key = ""
        if after_colon and self.items and not self.items[-1][0]:
            key = _flatten(self.items.pop()[1])
        self.items.append((key, value))


def split_json(text: str) -> Iterator[str | list[Step]]:
    """The text in order: steps where it holds JSON steps, and itself elsewhere."""
    done = position = 0
    lead = _NOTHING_YET.match(text)
    opening = lead.end() if lead else 0
    while start := _START.search(text, position):
        root, position = _scan(text, start.start())
        follows_json = done > 0 and bool(_SEPARATOR.fullmatch(text, done, start.start()))
        is_everything = start.start() == opening and not text[position:].strip("` \n")
        is_arriving = position == len(text) and text[start.start() - 1 : start.start()] in "\n"
        if root and (
            follows_json or is_everything or _has_steps(root) or (is_arriving and not _steps(root))
        ):
            if not follows_json:
                yield text[done : start.start()]
            yield _steps(root)
            done = position
    if not (done and _SEPARATOR.fullmatch(text, done)):
        yield text[done:]


def _scan(text: str, position: int) -> tuple[_Container | None, int]:
    """The value that opens at `position`, as far as it goes, and where it ends."""
    top = _Container(is_object=False)
    stack, after_colon = [top], False
    while token := _TOKEN.match(text, position):
        position, mark = token.end(), token["mark"]
        if mark in ("{", "["):
            child = _Container(is_object=mark == "{")
            stack[-1].add(child, after_colon)
            stack.append(child)
        elif mark in ("}", "]"):
            stack.pop()
        elif mark is None and not (token["bare"] or "").startswith("`" * 3):
            value = _unescape(token["string"]) if token["quote"] else token["bare"]
            stack[-1].add(value.strip(), after_colon)
        elif mark is None:
            return top, token.start()  # the fence closes on unfinished JSON
        if len(stack) == 1 or len(stack) > _MAX_DEPTH:
            return (top if len(stack) == 1 else None), position
        after_colon = mark == ":"
    return top, len(text)


def _unescape(raw: str) -> str:
    def decode(escape: re.Match[str]) -> str:
        try:
            decoded: str = json.loads(f'"{escape[0]}"')
        except ValueError:  # cut short, or Python's way with a single quote
            return "'" if escape[0] == "\\'" else ""
        return decoded.encode("utf-8", "ignore").decode()

    return _ESCAPE.sub(decode, raw)


def _has_steps(node: _Container | str) -> bool:
    return isinstance(node, _Container) and any(
        key.lower() in _STEP_KEYS or _has_steps(value) for key, value in node.items
    )


def _steps(node: _Container | str) -> list[Step]:
    if isinstance(node, str):
        return [Step("", node)] if node else []
    items = [item for item in node.items if not (node.is_object and _is_structure(*item))]
    own = [item for item in items if not _stands_alone(*item)]
    steps = []
    if any(key.lower() in (*_TITLE_KEYS, *_CONTENT_KEYS) for key, _ in own):
        steps, items = _one_step(own), [item for item in items if _stands_alone(*item)]
    for key, value in items:
        steps += _keyed_steps(key, value)
    return steps


def _is_structure(key: str, value: _Container | str) -> bool:
    if not isinstance(value, str):
        return False
    if not key:  # a key whose value has yet to come
        return any(known.startswith(value.lower()) for known in _KNOWN_KEYS)
    if value == "null" and key.lower() in _KNOWN_KEYS:
        return True
    if key.lower() == "next_action":
        return any(action.startswith(value.lower()) for action in _ACTIONS)
    return key.lower() in _COUNTER_KEYS and value.isdecimal() and len(value) <= 2


def _stands_alone(key: str, value: _Container | str) -> bool:
    is_list = key.lower() in _LIST_KEYS and isinstance(value, _Container)
    return is_list or bool(ANSWER_TITLE.fullmatch(key)) or _has_steps(value)


def _one_step(items: list[tuple[str, _Container | str]]) -> list[Step]:
    title, lines = "", []
    for key, value in items:
        if key.lower() in _TITLE_KEYS and not title:
            title = _flatten(value)
        else:
            lines.append(_labelled("" if key.lower() in _CONTENT_KEYS else key, value))
    content = "\n".join(filter(None, lines))
    return [Step(title, content)] if title or content else []


def _keyed_steps(key: str, value: _Container | str) -> list[Step]:
    if not key or (key.lower() in _LIST_KEYS and isinstance(value, _Container)):
        return _steps(value)
    if _has_steps(value) and (steps := _steps(value)):
        if re.fullmatch(r"step[ _]?\d+", key, re.I):
            return steps
        return [Step(": ".join(filter(None, (key, steps[0].title))), steps[0].content), *steps[1:]]
    return [Step(key, _flatten(value))]


def _flatten(node: _Container | str) -> str:
    if isinstance(node, str):
        return node
    return ", ".join(_labelled(key, value) for key, value in node.items)


def _labelled(key: str, value: _Container | str) -> str:
    return f"{key}: {_flatten(value)}" if key else _flatten(value)
