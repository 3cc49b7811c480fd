"""Maps checkpoints in the LLaVA authors' own layout onto transformers' LLaVA classes."""
