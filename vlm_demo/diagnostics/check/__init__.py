"""`vlm-demo check`: whether this machine gives right and fast answers."""
