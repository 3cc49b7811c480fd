"""Right-to-left text, from the order in which it stands to the order in which it is read."""

import re
import unicodedata
from collections.abc import Sequence

RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
# One letter for each of Unicode's classes that matter here; the rest are neutral.
_CLASSES = {"L": "L", "R": "R", "AL": "A", "EN": "9", "AN": "9", "CS": ",", "ES": "-", "ET": "%"}
_LATIN_RUN = "L(?:[^RA]*[L9])?%*"
_AMONG_HEBREW = re.compile(f"{_LATIN_RUN}|%*9+(?:[,-]9+)*%*|.")
_AMONG_ARABIC = re.compile(f"{_LATIN_RUN}|9+(?:,9+)*%*|.")  # a sign does not join Arabic numbers
_AMONG_LATIN = re.compile("[RA](?:[^L]*[RA])?|.")
_OPENS_BACKWARDS = re.compile(r"(?<!\S)[)\]}](?=\w)")
_CLOSES_BACKWARDS = re.compile(r"(?<=[^\s(\[{])[(\[{](?=[.,:;،؛!?]*(?:\s|$))")
_STOP_FIRST = re.compile(r" *\.(?!\d{1,2} *$)[^.]")
_MIRRORED = str.maketrans("()[]{}", ")(][}{")


def leans_right(text: str) -> bool:
    """Whether most of the letters are of a right-to-left script."""
    if not RIGHT_TO_LEFT.search(text):
        return False
    classes = "".join(map(_class, text))
    return classes.count("R") + classes.count("A") > classes.count("L")


def is_reordered(line: str, page_leans_right: bool) -> bool:
    """A sentence's last line may hold only a number or a Latin word, with the stop on its left."""
    return bool(RIGHT_TO_LEFT.search(line) or (page_leans_right and _STOP_FIRST.match(line)))


def logical_order(glyphs: Sequence[str], page_leans_right: bool) -> list[int]:
    """Indices into a line's glyphs, which are given from left to right."""
    classes = "".join("".join(map(_class, glyph)).strip()[-1:] or " " for glyph in glyphs)
    letters = re.sub("[^LRA]", "", classes) if re.search("[RA]", classes) else "R"
    votes = [letters[0] != "L", letters[-1] != "L", leans_right("".join(glyphs))]
    if sum(votes) + 1.5 * page_leans_right > 2:
        return _from_the_right(classes, 0, len(classes))
    runs = _AMONG_LATIN.finditer(classes)
    return [index for run in runs for index in _from_the_right(classes, *run.span())]


def facing_inwards(word: str) -> str:
    """Some programs store a bracket by its meaning, and others by its mirrored shape."""
    for pattern in (_OPENS_BACKWARDS, _CLOSES_BACKWARDS):
        word = pattern.sub(lambda found: found[0].translate(_MIRRORED), word)
    return word


def _from_the_right(classes: str, start: int, end: int) -> list[int]:
    runs = (_AMONG_ARABIC if "A" in classes else _AMONG_HEBREW).finditer(classes, start, end)
    return [index for run in reversed(list(runs)) for index in range(*run.span())]


def _class(character: str) -> str:
    return _CLASSES.get(unicodedata.bidirectional(character), " ")
