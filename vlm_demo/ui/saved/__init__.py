"""Saved work on the page: keeping it, its sidebar and its downloads."""
