"""Work on its way to and from the history, and out to a file."""
