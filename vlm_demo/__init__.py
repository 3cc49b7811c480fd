"""Try a vision-language model on your own images, PDFs and videos."""
