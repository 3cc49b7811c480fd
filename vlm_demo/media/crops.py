"""A region of a page, cut out for a person to read."""

from PIL import Image, ImageDraw

from vlm_demo.media.file import MediaFile
from vlm_demo.media.geometry import Box

_PAGE_PIXELS = 4_000_000
# As shares of the page's width:
_MARGIN = 0.035  # a line or two of what stands around the region
_LEAST_WIDTH = 0.5  # so that a lone value comes with the words beside it
_OUTLINE = "#ea580c"


def surroundings(box: Box, shape: float) -> Box:
    """What a crop shows of a page whose width over its height is `shape`."""
    left, top, right, bottom = box
    width = min(1, max(right - left + 2 * _MARGIN, _LEAST_WIDTH))
    start = min(max((left + right - width) / 2, 0), 1 - width)
    return start, max(0, top - _MARGIN * shape), start + width, min(1, bottom + _MARGIN * shape)


def marked_crop(media: MediaFile, page: int, box: Box) -> Image.Image:
    """The box, in fractions of the upright page, outlined within its surroundings."""
    image = media.picture(page, _PAGE_PIXELS).copy()
    line = max(2, image.width // 500)
    left, top, right, bottom = _in_pixels(box, image)
    # OCR's boxes can end inside a word's first and last letters.
    around = left - 5 * line, top - 2 * line, right + 5 * line, bottom + 2 * line
    ImageDraw.Draw(image).rectangle(around, outline=_OUTLINE, width=line)
    return cut(image, surroundings(box, image.width / image.height))


def cut(image: Image.Image, box: Box) -> Image.Image:
    return image.crop(_in_pixels(box, image))


def _in_pixels(box: Box, image: Image.Image) -> tuple[int, int, int, int]:
    """Never empty."""
    left, top, right, bottom = (
        round(edge * side) for edge, side in zip(box, image.size * 2, strict=True)
    )
    return left, top, max(right, left + 1), max(bottom, top + 1)
