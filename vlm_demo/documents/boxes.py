"""The boxes and points in a Qwen model's answer, and where they lie on the picture."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

Size = tuple[int, int]

_MOST_SHAPES = 200

_VALUE = r"-?\d{1,6}(?:\.\d{1,20})?"
_CORNERS = rf"[\s(\[]{{0,4}}{_VALUE}(?:[\s,()\[\]]{{1,8}}{_VALUE}){{1,7}}[\s)\]]{{0,4}}"
_REFERENCE = r"(?:<\|object_ref_start\|>|<ref>)([^<]{0,200})(?:<\|object_ref_end\|>|</ref>)"
_TAGGED = re.compile(
    rf"(?:{_REFERENCE}\s*)?(?:<\|(?:box|quad)_start\|>|<(?:box|quad|point)>)"
    rf"({_CORNERS})(?:<\|(?:box|quad)_end\|>|</(?:box|quad|point)>)"
)
_PAIR = rf"\({_VALUE}, ?{_VALUE}\)"
_UNTAGGED = re.compile(rf"{_PAIR},{_PAIR}")  # a server strips the special tokens
_XML_POINTS = re.compile(r"<points?\s([^<>]{1,4000}?)(?:/>|>(?:([^<]{0,200})</points?>)?)")
_XML_VALUE = re.compile(rf"\b([xy])(\d*)=[\"']?({_VALUE})")
_XML_ALT = re.compile(r'\balt="([^"]*)"')
# One object at a time, so that a list that was cut short still gives its whole entries.
_JSON_OBJECT = re.compile(r"\{[^{}]{1,2000}\}")
_JSON_PLACE = re.compile(
    rf"""["'](?:bbox_2d|bbox|box_2d|point_2d|point)["']\s*:\s*\[({_CORNERS})\]"""
)
_JSON_TEXT = re.compile(r""""(\w+)"\s*:\s*("(?:[^"\\]|\\.)*")|'(\w+)'\s*:\s*'([^']*)'""")
_JSON_LIST = re.compile(
    r"(?:```\w*\s*)?(?:\[\s*)?(?:\{[^{}]{1,2000}\}\s*,?\s*)+(?:\]\s*)?(?:```(?!\w))?"
)
_LEFT_OVER = re.compile(r"<\|(?:object_ref|box|quad)_(?:start|end)\|>")


@dataclass(frozen=True)
class Shape:
    """A box, or a point if it has no area."""

    label: str
    left: float
    top: float
    right: float
    bottom: float

    @property
    def is_point(self) -> bool:
        return (self.left, self.top) == (self.right, self.bottom)


@dataclass(frozen=True)
class Grounded:
    text: str  # the answer, with "[1]", "[2]"… in place of the shapes' markup
    shapes: tuple[Shape, ...]  # in the model's own coordinates
    prose: str  # the answer with neither markup nor numbering


@dataclass(frozen=True)
class _Markup:
    start: int
    end: int
    shapes: list[Shape]
    listed: bool = False  # a block of its own, not a part of a sentence
    others: tuple[str, ...] = ()  # entries of the list that give no place, as written


def read_shapes(answer: str) -> Grounded:
    text = prose = ""
    shapes: list[Shape] = []
    position = 0
    found = [*_tagged(answer), *_xml(answer), *_json(answer), *_untagged(answer)]
    for markup in sorted(found, key=lambda markup: markup.start):
        if markup.start < position or not markup.shapes or len(shapes) >= _MOST_SHAPES:
            continue
        before = answer[position : markup.start]
        text += before + _numbered(markup, first=len(shapes) + 1)
        prose += before + " ".join(shape.label for shape in markup.shapes) + " "
        shapes += markup.shapes
        position = markup.end
    rest = answer[position:]
    text, prose = (_LEFT_OVER.sub("", each + rest).strip() for each in (text, prose))
    return Grounded(text, tuple(shapes), prose)


