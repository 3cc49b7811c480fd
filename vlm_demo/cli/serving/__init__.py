"""What a long-running server process needs around it."""
