"""OCR of a whole page: turned upright, and with doubtful lines read again."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vlm_demo.documents import ocr
from vlm_demo.documents.ocr import Line

_LONGEST_SHAPE = 2.5  # a taller page is read in overlapping parts, or it would shrink too far
_SHORTEST_PART = 1600
_OVERLAP = 0.1
_SAMPLE_LINES = 6
_SAMPLE_SHAPE = 12  # the start of a line is enough to tell which way up it is
_CLEARLY_BETTER = 1.2
_SURE = 0.9
_NOISE = 0.6
_WORD_GAP = 2  # times the usual gap between letters
_NARROWEST_SPACE = 0.15  # of the line's height
_RUN_TOGETHER = re.compile(r"[A-Z]{6,}|[A-Za-z]{18,}")
_lock = threading.Lock()


@dataclass(frozen=True)
class Scan:
    image: Image.Image  # upright
    lines: list[Line]
    turn: int = 0  # degrees anticlockwise


def read_upright(image: Image.Image) -> Scan:
    lines = _read_in_parts(image)
    if turn := _upright_turn(image, lines):
        image = image.rotate(turn, expand=True)
        lines = _read_in_parts(image)
    return Scan(image, _proofread(image, lines), turn)


def read_as_it_is(image: Image.Image) -> Scan:
    return Scan(image, _proofread(image, _read_in_parts(image)))


def has_no_text_of_its_own(image: Image.Image) -> bool:
    """Whether slight marks are no text, or the mirrored text of the sheet's other side."""
    front = ImageOps.autocontrast(image.convert("L"))
    sure, mirrored = (
        sum(len(line.text) for line in _read_in_parts(side) if line.confidence > _SURE)
        for side in (front, ImageOps.mirror(front))
    )
    return not sure or sure < mirrored


def _read_in_parts(image: Image.Image) -> list[Line]:
    step = max(_SHORTEST_PART, image.width)
    if image.height <= max(step, _LONGEST_SHAPE * image.width):
        return ocr.read_lines(image)
    lines = []
    for start in range(0, image.height, step):
        top = max(0, start - int(step * _OVERLAP))
        bottom = min(image.height, start + int(step * (1 + _OVERLAP)))
        for line in ocr.read_lines(image.crop((0, top, image.width, bottom))):
            box = (line.box[0], line.box[1] + top, line.box[2], line.box[3] + top)
            if start <= (box[1] + box[3]) / 2 < start + step:
                lines.append(replace(line, box=box, words=()))
    return lines


def _upright_turn(image: Image.Image, lines: Sequence[Line]) -> int:
    """The lines' shapes leave two turns, and the recogniser reads far more after the right one."""
    long = sorted((line for line in lines if len(line.text) > 2), key=lambda line: -len(line.text))
    tall, wide = [x for x in long if _is_tall(x)], [x for x in long if not _is_tall(x)]
    sideways = sum(len(x.text) for x in tall) > sum(len(x.text) for x in wide)
    first = 90 if sideways else 0
    sample = (tall if sideways else wide)[:_SAMPLE_LINES]
    strips = [image.crop(line.box).rotate(first, expand=True) for line in sample]
    strips = [s.crop((0, 0, min(s.width, _SAMPLE_SHAPE * s.height), s.height)) for s in strips]
    as_is, flipped = (
        sum(len(text) * score**4 for text, score in _recognise([s.rotate(turn) for s in strips]))
        for turn in (0, 180)
    )
    return first + 180 if flipped > as_is * (1 if sideways else _CLEARLY_BETTER) else first


def _proofread(image: Image.Image, lines: list[Line]) -> list[Line]:
    """RapidOCR turns some upright lines over, and misses the spaces between capitals."""
    lines = list(lines)
    for index, line in enumerate(lines):
        if _is_tall(line):
            continue
        if line.confidence < _SURE:
            [(text, score)] = _recognise([image.crop(line.box)])
            if score > line.confidence:
                line = replace(line, text=text, confidence=score)
        if _RUN_TOGETHER.search(line.text):
            line = replace(line, text=_respaced(line.text, image.crop(line.box)))
        lines[index] = line
    return [line for line in lines if line.text.strip() and line.confidence >= _NOISE]


def _respaced(text: str, strip: Image.Image) -> str:
    """Adds a space at each wide gap in the ink, found by the letters on either side of it."""
    cuts = _word_gaps(strip)
    if len(cuts) <= text.count(" "):
        return text
    parts = [strip.crop((a, 0, b, strip.height)) for a, b in pairwise([0, *cuts, strip.width])]
    for (before, _), (after, _) in pairwise(_recognise(parts)):
        end, start = before[-3:], after[:3]
        if end.isalpha() and start.isalpha() and text.count(end + start) == 1:
            text = text.replace(end + start, f"{end} {start}")
    return text


def _word_gaps(strip: Image.Image) -> list[int]:
    """The middle of each gap that is much wider than those between the letters."""
    grey = np.asarray(strip.convert("L"), dtype=np.float32)
    band = grey[len(grey) // 4 : len(grey) - len(grey) // 4]  # clear of the neighbouring lines
    contrast = np.abs(band - np.median(grey))
    inked = np.flatnonzero((contrast > contrast.max() / 2).any(axis=0))
    steps = np.diff(inked)
    if not (steps > 1).any():
        return []
    least = max(_WORD_GAP * np.median(steps[steps > 1]), _NARROWEST_SPACE * strip.height)
    return [int(inked[n] + steps[n] // 2) for n in np.flatnonzero(steps > least)]


def _is_tall(line: Line) -> bool:
    left, top, right, bottom = line.box
    return bottom - top > right - left


def _recognise(strips: Sequence[Image.Image]) -> list[tuple[str, float]]:
    """Each strip's text and confidence, read as it lies; `read_lines` would turn it at will."""
    if not strips:
        return []
    with _lock:
        found = _recogniser().recognize_txt([np.array(s.convert("RGB"))[..., ::-1] for s in strips])
    return [(text.strip(), float(x)) for text, x in zip(found.txts, found.scores, strict=True)]


@cache
def _recogniser() -> Any:
    from rapidocr import RapidOCR  # known to import, as `read_lines` has found the strips

    return RapidOCR(params={"Global.log_level": "critical"})
