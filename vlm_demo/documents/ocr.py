"""Reading the text in a picture, with the models that come inside RapidOCR."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from PIL import Image, ImageOps

from vlm_demo.core.cgroups import usable_cores
from vlm_demo.core.errors import VlmDemoError, first_line
from vlm_demo.documents.words import Box, Word

_LONGEST_SIDE = 2000
_SHORTEST_SIDE = 736  # the detector enlarges anything narrower, which a long strip cannot afford
_lock = threading.Lock()  # one picture already keeps every core busy


class OcrError(VlmDemoError):
    """OCR cannot run on this machine, or failed on a picture."""


@dataclass(frozen=True)
class Line:
    text: str
    box: Box  # in pixels, like the words' boxes
    confidence: float  # from 0.5 to 1
    words: tuple[Word, ...]  # what stands between spaces; in Chinese and Japanese, characters


def read_lines(image: Image.Image) -> list[Line]:
    """The lines of text, from the top down. Thread-safe; raises `OcrError`."""
    darkest, lightest = image.convert("L").getextrema()
    if darkest == lightest:
        return []
    canvas, scale = _on_canvas(image)
    with _lock:
        engine = _engine()
        try:
            found = engine(canvas)
        except Exception as error:
            raise OcrError(f"OCR failed ({first_line(error)}); check the free memory.") from error
    if not getattr(found, "txts", None):
        return []
    # RapidOCR leaves out the entry of a line that has no word boxes, which shifts the rest.
    aligned = len(found.word_results) == len(found.txts)
    lines = []
    for index, text in enumerate(found.txts):
        box = _bounds(found.boxes[index], scale)
        words = tuple(_words(text, found.word_results[index], scale)) if aligned else ()
        lines.append(
            Line(text.strip(), box, float(found.scores[index]), words or (Word(text, box),))
        )
    return lines


@cache
def _engine() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    params: dict[str, Any] = {"Global.log_level": "critical", "Global.return_word_box": True}
    if (cores := usable_cores()) < (os.cpu_count() or 1):
        params["EngineConfig.onnxruntime.intra_op_num_threads"] = cores
    try:
        from rapidocr import RapidOCR

        return RapidOCR(params=params)
    except Exception as error:
        cause = first_line(error)
        # Another package may have put the desktop build of OpenCV over the headless one.
        package = "opencv-python-headless" if "libg" in cause.lower() else "rapidocr"
        raise OcrError(
            f"OCR cannot run ({cause}); run `pip install --force-reinstall {package}`."
        ) from error


def _on_canvas(image: Image.Image) -> tuple[Image.Image, float]:
    """The picture at a bounded size, with white added to the right of or below a narrow one."""
    scale = min(1.0, _LONGEST_SIDE / max(image.size))
    size = (math.ceil(image.width * scale), math.ceil(image.height * scale))
    scaled = image.convert("RGB").resize(size, Image.Resampling.LANCZOS)
    least = min(_SHORTEST_SIDE, max(size) // 2)
    padding = (0, 0, max(0, least - size[0]), max(0, least - size[1]))
    return ImageOps.expand(scaled, padding, "white"), scale


def _words(text: str, pieces: Sequence[Any], scale: float) -> Iterator[Word]:
    """RapidOCR's pieces are words or single characters; join those that no space divides."""
    word, position = "", 0
    corners: list[Sequence[float]] = []
    for piece, _, piece_corners in pieces:
        start = text.find(piece, position)
        if not piece.strip() or start < 0:
            continue
        if word and (start > position or _is_ideographic(piece) or _is_ideographic(word)):
            yield Word(word, _bounds(corners, scale))
            word, corners = "", []
        word += piece
        corners += piece_corners
        position = start + len(piece)
    if word:
        yield Word(word, _bounds(corners, scale))


def _is_ideographic(text: str) -> bool:
    return "\u2e80" <= text[-1] <= "\u9fff"


def _bounds(corners: Sequence[Sequence[float]], scale: float) -> Box:
    xs, ys = ([float(corner[axis]) / scale for corner in corners] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)
