"""Lines of text, joined into a paragraph."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence

from vlm_demo.media.pdf.lines import Line, bounds
from vlm_demo.media.pdf.rows import TICKED, UNTICKED, gap, rows_of

Spellings = Callable[[], Counter[str]]  # costly, so asked for only when a word is broken

_LETTERS = r"[^\W\d_]+"
_BROKEN = re.compile(r"([^\W\d_]{2,})-$")
_ADDRESS = re.compile(r"@|://|www\.|\w\.[a-z]{2,4}(?:/|\W*$)|^/|/.*/")
_IDEOGRAPH = re.compile("[\u3000-\u9fff\uff00-\uff60]")
_FULL_ROW = 0.75  # of the block's width; after a shorter row, the writer broke the line


def spellings_in(text: str) -> Counter[str]:
    """Each word, and each pair of words with a hyphen between them."""
    folded = text.casefold()
    pairs = re.findall(rf"\b(?=({_LETTERS}-{_LETTERS}))", folded)
    return Counter([*re.findall(_LETTERS, folded), *pairs])


def paragraph(lines: Sequence[Line], spellings: Spellings = Counter) -> str:
    left, _, right, _ = bounds([line.box for line in lines])
    rows = rows_of(lines)
    text = _text(rows[0])
    for above, row in itertools.pairwise(rows):
        start, _, end, _ = bounds([line.box for line in above])
        following = _text(row)
        if text.endswith("\xad") or _is_broken(text, following, spellings):
            text = text[:-1]
        elif re.search(r"\w-$", text):
            pass
        elif _stands_alone(above) or _stands_alone(row) or end - start < _FULL_ROW * (right - left):
            text += "  \n"
        elif not (re.search(r"\w–$", text) or _IDEOGRAPH.match(text[-1:])):
            text += " "
        text += following
    return text.replace("\xad", "")


def _text(row: list[Line]) -> str:
    return " ".join(line.text for line in row)


def _stands_alone(row: list[Line]) -> bool:
    """A choice on a form, or a row with a wide gap in it, such as a label and its value."""
    _, top, _, bottom = bounds([line.box for line in row])
    is_tabbed = any(gap(a, b) > bottom - top for a, b in itertools.pairwise(row))
    return is_tabbed or any(line.text in (TICKED, UNTICKED) for line in row)


def _is_broken(text: str, following: str, spellings: Spellings) -> bool:
    """Whether a hyphen at the end of `text` is there only because the line ends."""
    before, after = text.split()[-1], following.split()[0]
    head, tail = _BROKEN.search(before), re.match(_LETTERS, after)
    if not (head and tail and after[0].islower()) or _ADDRESS.search(before + after):
        return False
    solid, hyphened = (spellings()[f"{head[1]}{x}{tail[0]}".casefold()] for x in ("", "-"))
    if solid == hyphened:
        return "-" not in before[:-1] + after.rstrip("-")  # as in state-of-the-art
    return solid > hyphened
