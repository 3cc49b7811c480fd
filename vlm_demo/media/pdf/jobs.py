"""Opening a PDF, with the files inside it, and rendering its pages. Runs only in a worker."""

import pkgutil
import re
from collections.abc import Iterator
from functools import lru_cache

import pymupdf
from pymupdf import mupdf

from vlm_demo.core.errors import first_line
from vlm_demo.media.geometry import Size, fit_within
from vlm_demo.media.page_ranges import name_pages
from vlm_demo.media.pdf.workers import PdfJob, PdfSource, UnreadableError

_TOP_ZOOM = 300 / 72  # 300 dots an inch
_SMALL_PAGE_SIDE = 2048  # a small page may hold a fine scan, so it can always grow to this
_LONGEST_SIDE = 65_000  # JPEG cannot hold more
_PAGES_TO_GLANCE_AT = 10
_GLANCE_PIXELS = 100_000
_LETTER = (612.0, 792.0)
_MOST_NAMED = 100
_PROBLEMS = {
    "locked": "locked",
    "xfa": "a dynamic XFA form",
    "large": "past the limit on a file's size",
}
# Paths and arguments in an old encoding arrive with surrogates, which MuPDF cannot take.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Portfolio:
    """A document's own pages and then, if it is a portfolio, those of each PDF inside it.

    They stay separate documents: merging would switch hidden layers on and mix up form fields.
    """

    def __init__(self, source: PdfSource) -> None:
        self._password = "" if _SURROGATE.search(source.password) else source.password
        self._bytes_left = source.most_bytes
        self.parts: list[tuple[pymupdf.Document, range]] = []  # each with its pages, from 1
        self.page_count = 0
        self.files_read: list[str] = []
        self.files_unread: list[str] = []
        path = source.version.path
        if _SURROGATE.search(str(path)):
            document = pymupdf.open(stream=path.read_bytes(), filetype="pdf")
        else:
            document = pymupdf.open(path, filetype="pdf")
        self._add_pages(document)
        self._add_files(document)

    def page(self, number: int) -> pymupdf.Page:
        document, pages = next(part for part in self.parts if number in part[1])
        return document[number - pages.start]

    def _add_pages(self, document: pymupdf.Document) -> range:
        if not document.is_pdf:  # MuPDF goes by the contents, and reads many other formats
            raise ValueError("it only resembles a PDF")
        if document.needs_pass and not document.authenticate(self._password):
            raise UnreadableError("locked")
        if _entry(document, "NeedsRendering").pdf_to_bool():  # its pages are only a placeholder
            raise UnreadableError("xfa")
        if document.page_count:
            document.load_page(0)  # some damage is noticed, and repaired, only now
        first = self.page_count + 1
        self.page_count += document.page_count
        self.parts.append((document, range(first, self.page_count + 1)))
        return self.parts[-1][1]

    def _add_files(self, document: pymupdf.Document) -> None:
        is_portfolio = _entry(document, "Collection").pdf_is_dict()
        for name, specification in _embedded_files(document):
            shown = " ".join(name.split())[:200]
            try:
                inner = self._open(name, specification) if is_portfolio else None
                pages = range(0) if inner is None else self._add_pages(inner)
            except Exception as error:  # one bad file must not cost the others
                why = _PROBLEMS[error.problem] if isinstance(error, UnreadableError) else "damaged"
                self.files_unread.append(f"{shown} ({why})")
                continue
            if pages:
                self.files_read.append(f"{shown} ({name_pages(pages)})")
            else:
                self.files_unread.append(shown)
            if inner is not None:
                self._add_files(inner)

    def _open(self, name: str, specification: mupdf.PdfObj) -> pymupdf.Document | None:
        data = b""
        if self._bytes_left > 0:
            data = mupdf.pdf_load_embedded_file_contents(specification).fz_buffer_extract()
        self._bytes_left -= len(data)
        if self._bytes_left <= 0:
            raise UnreadableError("large")
        is_pdf = data.startswith(b"%PDF-") or name.lower().endswith(".pdf")
        return pymupdf.open(stream=data, filetype="pdf") if is_pdf else None


