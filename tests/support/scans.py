"""A stand-in for OCR, for tests of what is built on it."""

import threading
from contextlib import contextmanager

from vlm_demo.documents.ocr import OcrLine, Scan, tesseract


class ScriptedOcr:
    """Reads every picture as `text`, or raises it. Clear `may_read` to hold it up."""

    def __init__(self, monkeypatch, text="The zeppelin costs 4821"):
        self.text = text
        self.calls = 0
        self.started = threading.Event()
        self.may_read = threading.Event()
        self.may_read.set()
        monkeypatch.setattr("vlm_demo.documents.ocr.read_page", self)

    def __call__(self, image):
        self.calls += 1
        self.started.set()
        assert self.may_read.wait(30)
        if isinstance(self.text, Exception):
            raise self.text
        return Scan([OcrLine(self.text, (0, 0, 10, 10), 1.0, ())], image.size)


@contextmanager
def without_tesseract(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        tesseract._installed.cache_clear()
        try:
            yield
        finally:
            tesseract._installed.cache_clear()


def write_mixed_pdf(path, texts, **save):
    """A page for each text; None makes a page that holds only a picture."""
    import pymupdf

    with pymupdf.open() as document:
        for text in texts:
            page = document.new_page(width=300, height=400)
            if text is None:
                picture = pymupdf.Pixmap(pymupdf.csGRAY, 2, 1, b"\x00\xff", False)
                page.insert_image(page.rect, pixmap=picture, keep_proportion=False)
            else:
                page.insert_textbox((20, 20, 280, 380), text)
        document.save(path, **save)
    return path
