"""MuPDF's lines of text, joined into rows and paragraphs."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlm_demo.documents.words import Box

_SUPERSCRIPT_FLAG = 1
_RAISABLE = "0123456789+-−=()"
_RAISED = str.maketrans(_RAISABLE, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾")
# TeX draws an accent as a character of its own, before the letter.
_ACCENTS = dict(
    zip(
        "´ˆ˜¨ˇ˘˚˙¯˝¸",
        "\u0301\u0302\u0303\u0308\u030c\u0306\u030a\u0307\u0304\u030b\u0327",
        strict=True,
    )
)
_SPLIT_ACCENT = re.compile(f"([{''.join(_ACCENTS)}]|(?<=\\w)`)([A-Za-zı])")
_CEDILLA_AFTER = re.compile("([cCsStT])¸ ?")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u200b\ufeff\ufffe\uffff]")
_IDEOGRAPH = re.compile("[\u3000-\u9fff\uff00-\uff60]")
_FULL_ROW = 0.75  # of the block's width; after a shorter row, the writer broke the line


@dataclass(frozen=True)
class Piece:
    text: str
    box: Box
    tabbed: bool = False  # a row with a wide gap in it, such as a label and its value


def piece_of(line: dict[str, Any]) -> Piece:
    return Piece(tidy("".join(map(_span_text, line["spans"]))), tuple(line["bbox"]))


def tidy(text: str) -> str:
    text = _CEDILLA_AFTER.sub("\\1\u0327", _UNPRINTABLE.sub("", text))
    text = _SPLIT_ACCENT.sub(_accented, text)
    text = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def rows_of(pieces: Sequence[Piece]) -> list[Piece]:
    """Pieces that stand side by side become one row."""
    rows: list[list[Piece]] = []
    for piece in sorted(pieces, key=_middle):
        widest = max(rows[-1], key=lambda p: p.box[2] - p.box[0]) if rows else None
        if widest and _share_a_row(widest, piece):
            rows[-1].append(piece)
        else:
            rows.append([piece])
    return [_joined(row) for row in rows]


def paragraph(rows: Sequence[Piece]) -> str:
    left, _, right, _ = bounds([row.box for row in rows])
    text = rows[0].text
    for above, row in itertools.pairwise(rows):
        if text.endswith("\xad") or (re.search(r"[^\W\d]{2}-$", text) and row.text[0].islower()):
            text = text[:-1]
        elif above.tabbed or row.tabbed or above.box[2] - above.box[0] < _FULL_ROW * (right - left):
            text += "  \n"
        elif not (re.search(r"\w[-–]$", text) or _IDEOGRAPH.match(text[-1:])):
            text += " "
        text += row.text
    return text.replace("\xad", "")


def bounds(boxes: Sequence[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _span_text(span: dict[str, Any]) -> str:
    """10³ must not become 103."""
    text = span["text"]
    is_raised = span["flags"] & _SUPERSCRIPT_FLAG and set(text) <= set(_RAISABLE + ", ")
    return text.translate(_RAISED) if is_raised else text


def _accented(found: re.Match[str]) -> str:
    accent, letter = found.groups()
    before, after = found.string[: found.start()][-1:], found.string[found.end() :][:1]
    if accent in "´`" and letter in "stdm" and before.isalpha() and not after.isalpha():
        return found[0]  # typed for an apostrophe
    return letter.replace("ı", "i") + _ACCENTS.get(accent, "\u0300")


def _middle(piece: Piece) -> float:
    return (piece.box[1] + piece.box[3]) / 2


def _share_a_row(first: Piece, second: Piece) -> bool:
    a, b = first.box, second.box
    stacked = min(a[2], b[2]) - max(a[0], b[0]) > min(a[2] - a[0], b[2] - b[0]) / 2
    reach = min(a[3] - a[1], b[3] - b[1]) / 4 if stacked else max(a[3] - a[1], b[3] - b[1]) / 2
    return abs(_middle(first) - _middle(second)) <= reach


def _joined(row: list[Piece]) -> Piece:
    directions = [unicodedata.bidirectional(c) for piece in row for c in piece.text]
    from_the_right = directions.count("R") + directions.count("AL") > directions.count("L")
    row = sorted(row, key=lambda piece: piece.box[0], reverse=from_the_right)
    box = bounds([piece.box for piece in row])
    gaps = (max(b.box[0] - a.box[2], a.box[0] - b.box[2]) for a, b in itertools.pairwise(row))
    tabbed = max(gaps, default=0) > box[3] - box[1]
    return Piece(" ".join(piece.text for piece in row), box, tabbed)
