"""The devices and memory here, and where a model goes on them."""
