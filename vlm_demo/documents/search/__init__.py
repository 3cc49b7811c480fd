"""Finding the pages of a document that a question is about."""
