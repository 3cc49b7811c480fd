"""PDFs. PyMuPDF does not support threads and can crash or hang, so it runs in workers."""
