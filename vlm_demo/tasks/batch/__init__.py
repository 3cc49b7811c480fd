"""Running a model over a dataset, and scoring its answers."""
