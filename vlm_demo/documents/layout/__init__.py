"""A page as Markdown by layout analysis and OCR, with no language model."""
