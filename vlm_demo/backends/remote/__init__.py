"""Models on any OpenAI-compatible server. Nothing here imports torch."""
