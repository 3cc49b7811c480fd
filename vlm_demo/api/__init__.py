"""HTTP routes served on the same port as the page."""
