"""OCR of a page that may lie on its side or upside down, at the usual cost when it does not."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from PIL import Image

from vlm_demo.core.errors import first_line
from vlm_demo.documents import ocr
from vlm_demo.documents.ocr import Line
from vlm_demo.documents.words import Box, Word, as_fractions

_SAMPLE_LINES = 7
_LINE_SHAPE = 1.5  # a squarer box does not show which way its text runs
_SAMPLE_SHAPE = 4  # the classifier squeezes a longer strip
_lock = threading.Lock()


@dataclass(frozen=True)
class Reading:
    lines: list[Line]  # on the upright picture
    size: tuple[int, int]  # of the upright picture
    turn: int = 0  # degrees anticlockwise that made it upright

    def on_page(self, box: Box) -> Box:
        """In fractions of the picture as it was given."""
        left, top, right, bottom = as_fractions(box, *self.size)
        for _ in range(self.turn // 90):
            left, top, right, bottom = 1 - bottom, left, 1 - top, right
        return left, top, right, bottom


def read_page(image: Image.Image) -> Reading:
    """Raises `OcrError`."""
    lines = ocr.read_lines(image)
    try:
        turn = _likely_turn(image, lines)
        return _read_turned(image, turn) if turn else Reading(lines, image.size)
    except ocr.OcrError:
        raise
    except Exception as error:
        raise ocr.OcrError(f"OCR failed ({first_line(error)}); check the free memory.") from error


def _read_turned(image: Image.Image, turn: int) -> Reading:
    from vlm_demo.documents.layout.scans import read_upright  # loads numpy

    scan = read_upright(image.rotate(turn, expand=True))  # which corrects a wrong guess
    lines = [_with_true_words(line) for line in scan.lines]
    return Reading(lines, scan.image.size, (turn + scan.turn) % 360)


def _with_true_words(line: Line) -> Line:
    """A line that was proofread, or read in parts, has stale words or none."""
    if "".join(word.text for word in line.words) == "".join(line.text.split()):
        return line
    return replace(line, words=(Word(line.text, line.box),))


def _likely_turn(image: Image.Image, lines: Sequence[Line]) -> int:
    wide: list[Line] = []
    tall: list[Line] = []
    for line in sorted(lines, key=lambda line: -len(line.text)):
        left, top, right, bottom = line.box
        if right - left > _LINE_SHAPE * (bottom - top):
            wide.append(line)
        elif bottom - top > _LINE_SHAPE * (right - left) and len(line.text) > 2:
            tall.append(line)
    sideways = sum(len(line.text) for line in tall) > sum(len(line.text) for line in wide)
    turn, sample = (90, tall) if sideways else (0, wide)
    strips = [image.crop(line.box).rotate(turn, expand=True) for line in sample[:_SAMPLE_LINES]]
    return turn + 180 if strips and _are_upside_down(strips) else turn


def _are_upside_down(strips: Sequence[Image.Image]) -> bool:
    import numpy as np

    starts = (s.crop((0, 0, min(s.width, _SAMPLE_SHAPE * s.height), s.height)) for s in strips)
    with _lock:
        _, found = _classifier().cls_and_rotate(
            [np.array(s.convert("RGB"))[..., ::-1] for s in starts]
        )
    return bool(sum(score if label == "180" else -score for label, score in found.cls_res) > 0)


@cache
def _classifier() -> Any:
    """RapidOCR turns each line over as it reads, but does not tell which it turned."""
    from rapidocr import RapidOCR

    return RapidOCR(params={"Global.log_level": "critical"})  # loads only the model that is used
