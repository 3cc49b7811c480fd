"""Typed fields out of a document, each with its source."""
