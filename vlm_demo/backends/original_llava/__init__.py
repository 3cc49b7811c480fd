"""Maps checkpoints in the LLaVA authors' own layout onto transformers' LLaVA classes.

`recipe`, `tower` and `tensor_names` import neither torch nor transformers, so a checkpoint can be
refused or downloaded without them.
"""
