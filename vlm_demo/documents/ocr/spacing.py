"""The spaces that RapidOCR misses, mostly between capitals."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from vlm_demo.documents.ocr import engine
from vlm_demo.documents.ocr.strips import Reading, Strip

_WORD_GAP = 2  # times the usual gap between letters
_NARROWEST_SPACE = 0.15  # of the line's height
_RUN_TOGETHER = re.compile(r"[A-Z]{6,}|[A-Za-z]{18,}")


def respaced(reading: Reading) -> Reading:
    """Adds a space at each wide gap in the ink, found by the letters on either side of it."""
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
