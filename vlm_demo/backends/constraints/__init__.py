"""Holds an answer to a JSON schema or a regular expression while it is decoded."""