def on_picture(shape: Shape, extent: int | None, size: Size, canvas: Size) -> Shape | None:
    """As fractions of a picture of `size`, centred on the `canvas` that the model was given.

    `extent` is what the model calls the canvas's far edge, unless it counts pixels. Gives None if
    the shape lies wholly outside the picture.
    """

    def fraction(value: float, axis: int) -> float:
        pixels = value * canvas[axis] / (extent or canvas[axis])
        return (pixels - (canvas[axis] - size[axis]) // 2) / size[axis]

    edges = [
        fraction(value, axis)
        for value, axis in ((shape.left, 0), (shape.top, 1), (shape.right, 0), (shape.bottom, 1))
    ]
    if max(edges[:2]) > 1 or min(edges[2:]) < 0:
        return None
    return Shape(shape.label, *(min(1.0, max(0.0, edge)) for edge in edges))


def _numbered(markup: _Markup, first: int) -> str:
    names, last_label = [], None
    for number, shape in enumerate(markup.shapes, first):
        label = shape.label if markup.listed or shape.label != last_label else ""
        names.append(f"{label} [{number}]".strip())
        last_label = shape.label
    if markup.listed:
        return "\n\n" + "".join(f"- {name}\n" for name in (*names, *markup.others)) + "\n"
    return " ".join(names)


def _shapes(label: str, corners: str) -> list[Shape]:
    """A point, a box, or the box around a quadrilateral."""
    values = [float(value) for value in re.findall(_VALUE, corners)]
    if len(values) not in (2, 4, 8):
        return []
    xs, ys = values[::2], values[1::2]
    return [Shape(" ".join(label.split()), min(xs), min(ys), max(xs), max(ys))]


def _tagged(answer: str) -> list[_Markup]:
    found: list[_Markup] = []
    for match in _TAGGED.finditer(answer):
        # Boxes that follow one another share the first one's name.
        if match[1] is None and found and found[-1].end == match.start() and found[-1].shapes:
            shapes = found[-1].shapes + _shapes(found[-1].shapes[0].label, match[2])
            found[-1] = replace(found[-1], end=match.end(), shapes=shapes)
        else:
            found.append(_Markup(*match.span(), _shapes(match[1] or "", match[2])))
    return found


def _untagged(answer: str) -> Iterator[_Markup]:
    for match in _UNTAGGED.finditer(answer):
        left, top, right, bottom = map(float, re.findall(_VALUE, match[0]))
        # Small pairs are more likely a sentence about geometry.
        if 0 <= left < right and 0 <= top < bottom and max(right, bottom) >= 100:
            yield _Markup(*match.span(), _shapes("", match[0]))


def _xml(answer: str) -> Iterator[_Markup]:
    for match in _XML_POINTS.finditer(answer):
        values = {(axis, index): value for axis, index, value in _XML_VALUE.findall(match[1])}
        alt = _XML_ALT.search(match[1])
        label = match[2] or (alt[1] if alt else "")
        shapes = [
            shape
            for (axis, index), x in values.items()
            if axis == "x"
            for shape in _shapes(label, f"{x},{values.get(('y', index), '')}")
        ]
        start, end = match.span()
        fence = re.search(r"```\w*\s*\Z", answer[max(0, start - 20) : start])
        if fence and (closing := re.match(r"\s*```", answer[end:])):
            start, end = start - len(fence[0]), end + closing.end()
        yield _Markup(start, end, shapes)


def _json(answer: str) -> Iterator[_Markup]:
    for match in _JSON_LIST.finditer(answer):
        shapes, others = [], []
        for entry in _JSON_OBJECT.findall(match[0]):
            place = _JSON_PLACE.search(entry)
            found = _shapes(_json_label(entry), place[1]) if place else []
            shapes += found
            others += [] if found else [" ".join(entry.split())]
        yield _Markup(*match.span(), shapes, listed=True, others=tuple(others))


def _json_label(entry: str) -> str:
    """The label, then whatever else was asked for, such as a colour or the text in the box."""
    texts = {}
    for name, quoted, other_name, other in _JSON_TEXT.findall(entry):
        with suppress(ValueError):
            texts[name or other_name] = json.loads(quoted) if quoted else other
    label = ", ".join(filter(None, [texts.pop("label", ""), *texts.values()]))
    return label.encode(errors="replace").decode()  # JSON can spell half a character
