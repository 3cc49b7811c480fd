"""Saved entries, and finished work in the forms that people keep."""
