"""The best reading of each strip, whichever way up it lies and whatever its script."""

import unicodedata
from collections.abc import Sequence

from vlm_demo.documents.ocr import engine, tesseract
from vlm_demo.documents.ocr.strips import Reading, Strip

_TRIAL_LINES = 3
_TRIAL_SHAPE = 10
_FEWEST_LETTERS = 3  # fewer may read as something else upside down, or in another script
_CONVINCING = 0.75  # by Tesseract's measure, which is lower than RapidOCR's
_CLEARLY_BETTER = 1.5


def read_strips(strips: Sequence[Strip]) -> list[Reading]:
    """Clean print that RapidOCR knows is read once; only what it doubts costs more."""
    readings = engine.recognise(strips)
    doubted = [n for n, each in enumerate(readings) if each.strip.is_line and each.is_poor]
    flipped = engine.recognise([strips[n].flipped() for n in doubted])
    for n, other in zip(doubted, flipped, strict=True):
        least = max(_FEWEST_LETTERS, _CLEARLY_BETTER * readings[n].worth)
        if other.is_sure and other.worth > least:
            readings[n] = other
    return _with_other_scripts(readings) if _suspects(readings) else readings


def _suspects(readings: Sequence[Reading]) -> list[Strip]:
    """The longest first. Letters of another script may pass for Latin, but seldom surely."""
    lines = [each for each in readings if each.strip.is_line]
    if any(each.is_sure or (each.strip.is_long and not each.is_poor) for each in lines):
        lines = [each for each in lines if each.is_unread and each.is_partial]
    return sorted((each.strip for each in lines), key=lambda strip: -strip.image.width)


def _with_other_scripts(readings: list[Reading]) -> list[Reading]:
    for script in tesseract.scripts():
        sample = [strip.start(_TRIAL_SHAPE) for strip in _suspects(readings)[:_TRIAL_LINES]]
        if not sample:
            break
        trial = tesseract.recognise([*sample, *(strip.flipped() for strip in sample)], script)
        as_is, flipped = (
            sum(each.worth for each in half if _is_convincing(each))
            for half in (trial[: len(sample)], trial[len(sample) :])
        )
        if as_is or flipped:
            readings = _read_again(readings, script, flip=flipped > as_is)
    return readings


def _read_again(readings: list[Reading], script: str, flip: bool) -> list[Reading]:
    strips = [each.strip.flipped() if flip else each.strip for each in readings]
    others = tesseract.recognise(strips, script)
    return [new if _is_better(new, old) else old for old, new in zip(readings, others, strict=True)]


def _is_convincing(reading: Reading) -> bool:
    return reading.confidence >= _CONVINCING and _foreign_letters(reading) >= _FEWEST_LETTERS


def _is_better(new: Reading, old: Reading) -> bool:
    if not _foreign_letters(new) or new.is_noise:
        return False
    if old.script:
        return new.confidence > old.confidence
    if old.is_sure:  # of letters that look Latin, and perhaps of only a part of the line
        had, has = (sum(map(str.isalpha, each.text)) for each in (old, new))
        foreign = _foreign_letters(new)
        # Tesseract may also put one such word into a line that is Latin throughout.
        return (has > had and foreign >= _FEWEST_LETTERS) or (new.is_sure and foreign > has / 2)
    return new.confidence >= _CONVINCING or old.is_noise or old.is_partial


def _foreign_letters(reading: Reading) -> int:
    """Those that are Tesseract's to read."""
    names = (unicodedata.name(each, "") for each in reading.text if each.isalpha())
    return sum(not name.startswith(("LATIN", "CJK", "HIRAGANA", "KATAKANA")) for name in names)
