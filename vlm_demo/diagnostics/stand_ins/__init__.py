"""Models of the real architectures that need no download, at full size or in miniature."""
