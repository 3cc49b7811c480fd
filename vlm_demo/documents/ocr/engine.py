"""RapidOCR, with the models that come inside it: they find lines in any script, and read Latin,
Chinese and Japanese."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vlm_demo.core.cgroups import usable_cores
from vlm_demo.core.errors import first_line
from vlm_demo.documents.ocr.strips import OcrError, Piece, Reading, Strip, is_ideographic

_LONGEST_SIDE = 2000
_SHORTEST_SIDE = 736  # the detector enlarges anything narrower, which a long strip cannot afford
_LONGEST_SHAPE = 2.5  # a taller page is searched in overlapping parts, or it would shrink too far
_SHORTEST_PART = 1600
_OVERLAP = 0.1
_LETTER, _IDEOGRAPH = 0.4, 0.8  # their widths, in heights of a strip
_MOST_SIDE_BY_SIDE = 8  # beyond that, pages only wait for the interpreter and fill the memory
_lock = threading.Lock()  # one picture already keeps every core busy
_this_thread = threading.local()


def pages_at_once() -> int:
    return min(_cores(), _MOST_SIDE_BY_SIDE)


@contextmanager
def side_by_side() -> Iterator[None]:
    """For one of `pages_at_once` threads. A page alone leaves cores idle between its steps."""
    _this_thread.shares = pages_at_once() > 1
    try:
        yield
    finally:
        _this_thread.shares = False


def find_strips(image: Image.Image) -> list[Strip]:
    """From the top down. A tall one is turned anticlockwise, which may leave it upside down."""
    step = max(_SHORTEST_PART, image.width)
    if image.height <= max(step, _LONGEST_SHAPE * image.width):
        return list(_detect(image, 0))
    strips = []
    for start in range(0, image.height, step):
        top = max(0, start - int(step * _OVERLAP))
        bottom = min(image.height, start + int(step * (1 + _OVERLAP)))
        found = _detect(image.crop((0, top, image.width, bottom)), top)
        strips += [each for each in found if start <= each.corners[:, 1].mean() < start + step]
    return strips


def recognise(strips: Sequence[Strip]) -> list[Reading]:
    if not strips:
        return []
    with _turn() as engine:
        found = engine.recognize_txt([np.asarray(each.image)[..., ::-1] for each in strips])
    results = zip(strips, found.txts, found.scores, found.word_results, strict=True)
    return [
        Reading(strip, " ".join(text.split()), float(score), tuple(_characters(strip, places)))
        for strip, text, score, places in results
    ]


def _detect(image: Image.Image, top: int) -> Iterator[Strip]:
    darkest, lightest = image.convert("L").getextrema()
    if darkest == lightest:
        return
    canvas, scale = _on_canvas(image)
    pixels = np.ascontiguousarray(np.asarray(canvas)[..., ::-1])
    with _turn() as engine:
        from rapidocr.main import RapidOCRError

        try:
            crops, found = engine.detect_and_crop(pixels, {})
        except RapidOCRError:  # its way to say that there is no text
            return
    for crop, corners in zip(crops, found.boxes, strict=True):
        width, height = (np.linalg.norm(corners[side] - corners[0]) for side in (1, 3))
        turn = 90 if height > width and crop.shape[1] >= 1.5 * crop.shape[0] else 0
        on_page = np.roll(corners / scale + (0, top), -turn // 90, axis=0)
        yield Strip(Image.fromarray(crop[..., ::-1]), on_page, turn)


def _characters(strip: Strip, places: Any) -> Iterator[Piece]:
    for word, columns in zip(places.words, places.word_cols, strict=True):
        for character, column in zip(word, columns, strict=True):
            middle = (column + 0.5) / places.line_txt_len
            width = _IDEOGRAPH if is_ideographic(character) else _LETTER
            half = width / 2 * strip.image.height / strip.image.width
            yield character, max(0.0, middle - half), min(1.0, middle + half)


def _cores() -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(wanted)) if wanted.isdecimal() else usable_cores()


@contextmanager
def _turn() -> Iterator[Any]:
    if getattr(_this_thread, "shares", False):
        with _places():  # however many documents are being read
            with _lock:  # the pages share whatever cores are left over
                engine = _engine(_cores() - pages_at_once() + 1, line_by_line=True)
            yield engine
    else:
        with _lock:
            yield _engine(_cores())


@cache
def _places() -> threading.Semaphore:
    return threading.Semaphore(pages_at_once())


@cache
def _engine(cores: int, line_by_line: bool = False) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    params: dict[str, Any] = {
        "Global.log_level": "critical",
        "Global.return_word_box": True,
        "Global.use_vertical_padding": False,
    }
    if line_by_line:  # on one core, that takes half the time and memory of a padded batch
        params["Rec.rec_batch_num"] = 1
    # Its threads spin while they wait, so there must be no more than may really run.
    if cores < (os.cpu_count() or 1):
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
