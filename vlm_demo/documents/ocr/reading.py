"""OCR of a whole page: strengthened, turned upright and read, with a count of what is left."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image, ImageOps

from vlm_demo.documents.ocr import engine
from vlm_demo.documents.ocr.ink import is_faint, measure_ink, strengthened
from vlm_demo.documents.ocr.orientation import upright_turn
from vlm_demo.documents.ocr.recognition import read_strips
from vlm_demo.documents.ocr.scan import Scan, Unread
from vlm_demo.documents.ocr.spacing import respaced
from vlm_demo.documents.ocr.strips import Reading, Strip

_SAMPLE_LINES = 4
_SAMPLE_SHAPE = 10
_CLEARLY_BETTER = 1.5


def read(given: Image.Image) -> Scan:
    image = strengthened(given)
    strips, shows_through = _own_strips(image, given)
    turn = upright_turn(strips, image.size)
    if turn:
        image, given = (each.rotate(turn, expand=True) for each in (image, given))
        strips, _ = _own_strips(image, given)
    readings = read_strips(strips)
    if all(each.is_poor for each in readings):
        ink = measure_ink(given)
        if ink in ("none", "slight") or (ink == "faint" and shows_through):
            return Scan([], image.size, turn, is_blank=True)
    unread = _how_much_is_unread(readings)
    # Where most lines defeat OCR, what it doubts of the others is only chance likeness.
    kept = (each for each in readings if (each.is_sure if unread == "most" else not each.is_noise))
    lines = [respaced(each).as_line() for each in kept if each.text]
    return Scan(lines, image.size, turn, unread)


def _how_much_is_unread(readings: Sequence[Reading]) -> Unread:
    length = sum(each.strip.image.width for each in readings if each.strip.is_line)
    if sum(each.strip.image.width for each in readings if each.is_unread) > length / 2:
        return "most"
    is_doubted = (each.is_unread or (each.strip.is_long and each.is_poor) for each in readings)
    return "some" if any(is_doubted) else None


def _own_strips(image: Image.Image, given: Image.Image) -> tuple[list[Strip], bool]:
    """Without the faint ones if they are the sheet's other side; and whether they are."""
    strips = engine.find_strips(image)
    weak = [each for each in strips if each.is_line and is_faint(given.crop(each.box()))]
    if _are_mirrored(weak):
        return [each for each in strips if not is_faint(given.crop(each.box()))], True
    return strips, False


def _are_mirrored(strips: Sequence[Strip]) -> bool:
    longest = sorted(strips, key=lambda each: -each.image.width)[:_SAMPLE_LINES]
    front = [each.start(_SAMPLE_SHAPE) for each in longest]
    back = [replace(each, image=ImageOps.mirror(each.image)) for each in front]
    as_is = engine.recognise(front)
    if all(each.is_sure for each in as_is):
        return False
    as_is += engine.recognise([each.flipped() for each in front])
    mirrored = engine.recognise([*back, *(each.flipped() for each in back)])
    return _worth(mirrored) > _CLEARLY_BETTER * _worth(as_is)


def _worth(readings: Sequence[Reading]) -> float:
    return sum(each.worth for each in readings if each.is_sure)
