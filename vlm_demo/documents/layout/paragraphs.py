"""Lines of text, parted into columns and joined into paragraphs."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from vlm_demo.documents.layout.blocks import escaped
from vlm_demo.media.file import Word
from vlm_demo.media.geometry import bounds
from vlm_demo.media.pdf.lines import Line
from vlm_demo.media.pdf.rows import TICKED, UNTICKED, are_amounts, gap, rows_of

Spellings = Callable[[], Counter[str]]  # costly, so asked for only when a word is broken

_LETTERS = r"[^\W\d_]+"
_BROKEN = re.compile(r"([^\W\d_]{2,})-$")
_ADDRESS = re.compile(r"@|://|www\.|\w\.[a-z]{2,4}(?:/|\W*$)|^/|/.*/")
_IDEOGRAPH = re.compile("[\u3000-\u9fff\uff00-\uff60]")
_FULL_ROW = 0.75  # of the block's width; after a shorter row, the writer broke the line
_FEWEST_LINES = 4
_MOST_LINES = 400
# In line heights. A label or a page number beside its entry is narrower, and stays on its row.
_PROSE_WIDTH, _NEIGHBOUR_WIDTH = 10, 2.5
_GUTTER = 0.5
_FULL_LINE = 0.85  # of the column's width


def spellings_in(text: str) -> Counter[str]:
    """Each word, and each pair of words with a hyphen between them."""
    folded = text.casefold()
    pairs = re.findall(rf"\b(?=({_LETTERS}-{_LETTERS}))", folded)
    return Counter([*re.findall(_LETTERS, folded), *pairs])


def paragraph(
    lines: Sequence[Line],
    spellings: Spellings = Counter,
    reworded: Callable[[list[Line]], list[Line]] | None = None,
) -> str:
    """With `reworded`, which gives each row its formulas, bold and italics are marked too."""
    left, _, right, _ = bounds([line.box for line in lines])
    rows = rows_of(lines)
    worded = list(map(reworded, _escaped(rows))) if reworded else rows
    text, *rest = (" ".join(line.text for line in row) for row in worded)
    for (above, row), following in zip(itertools.pairwise(rows), rest, strict=True):
        start, _, end, _ = bounds([line.box for line in above])
        if text.endswith("\xad") or _is_broken(text, following, spellings):
            text = text[:-1]
        elif re.search(r"\w-$", text):
            pass
        elif _stands_alone(above) or _stands_alone(row) or end - start < _FULL_ROW * (right - left):
            text += "  \n"
        elif not (re.search(r"\w–$", text) or _IDEOGRAPH.match(text[-1:])):
            text += " "
        text += following
    words = [word for row in worded for line in row for word in line.words if reworded]
    return _emphasised(text.replace("\xad", ""), words)


def _escaped(rows: list[list[Line]]) -> Iterator[list[Line]]:
    whole = " ".join(line.text for row in rows for line in row)
    for row in rows:
        yield [x.part([w._replace(text=escaped(w.text, whole)) for w in x.words]) for x in row]


def _emphasised(text: str, words: list[Word]) -> str:
    """`words` are those of `text`, in order. Bullets and dashes neither begin nor end a stretch."""
    result, done, end = "", 0, 0
    for mark, group in itertools.groupby(
        (w for w in words if re.search(r"[\w$€£]", w.text)), _mark
    ):
        starts = []
        for word in group:
            spelt = word.text.rstrip("-\xad")
            starts.append(text.index(spelt, end))
            end = starts[-1] + len(spelt)
        # Markdown sees no marks between punctuation and a letter, as in a broken word.
        if mark and not re.search(r"\w", text[: starts[0]][-1:] + text[end : end + 1]):
            result += f"{text[done : starts[0]]}{mark}{text[starts[0] : end]}{mark}"
            done = end
    return result + text[done:]


def _mark(word: Word) -> str:
    return "" if word.struck or "*" in word.text else "*" * (2 * word.font.bold + word.font.italic)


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


def split_columns(lines: list[Line], from_the_right: bool = False) -> list[list[Line]]:
    """What is above the columns, the first one, the rest, and what is below."""
    if not 2 * _FEWEST_LINES <= len(lines) <= _MOST_LINES:
        return [lines] if lines else []
    lines = sorted(lines, key=lambda line: line.box[1])
    height = median(line.box[3] - line.box[1] for line in lines)
    best: tuple[int, int, float] | None = None
    for x in sorted({round(line.box[0]) - 1 for line in lines}):
        for start, end in _runs_clear_of(x, _GUTTER * height, lines):
            is_longer = best is None or end - start > best[1] - best[0]
            if is_longer and _are_columns(*_either_side(x, lines[start:end]), height):
                best = start, end, x
    if best is None:
        return [lines]
    start, end, gutter = best
    columns = _either_side(gutter, lines[start:end])
    parts = (lines[:start], *(columns[::-1] if from_the_right else columns), lines[end:])
    return [column for part in parts for column in split_columns(part, from_the_right)]


def _runs_clear_of(x: float, width: float, lines: list[Line]) -> Iterator[tuple[int, int]]:
    start = 0
    for index, line in enumerate(lines):
        if line.box[0] < x and x - width < line.box[2]:
            yield start, index
            start = index + 1
    yield start, len(lines)


def _either_side(x: float, lines: list[Line]) -> tuple[list[Line], list[Line]]:
    return [p for p in lines if p.box[0] < x], [p for p in lines if p.box[0] >= x]


def _are_columns(left: list[Line], right: list[Line], height: float) -> bool:
    if min(len(left), len(right)) < _FEWEST_LINES or are_amounts(right):
        return False
    widths, others = ([p.box[2] - p.box[0] for p in side] for side in (left, right))
    is_prose = median(widths) >= max(_PROSE_WIDTH * height, _FULL_LINE * max(widths))
    return is_prose and median(others) >= _NEIGHBOUR_WIDTH * height
