"""Pages to Markdown, by a model or by layout analysis."""
