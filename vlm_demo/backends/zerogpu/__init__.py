"""Hugging Face's ZeroGPU, which lends a GPU to a forked process for a number of seconds."""
