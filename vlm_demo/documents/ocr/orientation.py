"""Which way up a scanned page is."""

from collections import Counter
from collections.abc import Sequence

from vlm_demo.documents.ocr.recognition import read_strips
from vlm_demo.documents.ocr.strips import Reading, Strip
from vlm_demo.documents.words import as_fractions, is_centred_in

_BODY = (0.1, 0.1, 0.9, 0.9)
_SAMPLE_LINES = 5
_SAMPLE_SHAPE = 10  # the start of a line is enough to tell


def upright_turn(strips: Sequence[Strip], size: tuple[int, int]) -> int:
    """Degrees anticlockwise. The lines' shapes leave two turns, and only one of them reads well.

    The body decides, since a header, footer or stamp may have been added to a turned sheet.
    """
    lines = [strip for strip in strips if strip.is_line]
    body = [each for each in lines if is_centred_in(as_fractions(each.box(), *size), _BODY)]
    ways = [[each for each in body or lines if each.turn == turn] for turn in (0, 90)]
    most = max(ways, key=lambda way: sum(each.image.width for each in way))
    sample = sorted(most, key=lambda each: -each.image.width)[:_SAMPLE_LINES]
    return _vote(read_strips([each.start(_SAMPLE_SHAPE) for each in sample]))


def _vote(readings: Sequence[Reading]) -> int:
    votes: Counter[int] = Counter()
    for reading in readings:
        votes[reading.strip.turn] += round(100 * reading.worth) * (not reading.is_unread)
    return votes.most_common(1)[0][0] if votes.total() else 0
