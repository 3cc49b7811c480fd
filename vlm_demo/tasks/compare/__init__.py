"""One question put to two models, or to one model with two settings."""
