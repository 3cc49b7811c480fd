"""Finished work in the forms that people keep."""
