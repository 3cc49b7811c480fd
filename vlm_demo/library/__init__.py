"""The Python API, whose names `vlm_demo` imports at their first use."""
