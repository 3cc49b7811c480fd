"""`vlm-demo check`: whether this machine gives right answers, and how fast."""
