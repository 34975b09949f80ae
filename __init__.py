"""A terminal wizard and environment doctor for training language models."""

# Stage scripts load this package in the user's Python, so it imports nothing.
__version__ = "0.1.0"
