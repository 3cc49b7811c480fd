"""Requests in, events out. The only package that uses torch."""
