"""olmOCR's anchor text: where a page's pictures and runs of text lie, within a budget."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from vlm_demo.documents.layout.blocks import touching
from vlm_demo.documents.page_text import needs_ocr
from vlm_demo.media.file import MediaFile
from vlm_demo.media.geometry import Box, bounds
from vlm_demo.media.pdf.file import PdfFile

BUDGET = 6000  # characters

_LONGEST_RUN = 250
_TOUCHING = 0.5  # points
_MOST_PICTURES = 500  # merging compares every pair
_ESCAPES = str.maketrans({"[": r"\[", "]": r"\]", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_STRAIGHT_QUOTES = str.maketrans("‘’‚‛“”„‟", "''''\"\"\"\"")


@dataclass(frozen=True)
class Placed:
    """In PDF points from the bottom left, before any /Rotate."""

    corner: tuple[float, float]  # the MediaBox's upper right
    pictures: tuple[Box, ...] = ()
    runs: tuple[tuple[float, float, str], ...] = ()


@dataclass(frozen=True)
class _Entry:
    box: Box
    line: str


def placed_on(media: MediaFile, page: int) -> Placed:
    if not isinstance(media, PdfFile):
        width, height = media.size(page)
        return Placed((width, height), ((0, 0, width, height),))
    placed = media.run("vlm_demo.documents.anchor:locate", page)
    return replace(placed, runs=()) if needs_ocr(media.survey(page)) == "nonsense" else placed


def locate(page: Any) -> Placed:
    """Runs only in a PDF worker, on a `pymupdf.Page`."""
    import pymupdf

    from vlm_demo.media.pdf.text import read_sheet

    # MuPDF's own matrix for this leaves out the CropBox of a rotated page.
    left, top = page.cropbox.x0, page.mediabox.y1 - page.cropbox.y0
    sheet = read_sheet(page)
    unrotated = ~sheet.upright * page.derotation_matrix
    runs = []
    for line in sheet.lines:
        x, y = pymupdf.Point(line.box[0], line.baseline) * unrotated
        runs.append((left + x, top - y, line.text))
    boxes = [picture["bbox"] for picture in page.get_image_info()[:_MOST_PICTURES]]
    pictures = tuple((left + x0, top - y1, left + x1, top - y0) for x0, y0, x1, y1 in boxes)
    return Placed((page.mediabox.x1, page.mediabox.y1), pictures, tuple(runs))


def anchor_text(placed: Placed, budget: int = BUDGET) -> str:
    heading = "Page dimensions: {:.1f}x{:.1f}\n".format(*placed.corner)
    pictures = [
        _Entry(box, "[Image {:.0f}x{:.0f} to {:.0f}x{:.0f}]\n".format(*box))
        for box in map(bounds, touching(placed.pictures, _touch))
    ]
    runs = [
        _Entry((x, y, x, y), f"[{x:.0f}x{y:.0f}]{text}\n")
        for x, y, raw in placed.runs
        if (text := _cleaned(raw))
    ]
    entries, room = [*pictures, *runs], budget - len(heading)
    if sum(len(entry.line) for entry in entries) > room:
        entries = _selection([*_outermost(pictures), *_outermost(runs)], entries, room)
    return heading + "".join(entry.line for entry in entries)


def _selection(first: list[_Entry], entries: list[_Entry], room: int) -> list[_Entry]:
    """olmOCR draws at random. A hash scatters the choice as evenly, and repeatably."""
    scattered = sorted(entries, key=lambda entry: hashlib.sha256(entry.line.encode()).digest())
    chosen = []
    for entry in dict.fromkeys([*first, *scattered]):
        room -= len(entry.line)
        if room < 0:
            break
        chosen.append(entry)
    return sorted(chosen, key=lambda entry: entry.box[:2])


def _outermost(entries: list[_Entry]) -> list[_Entry]:
    if not entries:
        return []
    picks = enumerate((min, min, max, max))
    return [pick(entries, key=lambda entry: entry.box[side]) for side, pick in picks]


def _touch(a: Box, b: Box) -> bool:
    return all(max(a[i], b[i]) - min(a[i + 2], b[i + 2]) <= _TOUCHING for i in (0, 1))


def _cleaned(text: str) -> str:
    text = text.strip().translate(_STRAIGHT_QUOTES).translate(_ESCAPES)
    if len(text) <= _LONGEST_RUN:
        return text
    end = _LONGEST_RUN // 2 - 3
    head, tail = text[:end], text[-end:]
    return f"{head.rpartition(' ')[0] or head} ... {tail.partition(' ')[2] or tail}"
