"""A PDF with the files inside it. Runs only in a worker."""

from collections.abc import Iterator

import pymupdf
from pymupdf import mupdf

from vlm_demo.media.pdf.protocol import Embedded, FailureKind


class UnreadableError(Exception):
    def __init__(self, kind: FailureKind) -> None:
        self.kind = kind


class Portfolio:
    """A document's own pages and then, if it is a portfolio, those of each PDF inside it.

    They stay separate documents: merging would switch hidden layers on and mix up form fields.
    """

    def __init__(self, document: pymupdf.Document, password: str, most_bytes: int) -> None:
        self._password = password
        self._bytes_left = most_bytes
        self._pages: list[tuple[pymupdf.Document, range]] = []
        self.page_count = 0
        self.embedded: list[Embedded] = []
        self._add_pages(document)
        self._add_files(document)

    def __getitem__(self, index: int) -> pymupdf.Page:
        document, span = next(part for part in self._pages if index in part[1])
        return document[index - span.start]

    @property
    def is_repaired(self) -> bool:
        return any(document.is_repaired for document, _ in self._pages)

    def _add_pages(self, document: pymupdf.Document) -> None:
        if not document.is_pdf:  # MuPDF goes by the contents, and reads many other formats
            raise ValueError("it only resembles a PDF")
        if document.needs_pass and not document.authenticate(self._password):
            raise UnreadableError("locked")
        if _entry(document, "NeedsRendering").pdf_to_bool():  # its pages are only a placeholder
            raise UnreadableError("xfa")
        if document.page_count:
            document.load_page(0)  # some damage is noticed, and repaired, only now
        span = range(self.page_count, self.page_count + document.page_count)
        self._pages.append((document, span))
        self.page_count = span.stop

    def _add_files(self, document: pymupdf.Document) -> None:
        is_portfolio = _entry(document, "Collection").pdf_is_dict()
        for name, specification in _embedded_files(document):
            first = self.page_count + 1
            try:
                inner = self._open(name, specification) if is_portfolio else None
                if inner is not None:
                    self._add_pages(inner)
            except Exception as error:  # one bad file must not cost the others
                kind = error.kind if isinstance(error, UnreadableError) else "damaged"
                self.embedded.append(Embedded(name, problem=kind))
                continue
            self.embedded.append(Embedded(name, range(first, self.page_count + 1)))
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
