"""Glyphs joined into words and lines."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from vlm_demo.media.file import Glyph, Word
from vlm_demo.media.geometry import Box, bounds
from vlm_demo.media.pdf import bidi

# In ems:
_WIDEST_GAP, _DEEPEST_OVERLAP, _SPACE = 0.6, 0.4, 0.15
_RAISE = 0.2
_RAISED = str.maketrans("0123456789+-−=()abcdefgh", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾ᵃᵇᶜᵈᵉᶠᵍʰ")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_RAISABLE = re.compile(r"(?:[\W\d]*\d[\W\d]*|[+\-−=()]+)[a-h]?|[a-h]")
# TeX draws an accent as a character of its own, before the letter.
_COMBINING = "\u0301\u0302\u0303\u0308\u030c\u0306\u030a\u0307\u0304\u030b\u0327"
_ACCENTS = dict(zip("´ˆ˜¨ˇ˘˚˙¯˝¸", _COMBINING, strict=True))
_SPLIT_ACCENT = re.compile(f"([{''.join(_ACCENTS)}]|(?<=\\w)`)([A-Za-zı])")
_CEDILLA_AFTER = re.compile("([cCsStT])¸ ?")
_SHAPED = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")  # ligatures, and Arabic's joining forms
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u200b\u200e\u200f\u202a-\u202e\ufeff\ufffe\uffff]"
    "|\xad(?=.)"  # a soft hyphen shows only at the end of a line
)


class Run(NamedTuple):
    """Glyphs that were drawn one after another along a line."""

    glyphs: list[Glyph]
    block: int
    is_level: bool


@dataclass(frozen=True)
class Line:
    """Words with no wide gap between them, in the order in which they are read."""

    words: tuple[Word, ...]
    box: Box
    baseline: float
    size: float
    block: int = -1  # MuPDF's grouping, in the order of drawing
    is_level: bool = True
    bold: bool = False
    is_field: bool = False  # a form's value or tick

    @cached_property
    def text(self) -> str:
        parts = []
        for struck, words in groupby(self.words, lambda word: word.struck):
            text = " ".join(word.text for word in words)
            parts.append(f"~~{text}~~" if struck else text)
        return " ".join(parts)

    def part(self, words: Sequence[Word]) -> "Line":
        return replace(self, words=tuple(words), box=bounds([word.box for word in words]))


def lines_of(runs: Sequence[Run]) -> list[Line]:
    from_the_right = bidi.leans_right("".join([g.text for run in runs for g in run.glyphs]))
    pieces = [piece for run in runs for piece in _unbroken(run, from_the_right)]
    lines = (_line(chain, from_the_right) for chain in _chains(pieces))
    return [line for line in lines if line]


def typed_line(text: str, box: Box, is_field: bool = False) -> Line:
    """For text that has a box but no glyphs. Each word gets its share of the box."""
    left, top, right, bottom = box
    text = tidy(text)
    start, end = (right, left) if bidi.leans_right(text) else (left, right)
    words = []
    for found in re.finditer(r"\S+", text):
        a, b = sorted(start + (end - start) * edge / len(text) for edge in found.span())
        words.append(Word(found[0], (a, top, b, bottom)))
    is_level = is_field or len(text) <= 2 or bottom - top <= 2 * (right - left)
    height = bottom - top
    baseline, size = bottom - height / 4, 0.75 * height
    return Line(tuple(words), box, baseline, size, is_level=is_level, is_field=is_field)


def tidy(text: str) -> str:
    if text.isascii() and text.isprintable() and "`" not in text and " " not in text:
        return text
    text = _CEDILLA_AFTER.sub("\\1\u0327", _UNPRINTABLE.sub("", text))
    text = _SPLIT_ACCENT.sub(_accented, text)
    text = _SHAPED.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _unbroken(run: Run, page_leans_right: bool) -> Iterator[Run]:
    """Right-to-left text is put as it stands, since MuPDF's order depends on that of drawing.

    Its line can also leap over words that it puts in another line.
    """
    is_mixed = page_leans_right or bidi.RIGHT_TO_LEFT.search("".join([g.text for g in run.glyphs]))
    if not (run.is_level and is_mixed):
        yield run
        return
    piece: list[Glyph] = []
    for glyph in sorted(_clusters(run.glyphs), key=lambda glyph: glyph.left + glyph.right):
        if piece and _are_apart(piece[-1], glyph):
            yield run._replace(glyphs=piece)
            piece = []
        piece.append(glyph)
    yield run._replace(glyphs=piece)


def _are_apart(left: Glyph, right: Glyph) -> bool:
    """MuPDF sees no space where the direction changes, as between a name and the next cell."""
    turns = len({bool(bidi.RIGHT_TO_LEFT.search(glyph.text)) for glyph in (left, right)}) > 1
    return right.left - left.right > (_SPACE if turns else _WIDEST_GAP) * right.size


def _clusters(glyphs: list[Glyph]) -> list[Glyph]:
    """Joins to each glyph its vowel marks and the rest of its ligature, which have no width.

    They stand at its right edge, and come before it where MuPDF has reversed the line.
    """
    wide = {n: g for n, g in enumerate(glyphs) if g.right > g.left}
    for _, group in groupby(range(len(glyphs)), lambda n: n in wide or glyphs[n].left):
        indices = list(group)
        if indices[0] in wide:
            continue
        first, text = glyphs[indices[0]], "".join(glyphs[n].text for n in indices)
        before, after = indices[0] - 1, indices[-1] + 1
        if text[1:] and text[-1].isalpha() and all(map(unicodedata.combining, text[:-1])):
            # A letter with its marks, which lacks a width of its own.
            edges = [g.left for g in wide.values() if g.left > first.left and g.text.strip()]
            right = min([*edges, first.left + 0.7 * first.size])
            for n in [n for n, g in wide.items() if abs(g.left - first.left) < 0.1]:
                if wide[n].text == " ":  # MuPDF took its place for a gap
                    del wide[n]
            wide[indices[0]] = first._replace(text=text[::-1], right=right)
        elif near := [n for n in (before, after) if n in wide]:
            base = min(near, key=lambda n: (wide[n].text == " ", abs(wide[n].right - first.left)))
            text = wide[base].text + (text if base == before else text[::-1])
            wide[base] = wide[base]._replace(text=text)
        else:
            wide[indices[0]] = first._replace(text=text)
    return list(wide.values())


def _chains(runs: list[Run]) -> list[list[Run]]:
    """Runs that continue each other, whenever they were drawn: a correction, or a number."""
    ink = {n: [g for g in run.glyphs if not g.text.isspace()] for n, run in enumerate(runs)}
    level = [n for n in ink if ink[n] and runs[n].is_level]
    level.sort(key=lambda n: ink[n][-1].baseline)
    baselines = [ink[n][-1].baseline for n in level]
    chains = {n: [n] for n in ink if ink[n]}
    for n in sorted(level, key=lambda n: ink[n][0].left):
        start = ink[n][0]
        first, last = start.baseline - start.size, start.baseline + start.size
        for other in level[bisect_left(baselines, first) : bisect_right(baselines, last)]:
            chain = chains[other]
            if chain[-1] == other and n not in chain and _continues(ink[other][-1], start):
                chain.append(n)
                chains[n] = chain
                break
    return [[runs[m] for m in chain] for n, chain in chains.items() if n == min(chain)]


def _continues(end: Glyph, start: Glyph) -> bool:
    small, large = sorted((end.size, start.size))
    if not -_DEEPEST_OVERLAP * small < start.left - end.right < _WIDEST_GAP * small:
        return False
    reach = 0.6 if small < 0.9 * large else 0.3  # a smaller one may be raised
    is_beside = start.left > end.left and large < 2 * small
    return is_beside and abs(end.baseline - start.baseline) < reach * large


def _line(chain: list[Run], page_leans_right: bool) -> Line | None:
    glyphs, is_level = list(chain[0].glyphs), chain[0].is_level
    for run in chain[1:]:
        end, start = glyphs[-1], run.glyphs[0]
        if start.left - end.right > _SPACE * start.size:
            glyphs.append(end._replace(text=" "))
        glyphs += run.glyphs
    if is_level and len({glyph.baseline for glyph in glyphs}) > 1:
        glyphs = _with_raised_figures(glyphs)
    is_mixed = is_level and bidi.is_reordered("".join(g.text for g in glyphs), page_leans_right)
    if is_mixed:
        glyphs = [glyphs[n] for n in bidi.logical_order([g.text for g in glyphs], page_leans_right)]
    words = list(_words(glyphs))
    if is_mixed:
        words = [word._replace(text=bidi.facing_inwards(word.text)) for word in words]
    if not words:
        return None
    ink = [glyph for glyph in glyphs if not glyph.text.isspace()]
    usual = max(ink, key=lambda glyph: len(glyph.text) * glyph.size)
    box, block = bounds([word.box for word in words]), min(run.block for run in chain)
    is_bold = all(glyph.font.bold for glyph in ink)
    return Line(tuple(words), box, usual.baseline, usual.size, block, is_level, is_bold)


def _words(glyphs: list[Glyph]) -> Iterator[Word]:
    for (is_space, struck), group in groupby(glyphs, lambda g: (g.text.isspace(), g.struck)):
        if not is_space:
            first, *rest = parts = tuple(group)
            text, box, font = first.text, first[1:5], first.font
            if rest:  # seldom, since letters that are alike come joined
                text, box = "".join(g.text for g in parts), bounds(g[1:5] for g in parts)
                font = max(parts, key=lambda glyph: len(glyph.text)).font
            if text := tidy(text):
                yield Word(text, box, struck, font, parts)


def _with_raised_figures(glyphs: list[Glyph]) -> list[Glyph]:
    """A fee of 250 with footnote 9 must not become 2509, nor 10³ become 103."""
    stretches: list[list[Glyph]] = []
    for glyph in glyphs:
        start = stretches[-1][0] if stretches else None
        moves = not start or abs(glyph.baseline - start.baseline) > glyph.size / 10
        if not start or (moves and not glyph.text.isspace()):
            stretches.append([])
        stretches[-1].append(glyph)
    result: list[Glyph] = []
    ground = stretches[min(1, len(stretches) - 1)][0]  # a mark may also begin the line
    for stretch in stretches:
        own, text = stretch[0], "".join(glyph.text for glyph in stretch).strip()
        is_higher = ground.baseline - own.baseline > _RAISE * ground.size
        is_lower = own.baseline > ground.baseline and own.size < 0.9 * ground.size
        if is_lower and result and result[-1].text.isdecimal():  # 101₂; H2O is plain enough
            stretch = [glyph._replace(text=glyph.text.translate(_LOWERED)) for glyph in stretch]
        elif not (is_higher and 0.4 < own.size / ground.size < 1.05):
            ground = own
        elif _RAISABLE.fullmatch(text):
            stretch = [glyph._replace(text=glyph.text.translate(_RAISED)) for glyph in stretch]
        result += stretch
    return result


def _accented(found: re.Match[str]) -> str:
    accent, letter = found.groups()
    before, after = found.string[: found.start()][-1:], found.string[found.end() :][:1]
    if accent in "´`" and letter in "stdm" and before.isalpha() and not after.isalpha():
        return found[0]  # typed for an apostrophe
    return letter.replace("ı", "i") + _ACCENTS.get(accent, "\u0300")