# The key holds the password, so an unlocked document serves nobody else.
_opened = lru_cache(maxsize=4)(Portfolio)


def run(job: PdfJob) -> object:
    """The job's result, or an `UnreadableError`."""
    try:
        portfolio = _opened(job.source)
        subject = portfolio if job.page is None else portfolio.page(job.page)
        return pkgutil.resolve_name(job.function)(subject, **job.arguments)
    except UnreadableError as error:
        return error
    except Exception as error:
        # PyMuPDF wraps MuPDF's reason in an error that tells only the path.
        cause = first_line(error.__cause__ or error)
        return UnreadableError("damaged", re.sub(r"^code=\d+: ", "", cause))
    finally:
        pymupdf.TOOLS.reset_mupdf_warnings()  # they would pile up for the worker's whole life


def summary(portfolio: Portfolio) -> tuple[int, list[str]]:
    """The number of pages, and notes that go on from the file's name."""
    notes = []
    if any(document.is_repaired for document, _ in portfolio.parts):
        # Repairing a cut-off scan can leave pages with nothing on them.
        pages = map(portfolio.page, range(1, min(portfolio.page_count, _PAGES_TO_GLANCE_AT) + 1))
        if all(set(render(page, _GLANCE_PIXELS)[1]) == {255} for page in pages):
            raise ValueError("no page could be recovered")
        notes.append("is damaged and was repaired; parts of it may be missing.")
    if read := _listed(portfolio.files_read):
        notes.append(f"is a portfolio, and its files follow its cover: {read}.")
    if portfolio.files_unread:
        notes.append(
            f"has attachments that were not read: {_listed(portfolio.files_unread)}."
            " To use one, save it as a file of its own."
        )
    return portfolio.page_count, notes


def size(page: pymupdf.Page) -> tuple[float, float]:
    return page.rect.width, page.rect.height


def sizes(portfolio: Portfolio) -> list[tuple[float, float]]:
    found = []
    for number in range(1, portfolio.page_count + 1):
        try:
            found.append(size(portfolio.page(number)))
        except Exception:  # one broken page is reported when it is used, and must not hide the rest
            found.append(_LETTER)
    return found


def render(page: pymupdf.Page, max_pixels: int) -> tuple[Size, bytes]:
    box = page.rect
    longest = max(box.width, box.height)
    zoom = min(max(_TOP_ZOOM, _SMALL_PAGE_SIDE / longest), _LONGEST_SIDE / longest)
    finest = (max(1, round(box.width * zoom)), max(1, round(box.height * zoom)))
    width, height = fit_within(finest, max_pixels)
    # MuPDF rounds outwards, so aim a little short of the last pixel's edge.
    matrix = pymupdf.Matrix((width - 0.01) / box.width, (height - 0.01) / box.height)
    pixmap = page.get_pixmap(matrix=matrix, colorspace=pymupdf.csRGB, alpha=False)
    return (pixmap.width, pixmap.height), pixmap.samples


def _entry(document: pymupdf.Document, name: str) -> mupdf.PdfObj:
    trailer = mupdf.pdf_trailer(mupdf.pdf_specifics(document.this))
    return mupdf.pdf_dict_getp(trailer, f"Root/{name}")


def _embedded_files(document: pymupdf.Document) -> Iterator[tuple[str, mupdf.PdfObj]]:
    """PyMuPDF's own list misses a name tree with branches, which large portfolios have."""
    pdf = mupdf.pdf_specifics(document.this)
    tree = mupdf.pdf_load_name_tree(pdf, mupdf.PdfObj("EmbeddedFiles"))
    for index in range(tree.pdf_dict_len()):
        specification = tree.pdf_dict_get_val(index)
        name = specification.pdf_dict_getsa("UF", "F").pdf_to_text_string()
        yield name or tree.pdf_dict_get_key(index).pdf_to_name(), specification


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
