"""Answers to conversations that a program sends whole, files included."""
