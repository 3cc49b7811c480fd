"""The Reason tab."""
