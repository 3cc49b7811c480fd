"""What a page says and where: text layers, OCR, page search and evidence."""
