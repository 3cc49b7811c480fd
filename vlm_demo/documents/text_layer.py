"""What a PDF page holds besides its looks. Runs only in a PDF worker."""

from vlm_demo.media.pdf.text import comments, survey, words

__all__ = ["comments", "survey", "words"]
