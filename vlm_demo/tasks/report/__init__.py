"""Runs side by side: their scores, what changed between them, and whether that is chance."""
