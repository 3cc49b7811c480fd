"""Pages with marks on them, and regions cut out of pages, as HTML."""

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.media.crops import marked_crop, surroundings
from vlm_demo.media.geometry import Box
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.tray import Tray

_LEGIBLE_PAGE = 500, 700  # in CSS pixels: a page that fills less than this is hard to read


def placed(box: Box) -> str:
    left, top, right, bottom = box
    return f"left:{left:.2%};top:{top:.2%};width:{right - left:.2%};height:{bottom - top:.2%}"


def sheet_html(url: str, shape: float, alt: str, drawn: str) -> str:
    picture = f'<img src="{url}" alt="{plain(alt)}">'
    return f'<div class="sheet" style="--shape:{shape:.4f}">{picture}{drawn}</div>'


def crop_html(tray: Tray, file: Attachment, page: int, box: Box, alt: str = "") -> str | None:
    """It scrolls where it would otherwise be too small. None if the file is locked or gone."""
    try:
        media = tray.media(file)
        width, height = media.size(page)
    except VlmDemoError:
        return None
    url = tray.previews.url(file.digest, ("crop", page, box), lambda: marked_crop(media, page, box))
    shape = width / height
    left, top, right, bottom = surroundings(box, shape)
    least = (right - left) * min(_LEGIBLE_PAGE[0], _LEGIBLE_PAGE[1] * shape)
    if box == (0, 0, 1, 1):  # with no one part to be read, it is better seen whole
        least /= 2
    sheet = url and sheet_html(url, shape * (right - left) / (bottom - top), alt, "")
    return sheet and f'<div class="crop" style="--least:{least:.0f}px">{sheet}</div>'
