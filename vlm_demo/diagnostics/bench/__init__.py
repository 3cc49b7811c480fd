"""Times the fast engine against plain transformers, each in a process of its own."""
