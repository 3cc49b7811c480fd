"""Whether a page's text layer can be trusted, or the page needs OCR."""

from vlm_demo.documents.page_text import LARGE_PICTURES, needs_ocr
from vlm_demo.media.file import MediaFile, Survey

__all__ = ["LARGE_PICTURES", "Survey", "needs_ocr", "survey_page"]


def survey_page(media: MediaFile, page: int) -> Survey:
    return media.survey(page)
