"""From the bytes of a file to upright RGB pictures, PDF pages and video frames."""
