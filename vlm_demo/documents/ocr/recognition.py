"""The best reading of each strip, whichever way it lies and whatever its script."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from PIL import ImageOps

from vlm_demo.documents.ocr import engine, tesseract
from vlm_demo.documents.ocr.strips import Reading, Strip, sample
from vlm_demo.media.geometry import as_fractions, is_centred_in

_BODY = (0.1, 0.1, 0.9, 0.9)
_FEWEST_LETTERS = 3  # fewer may read as something else upside down, or in another script
_CONVINCING = 0.75  # by Tesseract's measure, which is lower than RapidOCR's
_CLEARLY_BETTER = 1.5
_COMMON = 0.15  # of a page's lines
_WORD_GAP = 2  # times the usual gap between letters
_NARROWEST_SPACE = 0.15  # of the line's height
_RUN_TOGETHER = re.compile(r"[A-Z]{6,}|[A-Za-z]{18,}")


def read_strips(strips: Sequence[Strip]) -> list[Reading]:
    """Clean print that RapidOCR knows is read once; only what it doubts costs more."""
    readings = engine.recognise(strips)
    doubted = [n for n, each in enumerate(readings) if each.strip.is_line and each.is_poor]
    flipped = engine.recognise([strips[n].flipped() for n in doubted])
    for n, other in zip(doubted, flipped, strict=True):
        least = max(_FEWEST_LETTERS, _CLEARLY_BETTER * readings[n].worth)
        if other.is_sure and other.worth > least:
            readings[n] = other
    for script in tesseract.scripts() if _suspects(readings) else ():
        readings = _with_script(readings, script)
    return readings


def upright_turn(strips: Sequence[Strip], size: tuple[int, int]) -> int:
    """Degrees anticlockwise. The lines' shapes leave two turns, and only one of them reads well.

    The body decides, since a header, footer or stamp may have been added to a turned sheet.
    """
    lines = [strip for strip in strips if strip.is_line]
    body = [each for each in lines if is_centred_in(as_fractions(each.box(), *size), _BODY)]
    ways = [[each for each in body or lines if each.turn == turn] for turn in (0, 90)]
    most = max(ways, key=lambda way: sum(each.image.width for each in way))
    votes: Counter[int] = Counter()
    for reading in read_strips(sample(most, 5)):
        votes[reading.strip.turn] += round(100 * reading.worth) * (not reading.is_unread)
    return votes.most_common(1)[0][0] if votes.total() else 0


def are_mirrored(strips: Sequence[Strip]) -> bool:
    front = sample(strips, 4)
    back = [replace(each, image=ImageOps.mirror(each.image)) for each in front]
    as_is = engine.recognise(front)
    if all(each.is_sure for each in as_is):
        return False
    as_is += engine.recognise([each.flipped() for each in front])
    mirrored = engine.recognise([*back, *(each.flipped() for each in back)])
    worth, rival = (sum(each.worth for each in way if each.is_sure) for way in (mirrored, as_is))
    return worth > _CLEARLY_BETTER * rival


def respaced(reading: Reading) -> Reading:
    """With a space at each wide gap in the ink. RapidOCR misses some, mostly between capitals."""
    if not _RUN_TOGETHER.search(reading.text):
        return reading
    strip, text = reading.strip, reading.text
    cuts = _word_gaps(strip)
    if len(cuts) <= text.count(" "):
        return reading
    parts = [strip.part(*ends) for ends in pairwise([0, *cuts, strip.image.width])]
    for before, after in pairwise(engine.recognise(parts)):
        end, start = before.text[-3:], after.text[:3]
        if end.isalpha() and start.isalpha() and text.count(end + start) == 1:
            text = text.replace(end + start, f"{end} {start}")
    return replace(reading, text=text)


def _word_gaps(strip: Strip) -> list[int]:
    """The middle of each gap that is much wider than those between the letters."""
    inked = np.flatnonzero(strip.ink)
    steps = np.diff(inked)
    if not (steps > 1).any():
        return []
    least = max(_WORD_GAP * np.median(steps[steps > 1]), _NARROWEST_SPACE * strip.image.height)
    return [int(inked[n] + steps[n] // 2) for n in np.flatnonzero(steps > least)]


def _suspects(readings: Sequence[Reading]) -> list[Strip]:
    """Letters of another script may pass for Latin, but seldom surely."""
    lines = [each for each in readings if each.strip.is_line]
    if any(each.is_sure or (each.strip.is_long and not each.is_poor) for each in lines):
        lines = [each for each in lines if each.is_unread and each.is_partial]
    return [each.strip for each in lines]


def _with_script(readings: list[Reading], script: str) -> list[Reading]:
    """All are read again if a trial, either way up, shows that the page has this script."""
    tried = sample(_suspects(readings), 3)
    if not tried:
        return readings
    trial = tesseract.recognise([*tried, *(strip.flipped() for strip in tried)], script)
    as_is, flipped = (
        sum(each.worth for each in half if _is_convincing(each))
        for half in (trial[: len(tried)], trial[len(tried) :])
    )
    if not (as_is or flipped):
        return readings
    strips = [each.strip.flipped() if flipped > as_is else each.strip for each in readings]
    others = tesseract.recognise(strips, script)
    pairs = list(zip(readings, others, strict=True))
    is_common = sum(_is_convincing(b) and not a.is_sure for a, b in pairs) > _COMMON * len(pairs)
    return [new if _is_better(new, old, is_common) else old for old, new in pairs]


def _is_convincing(reading: Reading) -> bool:
    return reading.confidence >= _CONVINCING and foreign_letters(reading.text) >= _FEWEST_LETTERS


def _is_better(new: Reading, old: Reading, is_common: bool) -> bool:
    """Latin words pass for Cyrillic too, so a lookalike wins only where its script is common."""
    if not foreign_letters(new.text) or new.is_noise:
        return False
    if old.script:
        return new.confidence > old.confidence
    if old.is_sure:  # of letters that look Latin, and perhaps of only a part of the line
        had, has = (sum(map(str.isalpha, each.text)) for each in (old, new))
        foreign = foreign_letters(new.text)
        # Tesseract may also put one such word into a line that is Latin throughout.
        is_lookalike = is_common and new.is_sure and foreign > has / 2
        return is_lookalike or (has > had and foreign >= _FEWEST_LETTERS)
    return new.confidence >= _CONVINCING or old.is_noise or old.is_partial


def foreign_letters(text: str) -> int:
    """Those that are Tesseract's to read."""
    names = (unicodedata.name(each, "") for each in text if each.isalpha())
    return sum(not name.startswith(("LATIN", "CJK", "HIRAGANA", "KATAKANA")) for name in names)
