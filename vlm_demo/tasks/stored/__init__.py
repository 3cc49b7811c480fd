"""Runs, transcriptions, datasets and field sets, which belong to the server and their owner."""
