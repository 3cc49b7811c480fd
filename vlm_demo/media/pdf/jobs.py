"""What a worker does with PyMuPDF. Never imported by the app's own process."""

import pkgutil
import re
from collections.abc import Callable
from functools import lru_cache

import pymupdf

from vlm_demo.core.errors import first_line
from vlm_demo.media.geometry import Size, fit_within
from vlm_demo.media.pdf.portfolio import Portfolio, UnreadableError
from vlm_demo.media.pdf.protocol import Action, Failure, Job, Source, Summary
from vlm_demo.media.pdf.text import page_text

_TOP_ZOOM = 300 / 72  # 300 dots an inch
_SMALL_PAGE_SIDE = 2048  # a small page may hold a fine scan, so it can always grow to this
_LONGEST_SIDE = 65_000  # JPEG cannot hold more
_PAGES_TO_GLANCE_AT = 10
_GLANCE_PIXELS = 100_000
_LETTER = (612.0, 792.0)


def run(job: Job) -> object:
    try:
        return _ACTIONS[job.action](_open(job.source), *job.arguments)
    except UnreadableError as error:
        return Failure(error.kind)
    except Exception as error:
        # PyMuPDF wraps MuPDF's reason in an error that tells only the path.
        cause = first_line(error.__cause__ or error)
        return Failure("damaged", re.sub(r"^code=\d+: ", "", cause))
    finally:
        pymupdf.TOOLS.reset_mupdf_warnings()  # they would pile up for the worker's whole life


@lru_cache(maxsize=4)  # the key holds the password, so an unlocked document serves nobody else
def _open(source: Source) -> Portfolio:
    path = source.version.path
    if _is_unicode(str(path)):
        document = pymupdf.open(path, filetype="pdf")
    else:
        document = pymupdf.open(stream=path.read_bytes(), filetype="pdf")
    password = source.password if _is_unicode(source.password) else ""
    return Portfolio(document, password, source.most_bytes)


def _is_unicode(text: str) -> bool:
    """Paths and arguments in an old encoding arrive with surrogates, which MuPDF cannot take."""
    return not re.search("[\ud800-\udfff]", text)


def _summary(document: Portfolio) -> Summary:
    if document.is_repaired and _shows_nothing(document):
        raise ValueError("no page could be recovered")
    return Summary(document.page_count, document.is_repaired, tuple(document.embedded))


def _shows_nothing(document: Portfolio) -> bool:
    """Repairing a cut-off scan can leave pages with nothing on them."""
    pages = range(1, min(document.page_count, _PAGES_TO_GLANCE_AT) + 1)
    return all(set(_render(document, page, _GLANCE_PIXELS)[1]) == {255} for page in pages)


def _size(document: Portfolio, page: int) -> tuple[float, float]:
    box = document[page - 1].rect
    return box.width, box.height


def _sizes(document: Portfolio) -> list[tuple[float, float]]:
    sizes = []
    for page in range(1, document.page_count + 1):
        try:
            sizes.append(_size(document, page))
        except Exception:  # one broken page is reported when it is used, and must not hide the rest
            sizes.append(_LETTER)
    return sizes


def _render(document: Portfolio, page: int, max_pixels: int) -> tuple[Size, bytes]:
    loaded = document[page - 1]
    box = loaded.rect
    longest = max(box.width, box.height)
    zoom = min(max(_TOP_ZOOM, _SMALL_PAGE_SIDE / longest), _LONGEST_SIDE / longest)
    finest = (max(1, round(box.width * zoom)), max(1, round(box.height * zoom)))
    width, height = fit_within(finest, max_pixels)
    # MuPDF rounds outwards, so aim a little short of the last pixel's edge.
    matrix = pymupdf.Matrix((width - 0.01) / box.width, (height - 0.01) / box.height)
    pixmap = loaded.get_pixmap(matrix=matrix, colorspace=pymupdf.csRGB, alpha=False)
    return (pixmap.width, pixmap.height), pixmap.samples


def _text(document: Portfolio, page: int) -> str:
    return page_text(document[page - 1])


def _call(document: Portfolio, page: int, function: str, arguments: dict) -> object:
    return pkgutil.resolve_name(function)(document[page - 1], **arguments)


_ACTIONS: dict[Action, Callable[..., object]] = {
    "summary": _summary,
    "size": _size,
    "sizes": _sizes,
    "render": _render,
    "text": _text,
    "call": _call,
}
