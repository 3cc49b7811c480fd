"""Reasoning step by step, and reading, checking and summarising the chain."""
